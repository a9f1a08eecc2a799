"""JSON Lines, and JSON files that hold one array of records."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import cached_property

from fsdp_trainer.data.files import read_range
from fsdp_trainer.data.text_file import (
    BLOCK,
    MAX_RECORD,
    NOT_UTF8,
    TOO_LONG,
    Record,
    TextFile,
    match_column,
    no_column,
    undecodable,
)
from fsdp_trainer.errors import UserError

_LINE_END = re.compile(rb"\r\n?|\n")
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)


def _wants_more(error: Exception, text: str) -> bool:
    """Whether decoding may have failed only because the text stops where it does."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos > len(text) - 16
    )


class JsonText(TextFile):
    @cached_property
    def _by_line(self) -> bool:
        """Rather than an array, or records that are indented over several lines."""
        with self.open() as file:
            return not re.match(r"\s*(\[|\{\s*[\r\n])", file.read(4096))

    def segments(self) -> int:
        return self.blocks if self.blocks > 1 and self._by_line else 1

    def read(self, segment: int, offset: int) -> Iterator[Record]:
        return self._lines(segment, offset) if self._by_line else self._values(offset)

    def _text(self, value: object, start: int) -> str:
        if isinstance(value, dict):
            if self.column in value:
                value = value[self.column]
            elif len(columns := match_column(tuple(value), self.column)) == 1:
                value = list(value.values())[columns[0]]
            else:
                raise self.mistake(start, *no_column(list(value), self.column))
        # pandas writes a missing value as NaN.
        if value is None or value != value:
            return ""
        if not isinstance(value, str):
            cause = f"has {json.dumps(value)[:40]} where text should be"
            raise self.mistake(start, cause, "Mend the record, or set data.text_column")
        if undecodable(value) is not None:
            raise self.mistake(start, "has half of a \\u surrogate pair", "Mend the record")
        return value

    def _broken(self, start: int, error: Exception, further: int = 0) -> UserError:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:80]
        cause = getattr(error, "msg", cause).removesuffix(" at")
        return self.mistake(start, f"is not valid JSON ({cause})", "Mend or remove it", further)

    def _lines(self, segment: int, offset: int) -> Iterator[Record]:
        """A line belongs to the block that holds its first byte."""
        stop = (segment + 1) * BLOCK if segment + 1 < self.segments() else None
        if segment and not offset:
            before = segment * BLOCK - 1
            end = _LINE_END.search(read_range(self.path, before, (stop or self.size) - before))
            if end is None:
                return
            offset = before + end.end()
        if stop is not None and offset >= stop:
            return
        for line, start, after in self.lines(offset):
            if line.strip():
                try:
                    value = _DECODER.decode(line)
                except (ValueError, RecursionError) as error:
                    raise self._broken(start, error) from error
                yield Record(self._text(value, start), after)
            if stop is not None and after >= stop:
                return

    def _values(self, offset: int) -> Iterator[Record]:
        """One record at a time, so that an array of any length takes little memory."""
        with self.open() as file:
            array = file.read(4096).lstrip().startswith("[")
        resumed = offset > 0
        offset = offset or self.encoding[1]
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
                    if ended or not _wants_more(error, text):
                        further = text.count("\n", at, getattr(error, "pos", at))
                        raise self._broken(offset, error, further) from error
                    if len(text) - at > MAX_RECORD:
                        raise self.mistake(offset, *TOO_LONG) from error
                    more = file.read(min(max(BLOCK, len(text) - at), MAX_RECORD // 4))
                    text, at, ended = text[at:] + more, 0, not more
                    continue
                # Rows that are lists have no names, so every cell would pass for a document.
                if gap.count("[") > (array and not resumed):
                    raise self.mistake(offset, "has a list as a record", 'Write {"text": ...}')
                if undecodable(text[at:stop]) is not None:
                    raise self.mistake(offset, *NOT_UTF8)
                start, offset = offset, offset + self.width(text[at:stop])
                at, gap, resumed = stop, "", True
                yield Record(self._text(value, start), offset)
        if array and "]" not in gap:
            raise self.mistake(offset, "ends before its array does", "Copy the file again")
