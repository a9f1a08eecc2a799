"""Puts tool schemas and calls into the form that a template wants."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.chat.records import Arguments

CALLED, ARGUMENT, _OFFERED = "CallOfTrial", "ArgumentOfTrial", "ToolOfTrial"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Any text."}},
    "required": ["key"],
}
_SCHEMA = {"name": _OFFERED, "description": "A trial.", "parameters": _PARAMETERS}
TRIAL_TOOLS: list[Json] = [{"type": "function", "function": _SCHEMA}]


def trial_call(identifier: str = "abcdefghi") -> Json:
    function = {"name": CALLED, "arguments": Arguments({"key": ARGUMENT})}
    call = {"id": identifier, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class ToolForm(NamedTuple):
    """The defaults are what transformers documents."""

    bare_schemas: bool = False
    bare_calls: bool = False
    text_arguments: bool = False
    null_content: bool = False
    """Some templates print calls only for a turn that has no content at all."""
    short_ids: bool = False
    """Mistral's templates take only ids of nine letters and digits."""
    shows_arguments: bool = False  # Whether a trial did.

    def schemas(self, tools: list[Json] | None) -> list[Json] | None:
        return (
            [tool.get("function", tool) for tool in tools] if tools and self.bare_schemas else tools
        )

    def _call(self, call: Json) -> Json:
        function = call["function"]
        if self.text_arguments:
            function = {**function, "arguments": function["arguments"].as_text()}
        if self.bare_calls:
            return {key: call[key] for key in call if key == "id"} | function
        return {**call, "function": function}

    def turn(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        content = None if self.null_content and not message["content"] else message["content"]
        return {
            **message,
            "content": content,
            "tool_calls": [*map(self._call, message["tool_calls"])],
        }

    def _id(self, call: Json, place: tuple[int, int]) -> str:
        given = str(call.get("id", ""))
        if given and (not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", given)):
            return given
        return hashlib.sha256(json.dumps([place, call], default=str).encode()).hexdigest()[:9]

    def with_ids(self, messages: list[Json]) -> list[Json]:
        """Each call gets an id that fits. A result that names no call answers the next one."""
        changed: list[Json] = []
        waiting: list[tuple[object, str]] = []
        for number, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                ids = [self._id(call, (number, part)) for part, call in enumerate(calls)]
                waiting = [(call.get("id"), new) for call, new in zip(calls, ids, strict=True)]
                calls = [{**call, "id": new} for call, new in zip(calls, ids, strict=True)]
                message = {**message, "tool_calls": calls}
            elif message["role"] == "tool":
                named = message.get("tool_call_id")
                if answered := next((one for one in waiting if named in (None, one[0])), None):
                    waiting.remove(answered)
                    message = {**message, "tool_call_id": answered[1]}
            changed.append(message)
        return changed


def find_form(trial: Callable[[ToolForm, Json], str]) -> ToolForm:
    """`trial` renders an answer with TRIAL_TOOLS, and gives no text if the template fails."""
    answer, form = {"role": "assistant", "content": "Answer"}, ToolForm()
    if _OFFERED not in trial(form, answer) and _OFFERED in trial(ToolForm(True), answer):
        form = ToolForm(bare_schemas=True)
    for null, bare, text in product((False, True), repeat=3):
        tried = form._replace(null_content=null, bare_calls=bare, text_arguments=text)
        printed = trial(tried, trial_call())
        # A template that prints its arguments as they are would spell an object as Python does.
        if CALLED in printed and ARGUMENT in printed and repr({"key": ARGUMENT}) not in printed:
            short_ids = not trial(tried, trial_call("call_1"))
            return tried._replace(short_ids=short_ids, shows_arguments=True)
    return form
