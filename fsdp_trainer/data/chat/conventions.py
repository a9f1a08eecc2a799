"""What other trainers' fields say, rewritten as the few that `records.parse` reads, or refused.

A field that is named nowhere here or there is taken for bookkeeping, such as an id or a source.
"""

from __future__ import annotations

import ast
import json
import re
import reprlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fsdp_trainer.contracts import IGNORE, Json
from fsdp_trainer.data.chat import records
from fsdp_trainer.data.chat.records import ROLES, BadConversation, Conversation, decoded, expect

LISTS = ("messages", "conversations")
QUESTIONS = ("prompt", "instruction")
ANSWERS = ("completion", "output", "response")
PREFERENCES = ("chosen", "rejected", "chosen_response", "rejected_response")
MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
REASONING = ("reasoning_content", "thinking", "reasoning")
"""Templates and data sets disagree on the name."""
TURN_REASONING = (*REASONING, "thought", "tool_plan")

_VERDICTS = ("label", "kto_tag")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
_MATERIAL = ("instruction", "input", "context")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss_scale")
_MARKS = ("train", "loss", "training", "trainable", "learn", "loss_mask", "step_loss_mask")
_UNREAD_MARKS = ("mask", "train_detail", "training_detail")
_VARIABLES = ("documents", "enable_thinking", "reasoning_effort")
FIELDS = records.FIELDS.union(
    *(ANSWERS, PREFERENCES, MASKS, REASONING, _VERDICTS, SYSTEM, _MATERIAL, _MEDIA, _WEIGHTS),
    *(_VARIABLES, ("train", "input_ids", "labels", "chat_template_kwargs")),
)

_SWITCHES = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "off"), False),
}
_LIST_OF_TURNS = re.compile(r"""\s*\[\s*\{""")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.I)


def is_given(value: Any) -> bool:
    """Tables spell a missing value as null, NaN or an empty cell."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    if hasattr(value, "__len__"):
        return len(value) > 0
    return value is not None and value == value


def _given(fields: Json, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name in fields and is_given(fields[name])]


def _switch(value: Any) -> bool | None:
    return _SWITCHES.get(str(value).strip().lower())


def _nested(value: Any, where: str) -> Any:
    """JSON text, or a list or dict as Python prints it, which is what pandas puts in a CSV file."""
    try:
        return decoded(value, where)
    except BadConversation:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            if isinstance(found := ast.literal_eval(value.strip()), list | dict):
                return found
        raise


def _holds(text: str, part: str) -> bool:
    """As whole words. Data sets often keep the columns that their prompts were made from."""
    before, found, after = text.partition(part.strip())
    return bool(found) and not before[-1:].isalnum() and not after[:1].isalnum()


def _is_trained(fields: Json, names: tuple[str, ...], where: str) -> bool | None:
    """What the marks among `names` say, if there are any. A weight of 1 changes nothing."""
    said = set()
    for name in _given(fields, names):
        if (mark := _switch(fields[name])) is None:
            raise BadConversation(
                f"has a {name} other than 0 or 1 in {where}: {reprlib.repr(fields[name])}",
                "A turn is trained on or not. Give 0 or 1, or remove the field",
            )
        if not (mark and name in _WEIGHTS):
            said.add(mark != (name == "masked"))
    if len(said) > 1:
        raise BadConversation(f"has marks that contradict each other in {where}")
    return said.pop() if said else None


def _refuse_unread(fields: Json, names: tuple[str, ...], where: str) -> None:
    if found := _given(fields, names):
        raise BadConversation(
            f"has `{found[0]}` in {where}, which cannot be trained as it says",
            "Only text is trained on, in whole turns. Remove the field if it does not matter",
        )


def _without_reasoning_parts(turn: Json, where: str) -> Json:
    parts, thoughts = [], []
    for part in turn["content"]:
        if isinstance(part, dict):
            if _is_trained(part, (*_WEIGHTS, *_MARKS), where) is not None:
                raise BadConversation(f"marks a part of {where}", "Mark whole turns")
            if part.get("type") in (*REASONING, "reasoning_text"):
                thought = part.get(part["type"]) or part.get("text") or ""
                thoughts.append(expect(thought, str, f"the reasoning of {where}"))
                continue
        parts.append(part)
    return {**turn, "content": parts, **({"thinking": "".join(thoughts)} if thoughts else {})}


def _with_arguments_as_text(call: Any) -> Any:
    """As text, they keep their nulls."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("arguments"), dict)):
        return call
    text = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return {**call, "function": {**function, "arguments": text}}


