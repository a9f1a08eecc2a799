"""Rewrites what other trainers put on a record as the fields that `records` reads, or refuses it.

A field that is named nowhere here or there is taken for bookkeeping, such as an id or a source.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fsdp_trainer.contracts import IGNORE, Json
from fsdp_trainer.data.chat import records
from fsdp_trainer.data.chat.records import BadConversation, Conversation, expect
from fsdp_trainer.data.chat.turns import (
    MEDIA,
    REASONING,
    WEIGHTS,
    given,
    is_trained,
    is_turn,
    nested,
    read_turns,
    refuse_unread,
    role_of,
    switch,
    text_or_turns,
)

LISTS = ("messages", "conversations")
QUESTIONS = ("prompt", "instruction")
ANSWERS = ("completion", "output", "response")
PREFERENCES = ("chosen", "rejected", "chosen_response", "rejected_response")
MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")

VERDICTS = ("label", "kto_tag")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
MATERIAL = ("instruction", "input", "context")
_VARIABLES = ("documents", "enable_thinking", "reasoning_effort")
FIELDS = records.FIELDS.union(
    *(ANSWERS, PREFERENCES, MASKS, REASONING, VERDICTS, SYSTEM, MATERIAL, MEDIA, WEIGHTS),
    *(_VARIABLES, ("train", "input_ids", "labels", "chat_template_kwargs")),
)


def _holds(text: str, part: str) -> bool:
    """Returns whether `text` holds `part` as whole words.

    Data sets often keep the columns that their prompts were made from.
    """
    before, found, after = text.partition(part.strip())
    return bool(found) and not before[-1:].isalnum() and not after[:1].isalnum()


def _texts(fields: Json, names: tuple[str, ...]) -> dict[str, str]:
    """Returns the text of each given field, with a list of passages joined."""
    texts = {}
    for name in given(fields, names):
        passages = fields[name] if isinstance(fields[name], list) else [fields[name]]
        texts[name] = "\n\n".join(expect(passage, str, f"`{name}`") for passage in passages)
    return texts


def _history(fields: Json) -> list[Json]:
    earlier = nested(fields["history"], "`history`") if given(fields, ("history",)) else []
    if isinstance(earlier, list) and any(map(is_turn, earlier)):
        return read_turns(earlier, "history")
    return [turn.message for turn in records.history({"history": earlier})]


def _question_and_answer(fields: Json) -> tuple[Json, tuple[str, ...]]:
    """Returns the layout's fields, and the names of those that found no place in the question."""
    is_alpaca = "instruction" in fields and (
        "prompt" not in fields or (fields.get("output") is not None and fields["instruction"])
    )
    asks = "instruction" if is_alpaca else "prompt"
    order = ("output", *ANSWERS) if is_alpaca else ANSWERS
    answers = next(iter(given(fields, order)), None)
    question = text_or_turns(fields.get(asks, ""), asks)
    answer = text_or_turns(fields[answers], answers) if answers else ""
    if answer and asks not in fields and not given(fields, ("instruction", "input")):
        raise BadConversation(
            "has an answer, and nothing as `prompt`", "Name the question in data.columns.prompt"
        )
    if isinstance(question, list):
        unplaced = tuple(name for name in MATERIAL if name != asks)
        return {"prompt": _history(fields) + question, "completion": answer}, unplaced
    parts = [expect(question, str, f"`{asks}`")]
    for name, text in _texts(fields, MATERIAL).items():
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
    if found := given(fields, PREFERENCES):
        raise BadConversation(
            f"is a preference record: it has `{found[-1]}`",
            "Set objective.kind=dpo to train on such pairs. To imitate the chosen answers alone, "
            "set data.columns.completion=chosen, or data.columns.messages=chosen for conversations",
        )
    for name in given(fields, VERDICTS):
        if switch(fields[name]) is False:
            raise BadConversation(
                f"has `{name}`: {fields[name]}, which marks an answer that should not be imitated",
                f"Remove such records, or the field `{name}` if it means something else",
            )


