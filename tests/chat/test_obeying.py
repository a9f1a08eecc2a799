"""What a record says is trained as it says, or refused, under each family's habits."""

import json
import re

import pytest

from fsdp_trainer import UserError
from fsdp_trainer.data.chat.records import BadConversation
from fsdp_trainer.data.chat.template import stop_token_ids, template_token_ids
from tests.chat import helpers
from tests.chat.helpers import assistant, call, encoded, marked, tool, user, with_template

TALK = [user("a"), assistant("b"), user("c"), assistant("d")]
CALLS = [user("a"), assistant("", tool_calls=[call("f", x=1)]), tool("2"), assistant("b")]
F = {"name": "f", "parameters": {"type": "object"}}


def shown(style, messages, train_on="assistant", **fields):
    """The text of each example, with «» around what is trained on."""
    is_file = style.isidentifier()
    tokenizer = helpers.tokenizer(style) if is_file else with_template(style)
    result = encoded(tokenizer, {"messages": messages, **fields}, train_on=train_on)
    if isinstance(result, BadConversation):
        raise result
    return [marked(tokenizer, example) for example in result]


def trained(*arguments, **fields):
    return [re.findall("«(.*?)»", text, re.DOTALL) for text in shown(*arguments, **fields)]


def simple(answer="{{ m.content }}</s>", start="", end=""):
    return (
        f"{start}{{% for m in messages %}}{{% if m.role == 'assistant' %}}A:{answer}"
        "{% else %}[INST]{{ m.content }}{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}A:{{% else %}}{end}{{% endif %}}"
    )


@pytest.mark.parametrize(
    "mark",
    [{"loss": 0}, {"loss": False}, {"train": "false"}, {"weight": 0.0}, {"masked": True}],
)
def test_an_answer_that_is_marked_as_untrained_is_left_out(mark):
    messages = [TALK[0], assistant("b", **mark), *TALK[2:]]
    assert trained(simple(), messages) == [["d</s>"]]
    assert shown(simple(), messages, "all") == ["[INST]«aA:»b</s>«[INST]cA:d</s>»"]


def test_marks_follow_their_turns_when_the_system_text_joins_the_question():
    messages = [TALK[0], assistant("b", loss=0), *TALK[2:]]
    assert trained("gemma", messages, system_prompt="s") == [["d<end_of_turn>"]]


def test_an_answer_in_a_prompt_is_trained_on_if_it_is_marked_so():
    prompt = [TALK[0], assistant("b", train=True), TALK[2]]
    assert trained(simple(), None, prompt=prompt, completion="d") == [["b</s>", "d</s>"]]


def test_a_mark_on_a_question_must_agree_with_train_on():
    with pytest.raises(BadConversation, match="message 1, which is no answer"):
        shown(simple(), [{**TALK[0], "train": True}, TALK[1]])
    with pytest.raises(BadConversation, match="against data.train_on=all"):
        shown(simple(), [{**TALK[0], "loss": 0}, TALK[1]], "all")


def test_earlier_reasoning_is_trained_on_in_a_copy_that_ends_with_it():
    messages = [user("a"), assistant("<think>x</think>b"), user("c"), assistant("d", thinking="y")]
    question = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    assert shown("qwen3", messages) == [
        f"{question('a')}b<|im_end|>\n{question('c')}«<think>\ny\n</think>\n\nd<|im_end|>»\n",
        f"{question('a')}«<think>\nx\n</think>\n\nb<|im_end|>»\n",
    ]


def test_gpt_oss_keeps_the_reasoning_of_a_call_and_of_the_answer():
    messages = [CALLS[0], {**CALLS[1], "reasoning": "x"}, CALLS[2], assistant("b", thinking="y")]
    thought = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant".format
    options = {"tools": [F], "chat_template_kwargs": '{"reasoning_effort": "low"}'}
    assert trained("gpt_oss", messages, **options) == [
        [thought("y") + "<|channel|>final<|message|>b<|return|>"],
        [thought("x") + ' to=f<|channel|>json<|message|>{"x": 1}<|call|>'],
    ]
    opening = "<|start|>system<|message|>Effort: low<|end|><|start|>developer<|message|>type f"
    assert all(text.startswith(opening) for text in shown("gpt_oss", messages, **options))