def _turn(turn: Json, where: str, keeps_nulls: bool) -> Json:
    if turn.keys() == {"role", "content"} and isinstance(turn["content"], str):
        return turn
    _refuse_unread(turn, _MEDIA + _UNREAD_MARKS, where)
    # NeMo's `label` on a turn is a description. Only a switch is a mark.
    marks = (*_WEIGHTS, *_MARKS, "masked", *["label"] * (_switch(turn.get("label")) is not None))
    trained = _is_trained(turn, marks, where)
    turn = {name: value for name, value in turn.items() if name not in marks}
    if trained is not None:
        turn |= {"train": True} if trained else {"weight": 0}
    if isinstance(turn.get("content"), list):
        turn = _without_reasoning_parts(turn, where)
    thoughts = {
        expect(turn[name], str, f"`{name}` of {where}") for name in _given(turn, TURN_REASONING)
    }
    if len(thoughts) > 1:
        raise BadConversation(f"has reasoning in two fields of {where}")
    if thoughts:
        turn = {name: value for name, value in turn.items() if name not in TURN_REASONING}
        turn["reasoning_content"] = thoughts.pop()
    if keeps_nulls and isinstance(turn.get("tool_calls"), list):
        turn["tool_calls"] = list(map(_with_arguments_as_text, turn["tool_calls"]))
    return turn


def _turns(value: Any, name: str) -> list[Json]:
    value = _nested(value, f"`{name}`")
    listed = expect(list(value) if isinstance(value, tuple) else value, list, f"`{name}`")
    turns = {}
    for number, turn in enumerate(listed, 1):
        where = f"message {number} of `{name}`"
        is_text = isinstance(turn, str) and turn.startswith("{")
        turns[where] = expect(_nested(turn, where) if is_text else turn, dict, where)
    # Arrow gives every turn the same fields, and every call the same arguments, by adding nulls.
    keeps_nulls = len({frozenset(turn) for turn in turns.values()}) > 1
    return [_turn(turn, where, keeps_nulls) for where, turn in turns.items()]


def _is_turn(value: Any) -> bool:
    role = value.get("role", value.get("from")) if isinstance(value, dict) else None
    return str(role).strip().lower() in ROLES and len(value) > 1


def _text_or_turns(value: Any, name: str) -> Any:
    if isinstance(value, str) and _LIST_OF_TURNS.match(value) and _NAMES_A_ROLE.search(value):
        turns = _nested(value, f"`{name}`")
        said = {"content", "value", "tool_calls", "function_call"}
        # An answer may itself be JSON that lists people with their roles.
        if all(_is_turn(turn) and said & turn.keys() for turn in turns):
            value = turns
    value = [value] if _is_turn(value) else value
    return _turns(value, name) if isinstance(value, list | tuple) else value


def _texts(fields: Json, names: tuple[str, ...]) -> dict[str, str]:
    """A list of passages is joined."""
    texts = {}
    for name in _given(fields, names):
        passages = fields[name] if isinstance(fields[name], list) else [fields[name]]
        texts[name] = "\n\n".join(expect(passage, str, f"`{name}`") for passage in passages)
    return texts


def _history(fields: Json) -> list[Json]:
    earlier = _nested(fields["history"], "`history`") if _given(fields, ("history",)) else []
    if isinstance(earlier, list) and any(map(_is_turn, earlier)):
        return _turns(earlier, "history")
    return [turn.message for turn in records.history({"history": earlier})]


def _question_and_answer(fields: Json) -> tuple[Json, tuple[str, ...]]:
    """The layout's fields, and the names of those that could not be put into the question."""
    is_alpaca = "instruction" in fields and (
        "prompt" not in fields or (fields.get("output") is not None and fields["instruction"])
    )
    asks = "instruction" if is_alpaca else "prompt"
    order = ("output", *ANSWERS) if is_alpaca else ANSWERS
    answers = next(iter(_given(fields, order)), None)
    question = _text_or_turns(fields.get(asks, ""), asks)
    answer = _text_or_turns(fields[answers], answers) if answers else ""
    if answer and asks not in fields and not _given(fields, _MATERIAL):
        raise BadConversation(
            "has an answer, and nothing as `prompt`", "Name the question in data.columns.prompt"
        )
    if isinstance(question, list):
        unplaced = tuple(name for name in _MATERIAL if name != asks)
        return {"prompt": _history(fields) + question, "completion": answer}, unplaced
    parts = [expect(question, str, f"`{asks}`")]
    for name, text in _texts(fields, _MATERIAL).items():
        if name != asks and ((is_alpaca and name == "input") or not _holds("\n".join(parts), text)):
            parts.insert(0 if name == "instruction" else len(parts), text)
    content = "\n\n".join(part for part in parts if part.strip())
    earlier = _history(fields)
    if not is_alpaca:
        return {
            "prompt": [*earlier, {"role": "user", "content": content}],
            "completion": answer,
        }, ()
    if not isinstance(answer, list):
        answer = expect(answer, str, f"`{answers}`")
        answer = [{"role": "assistant", "content": answer}] if answer else []
    return {"messages": [*earlier, {"role": "user", "content": content}, *answer]}, ()


