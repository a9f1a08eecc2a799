"""Reads JSON Lines, and JSON files that hold one array of records."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from fsdp_trainer.data.files import read_range
from fsdp_trainer.data.formats.base import (
    BLOCK,
    NOT_UTF8,
    BadRecord,
    Entry,
    LineReader,
    undecodable,
)
from fsdp_trainer.errors import UserError

_LINE_END = re.compile(rb"\r\n?|\n")
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)


def _invalid(error: Exception) -> str:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:80]
    return f"is not valid JSON ({getattr(error, 'msg', cause).removesuffix(' at')})"


def _decode(line: str) -> Any:
    if undecodable(line) is not None:
        return BadRecord(*NOT_UTF8)
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return BadRecord(_invalid(error), "Fix or remove it")


def _is_cut_off(error: Exception, text: str) -> bool:
    """Returns whether decoding may have failed only because the text stops where it does."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos > len(text) - 16
    )


class JsonReader(LineReader):
    @cached_property
    def _opening(self) -> str:
        """Returns `[` for an array, `{` for records that span lines, and nothing for one on each
        line.
        """
        with self.open() as file:
            match = re.match(r"[\s\ufeff]*(\[|\{(?=\s*[\r\n]))", file.read(4096))
        return match[1] if match else ""

    def segments(self) -> int:
        return self.blocks if self.blocks > 1 and not self._opening else 1

    def read(self, segment: int, offset: int) -> Iterator[Entry]:
        return self._values(offset) if self._opening else self._lines(segment, offset)

    def _lines(self, segment: int, offset: int) -> Iterator[Entry]:
        """A line belongs to the block that holds its first byte."""
        stop = (segment + 1) * BLOCK if segment + 1 < self.segments() else None
        if segment and not offset:
            before = segment * BLOCK - 1
            block = read_range(self.path, before, (stop or self.local_size) - before)
            if (end := _LINE_END.search(block)) is None:
                return
            offset = before + end.end()
        for line, start, after in self.lines(offset):
            if stop is not None and start >= stop:
                return
            if line and not line.isspace():
                yield Entry(_decode(line), start, after)

    def _values(self, offset: int) -> Iterator[Entry]:
        """Yields each value with its offset, which no streaming JSON library reports."""
        brackets = int(self._opening == "[" and not offset)
        with self.open(offset) as file:
            text, at, gap, ended = "", 0, "", False
            while True:
                between = _BETWEEN.match(text, at)
                assert between
                gap = "".join((gap + between[0]).split())[:8]
                at, offset = between.end(), offset + self.width(between[0])
                if at == len(text) and ended:
                    break
                try:
                    value, stop = _DECODER.raw_decode(text, at)
                except (ValueError, RecursionError) as error:
                    if ended or not _is_cut_off(error, text):
                        place = self.where(offset, text.count("\n", at, getattr(error, "pos", at)))
                        raise UserError(f"{place}: {_invalid(error)}.\nFix it.") from error
                    self.check_length(len(text) - at, offset)
                    more = file.read(min(max(BLOCK, len(text) - at), 256 * BLOCK))
                    text, at, ended = text[at:] + more, 0, not more
                    continue
                # Rows that are lists have no names, so every cell would pass for a document.
                if gap.count("[") > brackets:
                    raise UserError(f"{self.where(offset)}: has a list as a record. Use objects.")
                if undecodable(text[at:stop]) is not None:
                    value = BadRecord(*NOT_UTF8)
                start, offset = offset, offset + self.width(text[at:stop])
                at, gap, brackets = stop, "", 0
                yield Entry(value, start, offset)
        if self._opening == "[" and "]" not in gap:
            raise UserError(f"{self.where(offset)}: ends before its array does. Copy it again.")
