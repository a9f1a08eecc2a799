"""Finds a record's text by `data.text_column`, which may name a nested field."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fsdp_trainer.data.formats.base import BadRecord, undecodable

logger = logging.getLogger(__name__)

_OTHER_NAMES = {"content", "contents", "body", "document", "texts", "sentence", "raw_content"}
_BOOKKEEPING = {"", "id", "idx", "index", "url", "source", "meta", "metadata"}
_REMEDY = (
    "Name the one with the text in data.text_column (--text-column), nested ones as a.b. For "
    "questions and answers, set data.columns.prompt and data.columns.completion"
)


class MissingField(BadRecord):
    """A record lacks the field, which is harmless if other records of the file have it."""


@lru_cache(maxsize=256)
def _matching(names: tuple[str, ...], wanted: str) -> list[str]:
    """Returns the names that could be meant: the exact one, else in any case, else a usual name."""
    plain = {name: name.strip().casefold() for name in names}
    exact = [name for name in names if name == wanted]
    loose = [name for name in names if plain[name] == wanted.strip().casefold()]
    if exact or loose:
        return exact or loose
    others = [name for name in names if plain[name] not in _BOOKKEEPING]
    if wanted == "text" and len(others) == 1 and plain[others[0]] in _OTHER_NAMES:
        logger.info("There is no column `text`, so the text is taken from `%s`.", others[0])
        return others
    return []


@dataclass(frozen=True)
class TextField:
    name: str

    def columns(self, names: Sequence[str]) -> list[str]:
        outer = self.name.partition(".")[0]
        return _matching(tuple(names), self.name) or [name for name in names if name == outer]

    def find(self, value: Any, path: str) -> Any:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, dict):
            return None if value is None else self.find({}, path)
        names = [path] if path in value else _matching(tuple(value), path)
        if len(names) == 1:
            return value[names[0]]
        outer, _, inner = path.partition(".")
        if not names and inner and outer in value:
            return self.find(value[outer], inner)
        listed = ", ".join(repr(name[:40]) for name in list(value)[:20]) or "none"
        kind, count = (BadRecord, "more than one") if names else (MissingField, "no")
        raise kind(f"has {count} column `{path}`; its columns are {listed}", _REMEDY)

    def parse(self, value: Any) -> str | None:
        text = self.find(value, self.name) if isinstance(value, dict) else value
        if text is None or text != text:  # pandas writes a missing value as NaN.
            return None
        if not isinstance(text, str):
            shown = json.dumps(text, default=repr)[:40]
            raise BadRecord(f"has {shown} where text should be", _REMEDY)
        if undecodable(text) is not None:
            raise BadRecord("has half of a \\u surrogate pair", "Fix the record")
        return None if not text or text.isspace() else text

    def size(self, content: str) -> int:
        return len(content)
