"""Every layout of a conversation gives the same messages, and a malformed one says why."""

import json

import pyarrow as pa
import pytest

from fsdp_trainer.config.data import ColumnsConfig
from fsdp_trainer.data.chat.fields import ConversationFields
from fsdp_trainer.data.chat.records import BadConversation, Conversation
from tests.chat.helpers import assistant, call, system, tool, user

parse = ConversationFields("text").parse

MESSAGES = [system("s"), user("a\n\nb"), assistant("c")]
SHAREGPT = [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]
PARTS = [{"type": "text", "text": "a\n"}, {"type": "text", "text": "\nb"}]
LAYOUTS = [
    {"messages": MESSAGES, "id": 7},
    {"messages": json.dumps(MESSAGES), "tools": ""},
    {"messages": [{"role": "developer", "content": "s"}, user(PARTS), assistant("c")]},
    {"conversations": [{"from": "system", "value": "s"}, *SHAREGPT]},
    {"conversations": SHAREGPT, "system": "s"},
    {"instruction": "a", "input": "b", "output": "c", "system": "s"},
    {"instruction": "a\n\nb", "input": float("nan"), "output": "c", "system": "s"},
    {"prompt": "a\n\nb", "completion": "c", "system": "s"},
    {"prompt": MESSAGES[:2], "completion": MESSAGES[2:], "messages": None},
    {"messages": MESSAGES, "system_prompt": "s", "input": "b", "label": True, "weight": "1E+00"},
    {"messages": repr(MESSAGES), "label": "maths", "chosen": "", "reasoning": "off"},
    {"messages": [json.dumps(message) for message in MESSAGES]},
    {"instruction": "a", "context": "b", "response": "c", "System_Prompt": "s"},
    {"prompt": "a", "input": "b", "completion": "c", "system_prompt": "s", "messages": ""},
    {"prompt": "a\n\nb", "context": "b", "completion": "c", "system_message": "s"},
    {"instruction": "a", "prompt": "b", "completion": "c", "system": "s"},
    {"prompt": json.dumps(MESSAGES[:2]), "completion": json.dumps(MESSAGES[2:])},
    {"messages": MESSAGES[:2], "response": "c"},
    {"prompt": repr(MESSAGES[:2]), "completion": MESSAGES[2]},
]
CALLS = [user("q"), assistant("", tool_calls=[call("f", x=1)]), tool('{"y": 2}'), assistant("a")]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize("record", LAYOUTS)
def test_every_layout_gives_the_same_conversation(record):
    assert parse(record) == Conversation(MESSAGES, [False, False, True])


@pytest.mark.parametrize(
    "turn",
    [
        assistant(None, tool_calls=[{"function": {"name": "f", "arguments": '{"x": 1}'}}]),
        assistant(None, function_call={"name": "f", "arguments": '{"x": 1}'}),
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
    ],
)
def test_tool_calls_as_openai_and_sharegpt_write_them(turn):
    turns = [CALLS[0], turn, {"from": "observation", "value": {"y": 2}}, CALLS[3]]
    record = {"conversations": turns, "tools": json.dumps(TOOLS)}
    assert parse(record) == Conversation(CALLS, [False, True, False, True], TOOLS)


def test_the_nulls_that_arrow_adds_change_nothing():
    other = [user("q"), assistant("", tool_calls=[call("g", z="w")], name="n")]
    records = [{"messages": CALLS, "tools": TOOLS}, {"messages": other}, {"messages": MESSAGES}]
    filled = pa.Table.from_pylist(records).to_pylist()
    assert filled[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"x": 1, "z": None}
    assert [parse(record) for record in filled] == [parse(record) for record in records]


def test_answers_in_a_prompt_are_context_and_those_in_alpacas_history_are_trained_on():
    earlier = [user("a"), assistant("b"), user("c")]
    prompted = parse({"prompt": earlier, "completion": [assistant("d")]})
    alpaca = parse({"history": [["a", "b"]], "instruction": "c", "output": "d"})
    assert prompted.messages == alpaca.messages == [*earlier, assistant("d")]
    assert prompted.trained == [False, False, False, True]
    assert alpaca.trained == [False, True, False, True]


@pytest.mark.parametrize("answer", ["", " ", None, float("nan")])
def test_an_empty_cell_is_not_an_answer_to_learn(answer):
    assert not any(parse({"instruction": "a", "output": answer}).trained)
    assert not any(parse({"prompt": "a", "completion": answer}).trained)


def test_a_record_of_no_weight_is_not_learnt():
    assert not any(parse({"messages": MESSAGES, "weight": "0"}).trained)


def test_an_answer_that_is_json_stays_text():
    answer = '[{"role": "user", "name": "Ann"}]'
    assert parse({"prompt": "a", "completion": answer}).messages == [user("a"), assistant(answer)]


