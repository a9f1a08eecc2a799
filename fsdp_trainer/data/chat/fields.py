"""Telling conversations from text, and taking them from a file's records."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from fsdp_trainer.data.chat.records import FIELDS, LAYOUTS, BadConversation, Conversation, parse
from fsdp_trainer.data.documents import entries
from fsdp_trainer.data.fields import TextField
from fsdp_trainer.data.formats import open_reader
from fsdp_trainer.data.formats.base import BadRecord

logger = logging.getLogger(__name__)

_LOOKED_AT = 100


def _plain(name: object) -> str:
    """Spreadsheets' headers come in any case, and with spaces."""
    return str(name).strip().casefold()


def _names_messages(record: Any, column: str) -> bool:
    value = record.get(column) if isinstance(record, dict) else None
    return isinstance(value, list) and any(
        isinstance(item, dict) and ("role" in item or "from" in item) for item in value
    )


@dataclass(frozen=True)
class ConversationFields:
    """The `Parser` for conversations."""

    column: str
    """`data.text_column`, which may name a list of messages that has an unusual name."""

    def columns(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if _plain(name) in FIELDS or name == self.column]

    def parse(self, value: Any) -> Conversation:
        if _names_messages(value, self.column):
            value = {**value, "messages": value[self.column]}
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
    for entry in islice(entries(reader), _LOOKED_AT):
        record = entry.value
        names = set(map(_plain, record)) if isinstance(record, dict) else set()
        has_layout = any(map(names.issuperset, LAYOUTS))
        try:
            has_text = text.parse(record) is not None
        except BadRecord:
            has_text = False
        if has_text and has_layout and column == "text":
            _warn_of_both(path)
        if has_text or has_layout or _names_messages(record, column):
            return not has_text
    return False
