"""Tells conversations from text, and takes them from a file's records."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fsdp_trainer.config.data import ColumnsConfig
from fsdp_trainer.contracts import Json
from fsdp_trainer.data.chat import conventions, records
from fsdp_trainer.data.chat.conventions import ANSWERS, LISTS, MASKS, PREFERENCES, QUESTIONS
from fsdp_trainer.data.chat.records import BadConversation, Conversation
from fsdp_trainer.data.chat.turns import is_given
from fsdp_trainer.data.documents import entries
from fsdp_trainer.data.fields import MissingField, TextField
from fsdp_trainer.data.formats import holds_tokens, open_reader
from fsdp_trainer.data.formats.base import BadRecord, Columns
from fsdp_trainer.errors import UserError

_LOOKED_AT, _SEARCHED = 100, 10_000
_UNNAMED = ColumnsConfig()
_LAYOUTS = [*((name,) for name in LISTS), *((q, a) for q in QUESTIONS for a in ANSWERS)]
_TELLING = {*LISTS, *QUESTIONS, *ANSWERS, *PREFERENCES, *MASKS, "input_ids"}


def plain_name(name: object) -> str:
    """Normalises a name, since spreadsheets' headers come in any case and with spaces."""
    return str(name).strip().casefold()


def _with_plain_names(record: Json) -> Json:
    return {plain_name(name): field for name, field in record.items()} | record


def _names_messages(record: Any, column: str) -> bool:
    """Returns whether the column holds messages.

    Under any name but `text`, they may be nested, or be JSON text as in a CSV file.
    """
    value = record.get(column) if isinstance(record, dict) else None
    if column != "text":
        with suppress(BadRecord, ValueError, RecursionError):
            value = TextField(column).find(record, column)
            value = json.loads(value) if isinstance(value, str) else value
    return isinstance(value, list) and any(
        isinstance(item, dict) and ("role" in item or "from" in item) for item in value
    )


def _found(record: Any, names: dict[str, str]) -> Json:
    """Returns the values of the user's columns that a record has, by our names for them."""
    found = {}
    for field, name in names.items() if isinstance(record, dict) else ():
        with suppress(MissingField):
            found[field] = TextField(name).find(record, name)
    return found


def renamed(record: Json, names: dict[str, str]) -> Json:
    """Returns the user's columns under our names, in place of the fields that would compete with
    them.
    """
    record = _with_plain_names(record)
    found = _found(record, names)
    dropped = {plain_name(names[field]).partition(".")[0] for field in found}
    # A table may mix layouts, and then leaves the cells of the others empty.
    given = {field for field, one in found.items() if is_given(one)}
    if "messages" in given:
        dropped |= {*LISTS, *QUESTIONS, *ANSWERS}
        if "completion" in given or ("completion" in found and "prompt" not in found):
            found["history" if "prompt" in given else "prompt"] = found.pop("messages")
    elif given & {"prompt", "completion"}:
        dropped |= set(LISTS)
    if "completion" in found:
        dropped |= set(ANSWERS)
    elif "prompt" in given and "output" not in dropped and "output" in record:
        found["completion"] = record["output"]
        dropped.add("output")
    if "system" in found:
        dropped |= set(conventions.SYSTEM)
    learnt = {plain_name(names[field]) for field in ("messages", "completion") if field in names}
    if plain_name(names.get("chosen", "chosen")) in learnt:
        # The user asked for the better answers, so the worse ones are only bookkeeping.
        dropped |= set(PREFERENCES)
        found = {field: one for field, one in found.items() if field not in PREFERENCES}
    return {name: one for name, one in record.items() if plain_name(name) not in dropped} | found