def test_a_null_that_a_record_itself_gives_as_an_argument_is_kept():
    turns = [user("q"), assistant("", tool_calls=[call("f", x=None)])]
    assert parse({"messages": turns}).messages == turns


@pytest.mark.parametrize(
    ("columns", "record"),
    [
        ({"prompt": "q", "completion": "x.a"}, {"Q": "a\n\nb", "x": {"a": "c"}, "output": "no"}),
        ({"prompt": "q"}, {"q": "a", "context": "b", "output": "c"}),
        ({"completion": "label"}, {"instruction": "a", "input": "b", "label": "c"}),
        ({"prompt": "input"}, {"instruction": "a", "input": "b", "output": "c"}),
        ({"messages": "talk"}, {"talk": json.dumps(MESSAGES[1:]), "messages": [user("no")]}),
        ({"messages": "talk", "completion": "a"}, {"talk": MESSAGES[1:2], "a": "c"}),
        ({"completion": "chosen"}, {"prompt": "a\n\nb", "chosen": "c", "rejected": "no"}),
        ({"messages": "x", "chosen": "x", "rejected": "y"}, {"x": MESSAGES[1:], "y": "no"}),
    ],
)
def test_data_columns_names_fields_of_the_users_own(columns, record):
    fields = ConversationFields("text", ColumnsConfig(system="persona", **columns))
    assert fields.parse({**record, "persona": "s"}) == Conversation(MESSAGES, [False, False, True])


@pytest.mark.parametrize("columns", [{"rejected": "worse"}, {"completion": "worse"}])
def test_a_preference_record_is_refused_under_any_names(columns):
    fields = ConversationFields("text", ColumnsConfig(chosen="better", **columns))
    with pytest.raises(BadConversation, match="is a preference record"):
        fields.parse({"prompt": "a", "better": "b", "worse": "c"})


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ([1], r"has \[1\] as a record"),
        ({"text": "a"}, "is not a conversation: it has none of `messages`"),
        ({"messages": 3}, "has 3 as `messages`, which should be a list"),
        ({"messages": "hello"}, "not JSON as `messages`"),
        ({"messages": ["hello"]}, "'hello' as message 1 of `messages`"),
        ({"messages": [user("a"), {"content": "b"}]}, "nothing as the role of message 2"),
        ({"messages": [{"role": "narrator", "content": "b"}]}, "the role 'narrator' in message 1"),
        ({"messages": [user("a"), assistant(None)]}, "nothing as the content of message 2"),
        ({"messages": [user([{"type": "image_url"}])]}, "a part of type 'image_url'"),
        ({"messages": [assistant("", tool_calls=[{}])]}, "nothing as the name of a tool call"),
        ({"messages": [{**CALLS[1], "role": "user"}]}, "not the assistant's"),
        ({"messages": [assistant("a", weight=0.5)]}, "a weight other than 0 or 1"),
        ({"messages": MESSAGES, "tools": {"name": "f"}}, "as `tools`, which should be a list"),
        ({"completion": "a"}, "nothing as `prompt`"),
        ({"prompt": '[{"role": "user", "content": "a', "completion": "b"}, "not JSON as `prompt`"),
        ({"messages": MESSAGES, "chosen": "a", "rejected": "b"}, "is a preference record"),
        ({"messages": MESSAGES, "label": False}, "`label`: False, which marks an answer that"),
        ({"prompt": "a", "completion": "b", "label": "FALSE"}, "should not be imitated"),
        ({"instruction": "a", "output": "b", "kto_tag": 0}, "should not be imitated"),
        ({"messages": MESSAGES, "completion_mask": [0, 1]}, "has `completion_mask`, which is"),
        ({"question": "a", "context": "b", "completion": "c"}, "nothing as `prompt`"),
        ({"messages": MESSAGES, "context": "d"}, "has `context` beside its messages"),
        ({"messages": MESSAGES, "system_prompt": "t"}, "has `system` beside its messages"),
        ({"messages": CALLS, "system": "s", "system_prompt": "t"}, "has different texts in"),
        ({"messages": MESSAGES, "images": ["a.png"]}, "has `images` in the record"),
        ({"messages": MESSAGES, "weight": 2}, "a weight other than 0 or 1 in the record"),
        ({"messages": [assistant("a", train=True, loss=0)]}, "marks that contradict"),
        ({"messages": [assistant("a", train_detail=[{}])]}, "has `train_detail` in message 1"),
        ({"messages": [assistant([{"text": "a", "train": False}])]}, "marks a part of message 1"),
        ({"instruction": "a", "output": "b", "history": ["a"]}, r"not \[question, answer\]"),
        ({"prompt": "a", "completion": 4}, "4 as `completion`"),
    ],
)
def test_a_malformed_record_says_what_is_wrong(record, cause):
    with pytest.raises(BadConversation, match=cause):
        parse(record)


def test_openais_older_functions_are_tools():
    assert parse({"messages": CALLS, "functions": [{"name": "f"}]}).tools == TOOLS