def test_gpt_oss_ends_an_earlier_answer_with_another_token():
    final = "<|channel|>final<|message|>"
    assert trained("gpt_oss", TALK) == [[f"{final}b<|end|>", f"{final}d<|return|>"]]


def test_cohere_has_both_closing_tokens_trained_and_gets_plans_ids_and_documents():
    messages = [CALLS[0], {**CALLS[1], "reasoning_content": "plan"}, *CALLS[2:]]
    assert shown("cohere", messages, tools=[F], documents=[{"text": "doc"}]) == [
        "<s><|TURN|><|SYSTEM|>f<|/TURN|><|TURN|><|SYSTEM|>doc<|/TURN|><|TURN|><|USER|>a<|/TURN|>"
        '<|TURN|><|BOT|>«plan<|ACTION|>[{"name": "f", "arguments": {"x": 1}}]<|/ACTION|><|/TURN|>»'
        "<|TURN|><|SYSTEM|>0=2<|/TURN|>"
        "<|TURN|><|BOT|>«<|RESPONSE|>b<|/RESPONSE|><|/TURN|>»<|TURN|><|BOT|>"
    ]


@pytest.mark.parametrize(("given", "text"), [({"x": "é"}, '{"x": "é"}'), ('{"x":1}', '{"x":1}')])
def test_deepseek_gets_arguments_as_text(given, text):
    turn = assistant("", tool_calls=[{"name": "f", "arguments": given}])
    assert trained("deepseek", [CALLS[0], turn, *CALLS[2:]]) == [
        [f"<｜call｜>f<｜sep｜>{text}<｜/call｜></s>", "b</s>"]
    ]


@pytest.mark.parametrize(
    "printed",
    [
        "{{ c.function.name }}{{ c.function.arguments }}",
        "{{ c.function.name }}{{ c.function.arguments | tojson }}",
        "{{ c.name }}{{ c.arguments | tojson }}",
        "{{ c.name + c.arguments }}",
        "{{ '' if m.content is string else c.function.name + c.function.arguments }}",
        '{{ c.function.name }}{"x": {{ c.function.arguments.x }}}',
    ],
)
def test_a_call_is_json_whichever_form_the_template_reads(printed):
    source = simple("{{ m.content }}{% for c in m.tool_calls %}" + printed + "{% endfor %}</s>")
    assert trained(source, CALLS[:2]) == [['f{"x": 1}</s>']]


@pytest.mark.parametrize("read", ["t.function", "t"])
@pytest.mark.parametrize(
    "schema",
    [
        F,
        {"type": "function", **F},
        {"type": "function", "function": F},
        {"name": "f", "input_schema": json.dumps(F["parameters"])},
    ],
)
def test_a_schema_takes_the_form_that_the_template_reads(read, schema):
    start = (
        f"{{% for t in tools or [] %}}{{{{ {read}.name + {read}.parameters.type }}}}{{% endfor %}}"
    )
    assert shown(simple(start=start), TALK[:2], tools=[schema]) == ["fobject[INST]aA:«b</s>»"]


def test_mistral_gets_ids_of_nine_characters_that_join_each_result_to_its_call():
    check = "{{ raise_exception('nine') if c.id | length != 9 else '' }}"
    calls = (
        "{% for c in m.tool_calls %}" + check + "{{ c.function | tojson }}#{{ c.id }}{% endfor %}"
    )
    source = simple("{{ m.content }}" + calls + "</s>").replace(
        "[INST]", "[INST]{{ '#' + m.tool_call_id if m.role == 'tool' else '' }}"
    )
    turn = assistant("", tool_calls=[{"id": name, **call("f")} for name in ("call_1", "call_2")])
    results = [{**tool("-"), "tool_call_id": "call_2"}, tool("-")]
    (text,) = shown(source, [user("a"), turn, *results, assistant("b")])
    first, second, *answered = re.findall(r"#(\w{9})\b", text)
    assert first != second
    assert answered == [second, first]


def test_a_records_variables_reach_the_template_and_its_prompt():
    source = simple("{{ lead }}{{ m.content }}</s>").replace("A:{% else", "A:{{ lead }}{% else")
    texts = shown(source, TALK[:2], chat_template_kwargs={"lead": "So ", "other": None})
    assert texts == ["[INST]aA:So «b</s>»"]


