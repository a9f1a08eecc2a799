"""Rewrites what other trainers put on a turn as the fields that `records` reads, or refuses it."""

from __future__ import annotations

import ast
import json
import re
import reprlib
from contextlib import suppress
from typing import Any

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.chat.records import ROLES, BadConversation, decoded, expect

REASONING = ("reasoning_content", "thinking", "reasoning")
"""Templates and data sets disagree on the name."""
TURN_REASONING = (*REASONING, "thought", "tool_plan")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss_scale")
_MARKS = ("train", "loss", "training", "trainable", "learn", "loss_mask", "step_loss_mask")
_UNREAD_MARKS = ("mask", "train_detail", "training_detail")
_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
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


def given(fields: Json, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name in fields and is_given(fields[name])]


def switch(value: Any) -> bool | None:
    with suppress(ValueError, TypeError, OverflowError):
        return {0.0: False, 1.0: True}.get(float(value))
    return _SWITCHES.get(str(value).strip().lower())


def nested(value: Any, where: str) -> Any:
    """Decodes JSON text, or a list or dict as Python prints it, which is what pandas puts in a CSV
    file.
    """
    try:
        return decoded(value, where)
    except BadConversation:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            if isinstance(found := ast.literal_eval(value.strip()), list | dict):
                return found
        raise


def is_trained(fields: Json, names: tuple[str, ...], where: str) -> bool | None:
    """Returns what the marks among `names` say, if there are any. A weight of 1 changes nothing."""
    said = set()
    for name in given(fields, names):
        if (mark := switch(fields[name])) is None:
            raise BadConversation(
                f"has a {name} other than 0 or 1 in {where}: {reprlib.repr(fields[name])}",
                "A turn is trained on or not. Give 0 or 1, or remove the field",
            )
        if not (mark and name in WEIGHTS):
            said.add(mark != (name == "masked"))
    if len(said) > 1:
        raise BadConversation(f"has marks that contradict each other in {where}")
    return said.pop() if said else None


def refuse_unread(fields: Json, names: tuple[str, ...], where: str) -> None:
    if found := given(fields, names):
        raise BadConversation(
            f"has `{found[0]}` in {where}, which cannot be trained as it says",
            "Only text is trained on, in whole turns. Remove the field if it does not matter",
        )


def _without_reasoning_parts(turn: Json, where: str) -> Json:
    parts, thoughts = [], []
    for part in turn["content"]:
        if isinstance(part, dict):
            if is_trained(part, (*WEIGHTS, *_MARKS), where) is not None:
                raise BadConversation(f"marks a part of {where}", "Mark whole turns")
            if part.get("type") in (*REASONING, "reasoning_text"):
                thought = part.get(part["type"]) or part.get("text") or ""
                thoughts.append(expect(thought, str, f"the reasoning of {where}"))
                continue
        parts.append(part)
    return {**turn, "content": parts, **({"thinking": "".join(thoughts)} if thoughts else {})}


def _with_arguments_as_text(call: Any) -> Any:
    """Turns the arguments of calls into text, in which they keep their nulls."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("arguments"), dict)):
        return call
    text = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return {**call, "function": {**function, "arguments": text}}


def _turn(turn: Json, where: str, keeps_nulls: bool) -> Json:
    if turn.keys() == {"role", "content"} and isinstance(turn["content"], str):
        return turn
    refuse_unread(turn, MEDIA + _UNREAD_MARKS, where)
    # NeMo's `label` on a turn is a description. Only a switch is a mark.
    marks: tuple[str, ...] = (*WEIGHTS, *_MARKS, "masked")
    if switch(turn.get("label")) is not None:
        marks += ("label",)
    trained = is_trained(turn, marks, where)
    turn = {name: value for name, value in turn.items() if name not in marks}
    if trained is not None:
        turn |= {"train": True} if trained else {"weight": 0}
    if isinstance(turn.get("content"), list):
        turn = _without_reasoning_parts(turn, where)
    thoughts = {
        expect(turn[name], str, f"`{name}` of {where}") for name in given(turn, TURN_REASONING)
    }
    if len(thoughts) > 1:
        raise BadConversation(f"has reasoning in two fields of {where}")
    if thoughts:
        turn = {name: value for name, value in turn.items() if name not in TURN_REASONING}
        turn["reasoning_content"] = thoughts.pop()
    if keeps_nulls and isinstance(turn.get("tool_calls"), list):
        turn["tool_calls"] = list(map(_with_arguments_as_text, turn["tool_calls"]))
    return turn


def read_turns(value: Any, name: str) -> list[Json]:
    value = nested(value, f"`{name}`")
    listed = expect(list(value) if isinstance(value, tuple) else value, list, f"`{name}`")
    turns = {}
    for number, turn in enumerate(listed, 1):
        where = f"message {number} of `{name}`"
        is_text = isinstance(turn, str) and turn.startswith("{")
        turns[where] = expect(nested(turn, where) if is_text else turn, dict, where)
    # Arrow gives every turn the same fields, and every call the same arguments, by adding nulls.
    keeps_nulls = len({frozenset(turn) for turn in turns.values()}) > 1
    return [_turn(turn, where, keeps_nulls) for where, turn in turns.items()]


def role_of(turn: Json) -> str | None:
    return ROLES.get(str(turn.get("role") or turn.get("from")).strip().lower())


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and len(value) > 1 and role_of(value) is not None


def text_or_turns(value: Any, name: str) -> Any:
    if isinstance(value, str) and _LIST_OF_TURNS.match(value) and _NAMES_A_ROLE.search(value):
        turns = nested(value, f"`{name}`")
        said = {"content", "value", "tool_calls", "function_call"}
        # An answer may itself be JSON that lists people with their roles.
        if all(is_turn(turn) and said & turn.keys() for turn in turns):
            value = turns
    value = [value] if is_turn(value) else value
    return read_turns(value, name) if isinstance(value, list | tuple) else value
