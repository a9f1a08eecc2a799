"""Reads running text in pieces, however long its lines."""

from __future__ import annotations

import re
from collections.abc import Iterator

from fsdp_trainer.data.files import read_range
from fsdp_trainer.data.formats.base import (
    BLOCK,
    NOT_UTF8,
    BadRecord,
    Entry,
    LineReader,
    undecodable,
)

_LOOKBACK = 1024
# Tokenizers split before a lone space anyway, so a cut there changes no token.
_CUTS = (r"(?<=\S) (?=\S)", r"(?<=\n)\S")
_IN_TEXT = [re.compile(cut) for cut in _CUTS]
_IN_BYTES = [re.compile(cut.encode()) for cut in (*_CUTS, r"(?!(?<=\r)\n)[^\x80-\xbf]")]


def cut_point(text: str, start: int, lookback: int = _LOOKBACK) -> int:
    """Returns the best place to cut, at `start` or a little after."""
    matches = (cut.search(text, start, start + lookback) for cut in _IN_TEXT)
    return next((match.start() for match in matches if match), start)


def _checked(text: str, lines: int = 0) -> str | BadRecord:
    bad = undecodable(text)
    return text if bad is None else BadRecord(*NOT_UTF8, lines + text.count("\n", 0, bad))


class PlainReader(LineReader):
    """Offsets count pieces."""

    running_text = True

    def segments(self) -> int:
        return self.blocks

    def read(self, segment: int, offset: int) -> Iterator[Entry]:
        if self.blocks == 1:
            yield from (piece for piece in self._pieces() if piece.after > offset)
        elif offset == 0:
            yield self._block(segment)

    def progress(self, segment: int, after: int) -> float:
        return super().progress(0, (segment + after) * BLOCK)

    def _pieces(self) -> Iterator[Entry]:
        with self.open(newline=None) as file:
            text, count, lines, last = file.read(1).removeprefix("\ufeff"), 0, 0, False
            while not last:
                text += file.read(BLOCK + _LOOKBACK - len(text))
                last = len(text) < BLOCK + _LOOKBACK
                cut = len(text) if last else cut_point(text, BLOCK)
                piece, text, count = text[:cut], text[cut:], count + 1
                yield Entry(_checked(piece, lines), 0, count, count == 1, last)
                lines += piece.count("\n")

    def _edge(self, block: int) -> int:
        """Returns where a block begins. Its neighbour works out the same place."""
        if block in (0, self.blocks):
            return self.local_size if block else 0
        near = read_range(self.path, block * BLOCK - 1, _LOOKBACK)
        matches = (cut.search(near, 1) for cut in _IN_BYTES)
        return block * BLOCK - 1 + next((match.start() for match in matches if match), 1)

    def _block(self, block: int) -> Entry:
        start, stop = self._edge(block), self._edge(block + 1)
        data = read_range(self.path, start, stop - start)
        if len(data) != stop - start:
            raise EOFError("it was cut short while in use")
        text = data.decode("utf-8" if block else "utf-8-sig", "surrogateescape")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        return Entry(_checked(text), start, 1, block == 0, block + 1 == self.blocks)
