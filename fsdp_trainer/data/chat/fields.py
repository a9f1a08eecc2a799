"""Telling conversations from text, and taking them from a file's records."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from fsdp_trainer.data.chat.records import FIELDS, LAYOUTS, BadConversation, Conversation, parse
from fsdp_trainer.data.documents import entries
from fsdp_trainer.data.fields import MissingField, TextField
from fsdp_trainer.data.formats import open_reader
from fsdp_trainer.data.formats.base import BadRecord

logger = logging.getLogger(__name__)

_LOOKED_AT = 100


def _plain(name: object) -> str:
    """Spreadsheets' headers come in any case, and with spaces."""
    return str(name).strip().casefold()


def _names_messages(record: Any, column: str) -> bool:
    """Under any name but `text`, they may be nested, or be JSON text as in a CSV file."""
    value = record.get(column) if isinstance(record, dict) else None
    if column != "text":
        with suppress(BadRecord, ValueError, RecursionError):
            value = TextField(column).find(record, column)
            value = json.loads(value) if isinstance(value, str) else value
    return isinstance(value, list) and any(
        isinstance(item, dict) and ("role" in item or "from" in item) for item in value
    )


@dataclass(frozen=True)
class ConversationFields:
    """The `Parser` for conversations."""

    column: str
    """`data.text_column`, which may name a list of messages that has an unusual name."""

    def columns(self, names: Sequence[str]) -> list[str]:
        named = [self.column] if self.column == "text" else TextField(self.column).columns(names)
        return [name for name in names if _plain(name) in FIELDS or name in named]

    def parse(self, value: Any) -> Conversation:
        if isinstance(value, dict) and (self.column != "text" or _names_messages(value, "text")):
            with suppress(MissingField):
                value = {**value, "messages": TextField(self.column).find(value, self.column)}
        if isinstance(value, dict):
            value = {_plain(name): field for name, field in value.items()} | value
        try:
            return parse(value)
        except RecursionError as error:
            raise BadConversation("is nested too deeply") from error

    def size(self, content: Conversation) -> int:
        return len(repr((content.messages, content.tools)))


@cache
def _warn_of_both(path: str) -> None:
    logger.warning(
        "%s has both text and conversations, and its text is used. For the conversations, set "
        "data.text_column=messages.",
        path,
    )


def holds_conversations(path: str, column: str) -> bool:
    """The first record that has text or a conversation decides. One with both counts as text."""
    text, fields = TextField(column), ConversationFields(column)
    reader = open_reader(path, lambda names: sorted({*text.columns(names), *fields.columns(names)}))
    if reader.running_text:
        return False
    undecided = False
    for entry in islice(entries(reader), _LOOKED_AT):
        record = entry.value
        if _names_messages(record, column):
            return True
        names = set(map(_plain, record)) if isinstance(record, dict) else set()
        has_layout = any(map(names.issuperset, LAYOUTS))
        try:
            content = text.parse(record)
        except MissingField:
            if has_layout:
                return True
            continue
        except BadRecord:
            content = None
        # The column is there. If it is empty in this record, a later one may have text in it.
        undecided |= has_layout
        if content is not None:
            if undecided and column == "text":
                _warn_of_both(path)
            return False
    return undecided and column in ("text", "messages", "conversations")