@dataclass(frozen=True)
class ConversationFields:
    column: str  # `data.text_column`, which may name a list of messages that has an unusual name.
    named: ColumnsConfig = _UNNAMED
    chosen: bool = True  # Whether the user named that column, or it is only the default.

    def own_columns(self, names: Sequence[str]) -> list[str]:
        own = list(self.named.named().values())
        if self.column != "text":
            own.append(self.column)
        picked = {name for one in own for name in TextField(one).columns(names)}
        return [name for name in names if name in picked]

    def columns(self, names: Sequence[str]) -> list[str]:
        named = self.own_columns(names)
        # A table of plain text may have a `label` or an `image` too.
        is_chat = named or not _TELLING.isdisjoint(map(plain_name, names))
        known = conventions.FIELDS if is_chat else records.FIELDS
        return [
            name for name in names if plain_name(name) in known or name in (*named, self.column)
        ]

    def parse(self, value: Any) -> Conversation:
        names = self.named.named()
        if self.column != "text" or _names_messages(value, "text"):
            names = {"messages": self.column} | names
        try:
            if not isinstance(value, dict):
                return records.parse(value)
            return conventions.read(renamed(value, names))
        except RecursionError as error:
            raise BadConversation("is nested too deeply") from error

    def size(self, content: Conversation) -> int:
        variables = len(repr(content.variables)) if content.variables else 0
        return len(repr((content.messages, content.tools))) + variables


def first_records(path: str, columns: Columns, count: int) -> Iterator[Any]:
    reader = open_reader(path, columns)
    if not reader.running_text:
        yield from (entry.value for entry in islice(entries(reader), count))


def require_columns(named: ColumnsConfig, paths: Sequence[str]) -> None:
    """Refuses a name in `data.columns` that none of these files has, since it may be misspelt."""
    missing = named.named()
    seen: dict[str, None] = {}
    columns = ConversationFields("text", named).own_columns
    for path in paths:
        if not missing or holds_tokens(path):
            continue
        for record in first_records(path, columns, _SEARCHED):
            seen |= dict.fromkeys(record if isinstance(record, dict) else ())
            with suppress(BadRecord):
                found = _found(record, missing)
                missing = {field: name for field, name in missing.items() if field not in found}
            if not missing:
                break
    if missing and seen:  # Of a file with no readable record, opening it says more.
        field, name = next(iter(missing.items()))
        listed = ", ".join(repr(str(one)[:40]) for one in list(seen)[:20])
        raise UserError(f"data.columns.{field}: the data has no column `{name}`. Found: {listed}.")


def _limits_training(record: Json, fields: ConversationFields, has_layout: bool) -> bool:
    """Returns whether training on the record's `text` would ignore its marks, masks or verdict."""
    record = _with_plain_names(record)
    try:
        conventions.refuse_masks(record)
        if has_layout:
            conventions.refuse_preference(record)
    except BadConversation:
        return True
    with suppress(BadRecord):
        if has_layout:
            conversation = fields.parse(record)
            return any(conversation.marks.get(n) is False for n in conversation.answers())
    return False


def holds_conversations(path: str, fields: ConversationFields) -> bool:
    """Returns whether a file holds conversations rather than text.

    The first record that has text or a conversation decides. One with both counts as text if the
    user chose that, unless the first records say that some of it must not be trained on.
    """
    column, text = fields.column, TextField(fields.column)
    own = {field: name for field, name in fields.named.named().items() if field != "system"}
    undecided = is_text = False

    def columns(names: Sequence[str]) -> list[str]:
        return sorted({*text.columns(names), *fields.columns(names)})

    for record in first_records(path, columns, _LOOKED_AT):
        names = set(map(plain_name, record)) if isinstance(record, dict) else set()
        has_layout = any(map(names.issuperset, _LAYOUTS))
        if column == "text" and names and _limits_training(record, fields, has_layout):
            return True
        if is_text:
            if not has_layout:
                break
            continue
        try:
            if _names_messages(record, column) or _found(record, own):
                return True
            content = text.parse(record)
        except MissingField:
            if has_layout or (column == "text" and not names.isdisjoint(PREFERENCES)):
                return True
            continue
        except BadRecord:
            content = None
        # The column is there. If it is empty in this record, a later one may have text in it.
        undecided |= has_layout
        is_text = content is not None
        if is_text and not has_layout:
            break
    if is_text and undecided and not fields.chosen:
        raise UserError(
            f"{path}: has both text and conversations. Set data.text_column=messages to train on "
            "the answers, or data.text_column=text to train on all of the text."
        )
    return not is_text and undecided and column in ("text", *LISTS)