def refuse_masks(fields: Json) -> None:
    has_labels = "input_ids" in fields and str(IGNORE) in str(fields.get("labels"))
    found = given(fields, MASKS)
    if has_labels:
        found.append("labels")
    if found:
        raise BadConversation(
            f"has `{found[0]}`, which is obeyed only beside `input_ids` in an Arrow data set",
            "Write the tokenised rows with save_to_disk, or remove the field",
        )


def _variables(fields: Json) -> Json:
    variables = {name: fields[name] for name in given(fields, _VARIABLES)}
    if "documents" in variables:
        variables["documents"] = nested(variables["documents"], "`documents`")
    if "enable_thinking" in variables:
        variables["enable_thinking"] = switch(variables["enable_thinking"])
    for name in given(fields, ("chat_template_kwargs",)):
        variables |= expect(nested(fields[name], f"`{name}`") or {}, dict, f"`{name}`")
    return dict(records.without_nulls(variables))


def _schema(tool: Json) -> Json:
    """Wraps a bare schema, Anthropic's or that of the Responses API in OpenAI's form."""
    if "function" not in tool and "name" not in tool:
        return tool
    function = tool.get("function") or {key: tool[key] for key in tool if key != "type"}
    function = dict(expect(nested(function, "a tool"), dict, "a tool"))
    if parameters := function.pop("input_schema", None) or function.get("parameters"):
        function["parameters"] = nested(parameters, "a tool's parameters")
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
            remedy = "Put it into a message, or remove the field"
            if name != "system":
                remedy += f". If it is the system prompt, set data.columns.system={name}"
            raise BadConversation(
                f"has `{name}` beside its messages, and none of them holds that text", remedy
            )


def _with_reasoning(conversation: Conversation, fields: Json) -> Conversation:
    """Gives a column of reasoning to the last answer. Nemotron's only says `on` or `off`."""
    names = [name for name in given(fields, REASONING) if switch(fields[name]) is None]
    if not names or True not in conversation.trained:
        return conversation
    messages, thought = list(conversation.messages), _texts(fields, (names[0],))[names[0]]
    last = max(number for number, trained in enumerate(conversation.trained) if trained)
    if not _holds(messages[last]["content"], thought):
        messages[last] = {"reasoning_content": thought, **messages[last]}
    return replace(conversation, messages=messages)


def _layout(fields: Json) -> tuple[Json, tuple[str, ...]]:
    for name in given(fields, LISTS):
        turns = _history(fields) + read_turns(fields[name], name)
        answers = given(fields, ANSWERS)
        if answers and turns and role_of(turns[-1]) != "assistant":
            answer = text_or_turns(fields[answers[0]], answers[0])
            return {"prompt": turns, "completion": answer}, MATERIAL
        return {name: turns}, MATERIAL
    if any(name in fields for name in (*QUESTIONS, *ANSWERS)):
        return _question_and_answer(fields)
    return {}, ()


def read(record: Any) -> Conversation:
    """Returns the conversation that a record means, with all that bears on how it is trained."""
    fields = {
        name: value
        for name, value in expect(record, dict, "a record").items()
        if value is not None and not (isinstance(value, float) and value != value)
    }
    refuse_preference(fields)
    refuse_masks(fields)
    refuse_unread(fields, MEDIA, "the record")
    layout, unplaced = _layout(fields)
    if not layout and (not record or any(name in record for name in (*LISTS, *QUESTIONS))):
        return Conversation([], [])
    system, variables = _system(fields), _variables(fields)
    offered = {
        name: nested(fields[name], f"`{name}`") for name in given(fields, ("tools", "functions"))
    }
    offered["tools"] = variables.pop("tools", None) or offered.get("tools")
    conversation = records.parse({**layout, **offered, "system": system})
    _require_in_messages(
        conversation, _texts(fields, unplaced) | ({"system": system} if system else {})
    )
    conversation = _with_reasoning(conversation, fields)
    if is_trained(fields, (*WEIGHTS, "train"), "the record") is False:
        return Conversation([], [])
    tools = conversation.tools and list(map(_schema, conversation.tools))
    return replace(conversation, tools=tools, variables=variables or None)
