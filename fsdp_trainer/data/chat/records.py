"""Turns records in the usual layouts into the messages that chat templates take."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.formats.base import BadRecord

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_READ_HERE = {"role", "from", "content", "value", "tool_calls", "function_call", "weight"}


class BadConversation(BadRecord):
    def __init__(self, cause: str, remedy: str = "Fix the record; see docs/chat.md") -> None:
        super().__init__(cause, remedy)


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    """Each has a `role` (system, user, assistant or tool) and a string as `content`."""
    trained: list[bool]  # For each message, whether it is an answer to learn from.
    tools: list[Json] | None = None
    # By their index, the messages of which the record itself says whether to train on them.
    marks: dict[int, bool] = field(default_factory=dict)
    variables: Json | None = None  # The record's own variables for the template.

    def answers(self) -> list[int]:
        return [n for n, message in enumerate(self.messages) if message["role"] == "assistant"]


class Arguments(dict[str, Any]):
    """Holds a tool call's arguments, with the JSON text that the record gave them as, if it did."""

    text: str | None = None

    def as_text(self) -> str:
        return self.text or json.dumps(self, ensure_ascii=False, default=str)


class Turn(NamedTuple):
    message: Json
    trained: bool
    mark: bool | None = None


def without_nulls(value: Any) -> Any:
    """Drops None and NaN, which Parquet and pandas write for the fields that a record lacks."""
    if isinstance(value, Mapping):
        return {k: without_nulls(v) for k, v in value.items() if v is not None and v == v}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def expect(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        wanted = {"str": "text", "list": "a list", "dict": "an object"}[kind.__name__]
        found = "nothing" if value is None else reprlib.repr(value)
        raise BadConversation(f"has {found} as {where}, which should be {wanted}")
    return value


def decoded(value: Any, where: str) -> Any:
    """Decodes JSON text, as which CSV files and OpenAI's API hold nested values."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise BadConversation(f"has text that is not JSON as {where} ({error.msg})") from error


def _text(content: Any, where: str) -> str:
    if not isinstance(content, list):
        return expect(content, str, where)
    texts = []
    for part in content:
        if isinstance(part, dict) and not str(part.get("type", "text")).endswith("text"):
            raise BadConversation(f"has a part of type {part['type']!r} in {where}, not text")
        text = part.get("text") if isinstance(part, dict) else part
        texts.append(expect(text, str, f"a part of {where}"))
    return "".join(texts)


def _tool_call(call: Any, where: str) -> Json:
    function = expect(expect(call, dict, where).get("function", call), dict, where)
    name = expect(function.get("name"), str, f"the name of {where}")
    of = f"the arguments of {where}"
    given = function.get("arguments") or {}
    arguments = Arguments(expect(decoded(given, of), dict, of))
    arguments.text = given if isinstance(given, str) else None
    identifier = {"id": call["id"]} if "id" in call else {}
    return {**identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def _message(turn: Any, where: str) -> Turn:
    speaker = expect(turn, dict, where).get("role", turn.get("from"))
    speaker = expect(speaker, str, f"the role of {where}").strip().lower()
    if speaker not in ROLES:
        raise BadConversation(
            f"has the role {reprlib.repr(speaker)} in {where}, not system, user, assistant or tool"
        )
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    role = ROLES[speaker]
    message = {"role": role, "content": ""} | {k: v for k, v in turn.items() if k not in _READ_HERE}
    if calls := decoded(calls or None, f"the tool calls of {where}"):
        if role != "assistant":
            raise BadConversation(f"has a tool call in {where}, which is not the assistant's")
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, f"a tool call of {where}") for call in calls]
    if role == "tool" and isinstance(content, dict | int | float):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if content is not None or not calls:
        message["content"] = _text(content, f"the content of {where}")
    if (weight := turn.get("weight", 1)) not in (0, 1):
        raise BadConversation(f"has a weight other than 0 or 1 in {where}")
    mark = False if weight == 0 else True if turn.get("train") is True else None
    return Turn(message, role == "assistant" and weight == 1, mark)


def _turns(record: Json, name: str) -> list[Turn]:
    turns = expect(without_nulls(decoded(record[name], f"`{name}`")), list, f"`{name}`")
    return [_message(turn, f"message {n} of `{name}`") for n, turn in enumerate(turns, 1)]


def _turn(role: str, content: Any, name: str) -> list[Turn]:
    """An empty cell is a missing answer, not one that teaches silence."""
    message = {"role": role, "content": expect(content, str, f"`{name}`")}
    return [Turn(message, role == "assistant" and bool(content.strip()))]


def history(record: Json) -> list[Turn]:
    turns: list[Turn] = []
    for pair in expect(decoded(record.get("history") or [], "`history`"), list, "`history`"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadConversation("has an entry in `history` that is not [question, answer]")
        turns += _turn("user", pair[0], "history") + _turn("assistant", pair[1], "history")
    return turns


def _alpaca(record: Json) -> list[Turn]:
    turns = history(record)
    parts = [expect(record.get(key, ""), str, f"`{key}`") for key in ("instruction", "input")]
    turns += _turn("user", "\n\n".join(part for part in parts if part.strip()), "instruction")
    return turns + _turn("assistant", record.get("output"), "output")


def _prompt_and_completion(record: Json) -> list[Turn]:
    """The prompt is context, even where the assistant speaks in it."""
    prompt, completion = (
        _turns(record, name)
        if isinstance(record.get(name), list)
        else _turn(role, record.get(name), name)
        for name, role in (("prompt", "user"), ("completion", "assistant"))
    )
    return [turn._replace(trained=False) for turn in prompt] + completion


LAYOUTS: dict[tuple[str, ...], Callable[[Json], list[Turn]]] = {
    ("messages",): lambda record: _turns(record, "messages"),
    ("conversations",): lambda record: _turns(record, "conversations"),
    ("instruction", "output"): _alpaca,
    ("prompt", "completion"): _prompt_and_completion,
}
FIELDS = {"input", "history", "system", "tools", "functions"}.union(*LAYOUTS)


def objects(record: Json, name: str) -> list[Json]:
    where = f"`{name}`"
    listed = expect(decoded(record.get(name) or [], where) or [], list, where)
    return [expect(decoded(tool, "a tool"), dict, "a tool") for tool in listed]


def parse(record: Any) -> Conversation:
    fields = expect(without_nulls(record), dict, "a record")
    # A layout that is only half there is read too, so that the error names what it lacks.
    names = max(LAYOUTS, key=lambda names: sum(name in fields for name in names) / len(names))
    if fields.keys().isdisjoint(names):
        # Like a null text, a null conversation is empty rather than malformed.
        if any(name in record for layout in LAYOUTS for name in layout):
            return Conversation([], [])
        layouts = ", ".join(" with ".join(f"`{name}`" for name in names) for names in LAYOUTS)
        raise BadConversation(f"is not a conversation: it has none of {layouts}")
    turns = LAYOUTS[names](fields)
    if fields.get("system") and not any(turn.message["role"] == "system" for turn in turns):
        turns = _turn("system", fields["system"], "system") + turns
    tools = objects(fields, "tools")
    # OpenAI's older layout, which goes with `function_call`.
    tools = tools or [{"type": "function", "function": f} for f in objects(fields, "functions")]
    marks = {number: turn.mark for number, turn in enumerate(turns) if turn.mark is not None}
    messages, trained = [turn.message for turn in turns], [turn.trained for turn in turns]
    return Conversation(messages, trained, tools or None, marks)