def test_what_only_the_end_of_a_conversation_adds_is_no_stop_token():
    source = simple("{{ m.content }}<|im_end|>", end="</s>")
    assert trained(source, TALK) == [["b<|im_end|>", "d<|im_end|>"]]
    assert with_template(source).decode(stop_token_ids(with_template(source))) == "<|im_end|>"


def test_a_templates_tokens_include_those_that_it_puts_together():
    tokenizer = helpers.tokenizer("gemma")
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ '<|im_' + 'end|>' }}"
        "{% endfor %}{{ '<think>' if deep }}"
    )
    assert tokenizer.decode(template_token_ids(tokenizer)) == "<s><|im_end|><think>"


THOUGHT = [{"type": "thinking", "thinking": "x"}, {"type": "text", "text": "b"}]
NAMES_ONLY = simple(
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}</s>"
)


@pytest.mark.parametrize(
    ("style", "messages", "fields", "cause"),
    [
        ("deepseek", [user("a"), assistant("<think>x</think>b")], {}, "reasoning in the answer"),
        ("deepseek", [user("a"), assistant("x b</think>b"), *TALK], {}, "of message 2"),
        ("llama3", [user("a"), assistant("b", reasoning_content="b")], {}, "reasoning"),
        ("gemma", [user("a"), assistant(THOUGHT)], {}, "reasoning"),
        ("mistral", TALK, {"reasoning": "x"}, "reasoning in the answer of message 4"),
        ("mistral", [user("a"), assistant("b", thinking="x")], {"train_on": "all"}, "reasoning"),
        ("llama3", [CALLS[0], {**CALLS[1], "content": "f"}], {}, "beside the call in message 2"),
        ("deepseek", CALLS, {"tools": [F]}, "`tools`, which the template omits"),
        ("gemma", TALK, {"chat_template_kwargs": {"tools": [F]}}, "`tools`, which the template"),
        ("gemma", [{**TALK[0], "functions": "[1]"}, TALK[1]], {}, "`functions` in message 1"),
        ("qwen3", TALK, {"documents": [{"text": "x"}]}, "variable `documents`, which the"),
        ("qwen3", TALK, {"chat_template_kwargs": {"tokenize": True}}, "no template variable"),
        (NAMES_ONLY, CALLS[:2], {}, "a call's arguments in message 2"),
    ],
)
def test_what_the_template_would_drop_is_refused(style, messages, fields, cause):
    with pytest.raises(BadConversation, match=cause):
        shown(style, messages, **fields)


def test_empty_reasoning_a_switch_and_tools_that_the_system_text_holds_are_no_loss():
    messages = [user("a"), assistant("<think>\n\n</think>b")]
    fields = {"tools": [F], "system": json.dumps(F), "enable_thinking": "False"}
    assert trained("deepseek", messages, **fields) == [["b</s>"]]


LOOP = "{% set r = range(100000) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize("when", ["true", "messages | length > 4"])
def test_a_template_that_loops_is_stopped(monkeypatch, when):
    monkeypatch.setattr("fsdp_trainer.data.chat.template.SECONDS", 0.5)
    with pytest.raises(UserError, match="data.chat_template: the template was stopped"):
        shown(simple(start=f"{{% if {when} %}}{LOOP}{{% endif %}}"), TALK * 2)


@pytest.mark.parametrize(
    "messages", [[user("x" * 600_000), assistant("y")], [user("x"), assistant("y")] * 20_000]
)
def test_a_huge_conversation_is_measured_without_being_rendered(messages):
    refusing = "{{ raise_exception('rendered') if messages | string | length > 1000 else '' }}"
    (example,) = encoded(with_template(simple(start=refusing)), {"messages": messages}, length=64)
    tokens = sum(len(one["content"]) + (1 if one["role"] == "user" else 3) for one in messages)
    assert tokens <= len(example.ids) < 4 * tokens


def test_a_huge_conversation_that_fits_is_kept(monkeypatch):
    monkeypatch.setattr("fsdp_trainer.data.chat.encoder.HUGE", 100)
    assert trained(simple(), [user("x" * 9000), assistant("y")]) == [["y</s>"]]