def refuse_preference(fields: Json) -> None:
    if found := _given(fields, PREFERENCES):
        raise BadConversation(
            f"is a preference record: it has `{found[-1]}`",
            "Such records are not examples to imitate. To learn the chosen answers alone, set "
            "data.columns.completion=chosen, or data.columns.messages=chosen for conversations",
        )
    for name in _given(fields, _VERDICTS):
        if _switch(fields[name]) is False:
            raise BadConversation(
                f"has `{name}`: {fields[name]}, which marks an answer that should not be imitated",
                f"Remove such records, or the field `{name}` if it means something else",
            )


def refuse_masks(fields: Json) -> None:
    has_labels = "input_ids" in fields and str(IGNORE) in str(fields.get("labels"))
    if found := _given(fields, MASKS) + ["labels"] * has_labels:
        raise BadConversation(
            f"has `{found[0]}`, which is obeyed only beside `input_ids` in an Arrow data set",
            "Write the tokenised rows with save_to_disk, or remove the field",
        )


def _variables(fields: Json) -> Json:
    variables = {name: fields[name] for name in _given(fields, _VARIABLES)}
    if "documents" in variables:
        variables["documents"] = _nested(variables["documents"], "`documents`")
    if "enable_thinking" in variables:
        variables["enable_thinking"] = _switch(variables["enable_thinking"])
    for name in _given(fields, ("chat_template_kwargs",)):
        variables |= expect(_nested(fields[name], f"`{name}`") or {}, dict, f"`{name}`")
    return dict(records.without_nulls(variables))


def _schema(tool: Json) -> Json:
    """OpenAI's wrapped form, from the bare one, Anthropic's or that of the Responses API."""
    if "function" not in tool and "name" not in tool:
        return tool
    function = tool.get("function") or {key: tool[key] for key in tool if key != "type"}
    function = dict(expect(_nested(function, "a tool"), dict, "a tool"))
    if parameters := function.pop("input_schema", None) or function.get("parameters"):
        function["parameters"] = _nested(parameters, "a tool's parameters")
    return {**(tool if "function" in tool else {"type": "function"}), "function": function}


def _system(fields: Json) -> str | None:
    texts = _texts(fields, SYSTEM)
    if len({text.strip() for text in texts.values()}) > 1:
        raise BadConversation(
            f"has different texts in {' and '.join(f'`{name}`' for name in texts)}",
            "Name the one to use in data.columns.system",
        )
    return next(iter(texts.values()), None)


def _require_in_messages(conversation: Conversation, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        if not any(_holds(message["content"], text) for message in conversation.messages):
            raise BadConversation(
                f"has `{name}` beside its messages, and none of them holds that text",
                "Put it into a message, or remove the field"
                + f". If it is the system prompt, set data.columns.system={name}"
                * (name != "system"),
            )


def _with_reasoning(conversation: Conversation, fields: Json) -> Conversation:
    """A column of reasoning belongs to the last answer. Nemotron's only says `on` or `off`."""
    names = [name for name in _given(fields, REASONING) if _switch(fields[name]) is None]
    if not names or True not in conversation.trained:
        return conversation
    messages, thought = list(conversation.messages), _texts(fields, (names[0],))[names[0]]
    last = max(number for number, trained in enumerate(conversation.trained) if trained)
    if not _holds(messages[last]["content"], thought):
        messages[last] = {"reasoning_content": thought, **messages[last]}
    return replace(conversation, messages=messages)


def _layout(fields: Json) -> tuple[Json, tuple[str, ...]]:
    for name in _given(fields, LISTS):
        layout = {name: _turns(fields[name], name)}
        layout[name] = _history(fields) + layout[name]
        return layout, _MATERIAL
    if any(name in fields for name in (*QUESTIONS, *ANSWERS)):
        return _question_and_answer(fields)
    return {}, ()


def read(record: Any) -> Conversation:
    """The conversation that a record means, with all that bears on how it is trained."""
    fields = {
        name: value
        for name, value in expect(record, dict, "a record").items()
        if value is not None and not (isinstance(value, float) and value != value)
    }
    refuse_preference(fields)
    refuse_masks(fields)
    _refuse_unread(fields, _MEDIA, "the record")
    layout, unplaced = _layout(fields)
    if not layout and (not record or any(name in record for name in (*LISTS, *QUESTIONS))):
        return Conversation([], [])
    system, variables = _system(fields), _variables(fields)
    offered = {
        name: _nested(fields[name], f"`{name}`") for name in _given(fields, ("tools", "functions"))
    }
    offered["tools"] = variables.pop("tools", None) or offered.get("tools")
    conversation = records.parse({**layout, **offered, "system": system})
    _require_in_messages(
        conversation, _texts(fields, unplaced) | ({"system": system} if system else {})
    )
    conversation = _with_reasoning(conversation, fields)
    if _is_trained(fields, (*_WEIGHTS, "train"), "the record") is False:
        return Conversation([], [])
    tools = conversation.tools and list(map(_schema, conversation.tools))
    return replace(conversation, tools=tools, variables=variables or None)
