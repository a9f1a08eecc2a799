"""Holds what the readers share: entries, bad records, and lines with their byte offsets."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TextIO

from fsdp_trainer.data import files
from fsdp_trainer.errors import UserError

ARROW_SUFFIXES = (".arrow", ".feather")
TEXT_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *ARROW_SUFFIXES)
MARKUP = (".md", ".markdown", ".rst")
MAX_RECORD = 64_000_000  # Characters in one JSON or CSV record.
BLOCK = 1 << 16
LARGE = 16 << 20
"""Larger files are read in blocks, in any order. Smaller ones are read whole, so that the order
of training does not depend on their encoding or line ends."""

NOT_UTF8 = (
    "is not valid UTF-8",
    "Save the file as UTF-8; from Windows' encoding: iconv -f cp1252 -t utf-8",
)

# Picks the columns to read from a table's names. If it picks none, all are read.
Columns = Callable[[Sequence[str]], list[str]]


class BadRecord(Exception):
    """One record cannot be used, but those after it can. See `data.bad_records`."""

    def __init__(self, cause: str, remedy: str, lines_down: int = 0) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.lines_down = cause, remedy, lines_down


class Entry(NamedTuple):
    """Holds a record as the file has it, or a piece of running text."""

    value: Any  # A dict, a string, whatever else JSON holds, or a BadRecord.
    start: int  # For `Reader.where`.
    after: int  # For `Reader.read`: all that a cursor or a retry needs to go on.
    begins: bool = True
    ends: bool = True  # Whether a document begins, or ends, with this entry.


def undecodable(text: str) -> int | None:
    """Returns the index of the first lone surrogate, which is how an invalid byte is decoded."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


class Reader:
    """Reads one file, as segments that can be read independently. Offsets count rows by default."""

    running_text = False  # One long document, rather than records.

    def __init__(self, path: str, columns: Columns) -> None:
        self.path, self.columns = path, columns

    def segments(self) -> int:
        return 1

    def read(self, segment: int, offset: int) -> Iterator[Entry]:
        """Reads from the segment's start if `offset` is 0, else from an entry's `after`."""
        raise NotImplementedError

    def progress(self, segment: int, after: int) -> float:
        """Estimates the share of the file that lies before an offset."""
        raise NotImplementedError

    def where(self, start: int, lines_down: int = 0) -> str:
        return f"{self.path}, row {start + 1}"

    @cached_property
    def local_size(self) -> int:
        """Returns 0 for a remote file, which is always read from front to back."""
        return 0 if files.is_remote(self.path) else os.path.getsize(self.path)


class MemoryReader(Reader):
    """Reads data that has a name in place of a file."""

    def content(self) -> bytes:
        """Returns what stands for it in the corpus's digest."""
        raise NotImplementedError


class LineReader(Reader):
    """Reads a file of characters. Offsets count bytes."""

    @cached_property
    def encoding(self) -> str:
        """Names the encoding with its byte order, so that decoding can start at any offset."""
        with files.open_bytes(self.path) as file:
            head = file.read(4096)
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{self.path}: is a Git LFS pointer. Run `git lfs pull`.")
        name = json.detect_encoding(head).removesuffix("-sig")
        if name in ("utf-16", "utf-32"):
            return name + ("-le" if head[0] == 0xFF else "-be")
        if files.file_type(head) in ("zip", "xlsx", "xls"):
            raise UserError(f"{self.path}: is a zip or Excel file. Unpack it, or save it as CSV.")
        # Token ids can pass for UTF-16 with no mark, so only a text format's suffix allows that.
        unmarked = name != "utf-8" and files.suffix(self.path) not in (*TEXT_SUFFIXES, *MARKUP)
        if unmarked or (name == "utf-8" and head.count(0) > len(head) // 20):
            raise UserError(f"{self.path}: is binary, not text. See docs/data.md for the formats.")
        return name

    @cached_property
    def blocks(self) -> int:
        """Counts the blocks, of which the last takes the remainder.

        Only plain UTF-8 can be entered at any byte.
        """
        if self.local_size <= LARGE or self.encoding != "utf-8":
            return 1
        compressed = files.file_type(files.read_range(self.path, 0, 64)) in files.DECOMPRESSORS
        return 1 if compressed else self.local_size // BLOCK

    @contextmanager
    def open(self, offset: int = 0, newline: str | None = "") -> Iterator[TextIO]:
        """Invalid bytes come through as surrogates, so that their line can be named."""
        errors = "surrogateescape" if self.encoding == "utf-8" else "strict"
        with files.open_bytes(self.path, offset) as file:
            text = io.TextIOWrapper(file, self.encoding, errors, newline)
            try:
                yield text
            finally:
                text.detach()

    def width(self, text: str) -> int:
        """Returns the text's length in the file's bytes."""
        return len(text.encode(self.encoding, "surrogateescape"))

    def lines(self, offset: int) -> Iterator[tuple[str, int, int]]:
        """Yields each line with its end, and the bytes at which it starts and stops."""
        with self.open(offset) as text:
            while line := text.readline(MAX_RECORD + 1):
                self.check_length(len(line), offset)
                start, offset = offset, offset + self.width(line)
                # Files that were joined with `cat` have byte-order marks in the middle too.
                yield line.removeprefix("\ufeff"), start, offset

    def check_length(self, length: int, start: int) -> None:
        if length > MAX_RECORD:
            raise UserError(
                f"{self.where(start)}: has a record of over {MAX_RECORD:,} characters.\n"
                "Look for a missing quote or line end. Text that long belongs in a .txt file."
            )

    def progress(self, segment: int, after: int) -> float:
        return after / files.content_size(self.path)

    def where(self, start: int, lines_down: int = 0) -> str:
        """Lines are counted only now, when it matters."""
        number, last = 1 + lines_down, ""
        with self.open() as file:
            while start > 0 and (text := file.read(max(1, min(start // 4, 1 << 20)))):
                start -= self.width(text)
                number += text.count("\n") + text.count("\r") - (last + text).count("\r\n")
                last = text[-1]
        return f"{self.path}, line {number}"
