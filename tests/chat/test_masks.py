"""Which tokens are trained on. Each expected text is written out, with «» around those tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from fsdp_trainer import UserError
from fsdp_trainer.data.chat.encoder import ChatEncoder
from fsdp_trainer.data.chat.records import BadConversation
from fsdp_trainer.data.chat.template import stop_token_ids
from tests.chat import helpers
from tests.chat.helpers import (
    SMOLLM2,
    TEMPLATES,
    assistant,
    call,
    marked,
    system,
    tool,
    user,
    with_template,
)

TALK = [
    system("Be brief."),
    user("Hi"),
    assistant("Hi"),
    user(" Más 東京? "),
    assistant(" Sí 🙂\n"),
]
TOOLS = [
    user("Add"),
    assistant("", tool_calls=[call("add", a=1), call("add", a=2)]),
    tool("1"),
    tool("2"),
    assistant("3"),
]
OFFERED = '[{"type": "function", "function": {"name": "add"}}]'
ADD_1, ADD_2 = (f'{{"name": "add", "arguments": {{"a": {a}}}}}' for a in (1, 2))


def encode(tokenizer, messages, template=None, train_on="assistant", **fields):
    result = helpers.encoded(tokenizer, {"messages": messages, **fields}, template, train_on)
    if isinstance(result, BadConversation):
        return result
    (example,) = result
    return example


def shown(style, messages, **options):
    tokenizer = helpers.tokenizer(style)
    example = encode(tokenizer, messages, **options)
    assert not isinstance(example, BadConversation), example
    return marked(tokenizer, example)


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def answer(text):
    return f"<|im_start|>assistant\n«{text}<|im_end|>»\n"


def header(role):
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


@pytest.fixture(scope="module")
def smollm2():
    try:
        return AutoTokenizer.from_pretrained(SMOLLM2)
    except OSError:
        pytest.skip(f"needs {SMOLLM2}")


def test_smollm2(smollm2):
    messages = [user("Hi"), assistant("Hi"), user("Más 東京?"), assistant("Sí 🙂")]
    example = encode(smollm2, messages)
    assert example.ids.tolist() == smollm2.apply_chat_template(messages)["input_ids"]
    assert marked(smollm2, example) == (
        turn("system", "You are a helpful AI assistant named SmolLM, trained by Hugging Face")
        + turn("user", "Hi")
        + answer("Hi")
        + turn("user", "Más 東京?")
        + answer("Sí 🙂")
    )
    assert smollm2.init_kwargs["end_of_turn_ids"] == [2]


def test_smollm2_refuses_tool_calls_that_its_template_would_drop(smollm2):
    assert "tool calls in message 2, which the template omits" in str(encode(smollm2, TOOLS))


def test_qwen3_drops_the_reasoning_of_an_answer_that_is_only_context():
    messages = [
        user("a"),
        assistant("<think>\nfirst\n</think>\n\nb", weight=0),
        user("c"),
        assistant("d", reasoning_content="second"),
    ]
    assert shown("qwen3", messages) == (
        turn("user", "a")
        + turn("assistant", "b")
        + turn("user", "c")
        + answer("<think>\nsecond\n</think>\n\nd")
    )


def test_qwen3_adds_empty_reasoning_to_the_last_turn():
    assert shown("qwen3", TALK) == (
        turn("system", "Be brief.")
        + turn("user", "Hi")
        + answer("Hi")
        + turn("user", " Más 東京? ")
        + answer("<think>\n\n</think>\n\n Sí 🙂\n")
    )


def test_qwen3_tool_calls_are_trained_on_and_their_results_are_not():
    messages = [*TOOLS, user("And?"), assistant("No")]
    assert shown("qwen3", messages, tools=[{"name": "add"}]) == (
        turn("system", f"Tools: {OFFERED}")
        + turn("user", "Add")
        + answer(f"<tool_call>\n{ADD_1}\n</tool_call>\n<tool_call>\n{ADD_2}\n</tool_call>")
        + turn("user", "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>")
        + answer("3")
        + turn("user", "And?")
        + answer("<think>\n\n</think>\n\nNo")
    )


def test_qwen3_with_a_result_written_as_the_users_turn():
    result = "<tool_response>\n1\n</tool_response>"
    messages = [user("a"), assistant("<think>\nhm\n</think>\n\nb"), user(result), assistant("c")]
    assert shown("qwen3", messages) == (
        turn("user", "a")
        + answer("<think>\nhm\n</think>\n\nb")
        + turn("user", result)
        + answer("<think>\n\n</think>\n\nc")
    )


def test_a_reasoning_block_that_the_prompt_opens_is_not_trained_on():
    source = (TEMPLATES / "qwen3.jinja").read_text()
    tokenizer = with_template(source + "{{ '<think>\\n' if add_generation_prompt else '' }}")
    messages = [user("a"), assistant("<b>"), user("c"), assistant("d", reasoning_content="hm")]
    assert marked(tokenizer, encode(tokenizer, messages)) == (
        turn("user", "a")
        + answer("<b>")
        + turn("user", "c")
        + "<|im_start|>assistant\n<think>\n«hm\n</think>\n\nd<|im_end|>»\n"
    )


def test_llama3_trims_and_has_one_bos_and_a_date_that_does_not_move():
    assert shown("llama3", TALK) == (
        f"<s>{header('system')}Year: 2025\nBe brief.<|eot_id|>"
        f"{header('user')}Hi<|eot_id|>{header('assistant')}«Hi<|eot_id|>»"
        f"{header('user')}Más 東京?<|eot_id|>{header('assistant')}«Sí 🙂<|eot_id|>»"
    )


def test_llama3_ends_a_tool_call_with_another_token():
    assert shown("llama3", TOOLS) == (
        f"<s>{header('system')}Year: 2025\n<|eot_id|>{header('user')}Add<|eot_id|>"
        f"{header('assistant')}«<|python_tag|>{ADD_1};{ADD_2}<|eom_id|>»"
        f'{header("ipython")}"1"<|eot_id|>{header("ipython")}"2"<|eot_id|>'
        f"{header('assistant')}«3<|eot_id|>»"
    )


def test_gemma_gets_the_system_text_in_the_first_question():
    assert shown("gemma", TALK) == (
        "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n"
        "<start_of_turn>model\n«Hi<end_of_turn>»\n"
        "<start_of_turn>user\nMás 東京?<end_of_turn>\n"
        "<start_of_turn>model\n«Sí 🙂<end_of_turn>»\n"
    )


def test_mistral_moves_the_system_text_to_the_last_question():
    assert shown("mistral", TALK) == (
        "<s>[INST] Hi[/INST]« Hi</s>»[INST] Be brief.\n\n Más 東京? [/INST]« Sí 🙂</s>»"
    )


def test_mistral_tool_calls():
    assert shown("mistral", [*TOOLS, user("Ok"), assistant("Ok")], tools=[{"name": "add"}]) == (
        f"<s>[INST] Add[/INST]«[TOOL_CALLS][{ADD_1}, {ADD_2}]</s>»"
        "[TOOL_RESULTS]1[/TOOL_RESULTS][TOOL_RESULTS]2[/TOOL_RESULTS]« 3</s>»"
        f"[AVAILABLE_TOOLS]{OFFERED}[/AVAILABLE_TOOLS][INST] Ok[/INST]« Ok</s>»"
    )


@pytest.mark.parametrize(
    ("style", "tokens"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("llama3", ["<|eot_id|>", "<|eom_id|>"]),
        ("gemma", ["<end_of_turn>"]),
        ("mistral", ["</s>"]),
        ("deepseek", ["</s>"]),
        ("gpt_oss", ["<|return|>", "<|call|>"]),
        ("cohere", ["<|/TURN|>"]),
    ],
)
def test_the_template_and_its_end_of_turn_are_saved_with_the_tokenizer(style, tokens, tmp_path):
    tokenizer, file = helpers.tokenizer(style), TEMPLATES / f"{style}.jinja"
    assert tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer)) == tokens
    tokenizer.chat_template = None
    ChatEncoder(tokenizer, str(file))
    tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved.chat_template == file.read_text()
    assert saved.convert_ids_to_tokens(saved.init_kwargs["end_of_turn_ids"]) == tokens


PIECES = ["Hi", " ", "\n", "é", "<|im_end|>", "<|im_start|>assistant\n", "<end_of_turn>\n", "</s>"]
TEXTS = st.lists(st.sampled_from([*PIECES, "[/INST]"]), max_size=4).map("".join)
GEMMA, MISTRAL = helpers.tokenizer("gemma"), helpers.tokenizer("mistral")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_text_that_quotes_the_template_or_is_blank_does_not_move_the_mask(pairs):
    messages = [one for asked, said in pairs for one in (user(asked), assistant(said))]
    assert marked(GEMMA, encode(GEMMA, messages)) == "<s>" + "".join(
        f"<start_of_turn>user\n{asked.strip()}<end_of_turn>\n"
        f"<start_of_turn>model\n«{said.strip()}<end_of_turn>»\n"
        for asked, said in pairs
    )
    assert marked(MISTRAL, encode(MISTRAL, messages)) == "<s>" + "".join(
        f"[INST] {asked}[/INST]« {said.strip()}</s>»" for asked, said in pairs
    )


def test_an_opening_answer_two_in_a_row_a_weight_of_zero_and_a_last_question():
    messages = [assistant("a"), assistant("b"), user("c"), assistant("d", weight=0), user("e")]
    assert shown("qwen3", messages) == (
        answer("a") + answer("b") + turn("user", "c") + turn("assistant", "d") + turn("user", "e")
    )


def test_train_on_all_takes_every_token_that_can_be_predicted():
    assert shown("mistral", TALK[1:3], train_on="all") == "<s>«[INST] Hi[/INST] Hi</s>»"


PLAIN = (
    "{% for m in messages %}{{ m.role + ':' + SPACE + m.content + END }}{% endfor %}"
    "{{ 'assistant:' + SPACE if add_generation_prompt else '' }}"
)


def plain(space, end):
    return with_template(PLAIN.replace("SPACE", repr(space)).replace("END", repr(end)))


def test_a_token_that_joins_the_answer_to_the_space_before_it_is_trained_on():
    tokenizer = plain(" ", "</s>")
    assert marked(tokenizer, encode(tokenizer, TALK[1:3])) == "user: Hi</s>assistant:« Hi</s>»"


def test_turns_that_end_in_ordinary_text_are_trained_on_with_a_warning(caplog):
    tokenizer = plain(" ", "\n###\n")
    example = encode(tokenizer, [user("a"), assistant("b\n###")])
    assert marked(tokenizer, example) == "user: a\n###\nassistant: «b\n###\n###»\n"
    assert "will not stop" in caplog.text


COUNTING = "{% for m in messages %}{{ m.content | length }}{{ m.content }}</s>{% endfor %}"
OTHER_PROMPT = (
    PLAIN.replace("'assistant:'", "'bot:'").replace("SPACE", "' '").replace("END", "'</s>'")
)
ONE_TURN = (
    "{% for m in messages %}{{ m.content }}{{ (m.tool_calls or []) | map(attribute='function')"
    " | map('tojson') | join }}{{ '</s>' if m.role == 'user' or loop.last else '' }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("tokenizer", "messages", "cause"),
    [
        (plain("", "</s>"), [user("a"), assistant(")")], "token ':)', which is part answer"),
        (with_template(COUNTING), TALK, "according to its words"),
        (with_template(OTHER_PROMPT), TALK, "begin unlike"),
        (with_template(ONE_TURN), TOOLS, "message 2 joined to another"),
        (GEMMA, [user("a"), user("b"), assistant("c")], "speak, in turn"),
        (MISTRAL, [assistant("a")], "opens with the assistant"),
        (MISTRAL, [*TALK[1:3], system("a"), *TALK[1:3]], "system turn, message 3, which the"),
        (MISTRAL, [user("a"), assistant("", tool_calls=[call("f", x="</s>")])], "no clear end"),
        (MISTRAL, [user("a"), assistant("\ud83d")], "surrogate"),
    ],
)
def test_a_mask_that_is_not_certain_is_refused(tokenizer, messages, cause):
    refusal = encode(tokenizer, messages)
    assert isinstance(refusal, BadConversation)
    assert cause in str(refusal)


def test_a_template_can_be_taken_from_another_model(tmp_path):
    MISTRAL.save_pretrained(tmp_path)
    assert shown("gemma", TALK[1:3], template=str(tmp_path)) == "<s>[INST] Hi[/INST]« Hi</s>»"


def test_a_template_saved_on_windows_gives_the_same_tokens(tmp_path):
    source = (TEMPLATES / "qwen3.jinja").read_text()
    (tmp_path / "t.jinja").write_text(source, "utf-8-sig", newline="\r\n")
    assert shown(None, TALK, template=str(tmp_path / "t.jinja")) == shown("qwen3", TALK)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "the tokenizer has none.\nSet data.chat_template to a Jinja file, or to a model"),
        ("{% for %}", "refused by the chat template"),
        ("hello", "does not appear"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "would not learn to stop"),
        (COUNTING.replace("</s>", "<|over|>"), "over.>, which is not a token of this tokenizer"),
    ],
)
def test_a_missing_or_useless_template_stops_the_run(source, message):
    with pytest.raises(UserError, match=message):
        ChatEncoder(with_template(source))


def test_a_template_file_that_is_not_there(tmp_path):
    with pytest.raises(UserError, match="cannot read chat.jinja: there is no such file"):
        ChatEncoder(GEMMA, "chat.jinja")
