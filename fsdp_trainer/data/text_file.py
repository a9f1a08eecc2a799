"""What the text formats share: encodings, lines, limits and finding the text column.

A file is one or more segments that can be read independently. Within a segment, each record comes
with an integer from which reading can go on, and that is all that a cursor or a retry needs.
"""

from __future__ import annotations

import codecs
import io
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import NamedTuple, TextIO

from fsdp_trainer.data.files import decompressor, is_remote, open_bytes, read_range
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

MAX_RECORD = 64_000_000
"""Characters in one JSON or CSV record."""
BLOCK = 1 << 16
LARGE = 16 << 20
"""Larger files are read in blocks, in any order. Smaller ones are read whole, so that the order
of training does not depend on their encoding or line ends."""

NOT_UTF8 = (
    "is not valid UTF-8",
    "Save the file as UTF-8; from Windows' encoding: iconv -f cp1252 -t utf-8",
)
TOO_LONG = (
    f"has a record of over {MAX_RECORD:,} characters",
    "Look for a missing quote or line end. Text that long belongs in a .txt file",
)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_OTHER_NAMES = {"content", "contents", "body", "document", "texts", "sentence", "raw_content"}
_BOOKKEEPING = {"", "id", "idx", "index", "url", "source", "meta", "metadata"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    text: str
    """Empty for a record with no text."""
    after: int
    ends: bool = True
    """Whether a document ends here."""


def undecodable(text: str) -> int | None:
    """Where the first byte that could not be decoded was."""
    match = None if text.isascii() else _SURROGATE.search(text)
    return match.start() if match else None


@lru_cache(maxsize=256)
def match_column(names: tuple[str, ...], wanted: str) -> tuple[int, ...]:
    """The columns that could be meant: by exact name, else in any case, else by a usual name."""
    plain = [name.strip().casefold() for name in names]
    exact = tuple(index for index, name in enumerate(names) if name == wanted)
    loose = tuple(index for index, name in enumerate(plain) if name == wanted.strip().casefold())
    if exact or loose:
        return exact or loose
    others = [index for index, name in enumerate(plain) if name not in _BOOKKEEPING]
    if wanted == "text" and len(others) == 1 and plain[others[0]] in _OTHER_NAMES:
        logger.info("There is no column `text`, so the text is taken from `%s`.", names[others[0]])
        return (others[0],)
    return ()


def no_column(names: Sequence[str], wanted: str) -> tuple[str, str]:
    count = "more than one" if match_column(tuple(names), wanted) else "no"
    listed = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    return (
        f"has {count} column `{wanted}`; its columns are {listed}",
        "Name the one with the text in data.text_column (--text-column)",
    )


class TextFile:
    flowing = False
    """One long document, rather than records."""

    def __init__(self, path: str, column: str) -> None:
        self.path = path
        self.column = column

    def segments(self) -> int:
        return 1

    def read(self, segment: int, offset: int) -> Iterator[Record]:
        """From the segment's start if `offset` is 0, else from a record's `after`."""
        raise NotImplementedError

    @cached_property
    def size(self) -> int:
        """0 for a remote file, which is always read from front to back."""
        return 0 if is_remote(self.path) else os.path.getsize(self.path)

    @cached_property
    def encoding(self) -> tuple[str, int]:
        """Its name, and the length of the byte-order mark."""
        with open_bytes(self.path) as file:
            head = file.read(4096)
        if head.startswith(b"PK\x03\x04"):
            raise UserError(f"{self.path}: is a zip or Excel file. Unpack it, or save it as CSV.")
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{self.path}: is a Git LFS pointer. Run `git lfs pull`.")
        for mark, name in _MARKS.items():
            if head.startswith(mark):
                return name, len(mark)
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > max(len(head) // 20, 10 * min(even, odd)):
            return "utf-16-le" if odd > even else "utf-16-be", 0
        if even + odd > len(head) // 20:
            raise UserError(f"{self.path}: is binary, not text. See docs/data.md for the formats.")
        return "utf-8", 0

    @cached_property
    def blocks(self) -> int:
        """The last takes the remainder. Only plain UTF-8 can be entered at any byte."""
        if self.size <= LARGE or decompressor(read_range(self.path, 0, 10)):
            return 1
        return self.size // BLOCK if self.encoding[0] == "utf-8" else 1

    @contextmanager
    def open(self, offset: int = 0, newline: str | None = "") -> Iterator[TextIO]:
        """Undecodable bytes come through as surrogates, so that their line can be named."""
        name, mark = self.encoding
        errors = "surrogateescape" if name == "utf-8" else "strict"
        with open_bytes(self.path, offset or mark) as file:
            text = io.TextIOWrapper(file, name, errors, newline)
            try:
                yield text
            finally:
                text.detach()

    def width(self, text: str) -> int:
        """In the file's bytes."""
        name = self.encoding[0]
        plain = name == "utf-8" and text.isascii()
        return len(text) if plain else len(text.encode(name, "surrogateescape"))

    def lines(self, offset: int) -> Iterator[tuple[str, int, int]]:
        """Each line with its end, and the bytes at which it starts and stops."""
        offset = offset or self.encoding[1]
        with self.open(offset) as text:
            while line := text.readline(MAX_RECORD + 1):
                if len(line) > MAX_RECORD:
                    raise self.mistake(offset, *TOO_LONG)
                if undecodable(line) is not None:
                    raise self.mistake(offset, *NOT_UTF8)
                start, offset = offset, offset + self.width(line)
                # Files that were joined with `cat` have marks in the middle.
                yield line.removeprefix("\ufeff"), start, offset

    def mistake(self, offset: int, cause: str, remedy: str, further: int = 0) -> UserError:
        """Names the line `further` below a byte. Lines are counted only now, when it matters."""
        number, left, last = 1 + further, offset - self.encoding[1], ""
        decoder = codecs.getincrementaldecoder(self.encoding[0])("replace")
        with open_bytes(self.path, self.encoding[1]) as file:
            while left > 0 and (data := file.read(min(left, 1 << 20))):
                left -= len(data)
                text = decoder.decode(data)
                number += text.count("\n") + text.count("\r") - (last + text).count("\r\n")
                last = text[-1:]
        return UserError(f"{self.path}, line {number}: {cause}.\n{remedy}.")
