"""Running text: `.txt` files, read in pieces however long their lines, and `pydoc`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from fsdp_trainer.data.files import read_range
from fsdp_trainer.data.text_file import BLOCK, NOT_UTF8, Record, TextFile, undecodable

_REACH = 1024
# Tokenizers split before a lone space anyway, so a cut there changes no token.
_CUTS = (r"(?<=\S) (?=\S)", r"(?<=\n)\S")
_IN_TEXT = [re.compile(cut) for cut in _CUTS]
_IN_BYTES = [re.compile(cut.encode()) for cut in (*_CUTS, r"(?!(?<=\r)\n)[^\x80-\xbf]")]
_PYDOC_PIECE = 1000


def cut_point(text: str, start: int, reach: int = _REACH) -> int:
    """The best place to cut, at `start` or a little after."""
    matches = (cut.search(text, start, start + reach) for cut in _IN_TEXT)
    return next((match.start() for match in matches if match), start)


class PlainText(TextFile):
    flowing = True

    def segments(self) -> int:
        return self.blocks

    def read(self, segment: int, offset: int) -> Iterator[Record]:
        if self.blocks == 1:
            yield from (piece for piece in self._pieces() if piece.after > offset)
        elif offset == 0:
            yield self._block(segment)

    def _pieces(self) -> Iterator[Record]:
        with self.open(newline=None) as file:
            text, count, lines, last = "", 0, 0, False
            while not last:
                text += file.read(BLOCK + _REACH - len(text))
                last = len(text) < BLOCK + _REACH
                cut = len(text) if last else cut_point(text, BLOCK)
                piece, text, count = text[:cut], text[cut:], count + 1
                if (bad := undecodable(piece)) is not None:
                    raise self.mistake(0, *NOT_UTF8, lines + piece.count("\n", 0, bad))
                lines += piece.count("\n")
                yield Record(piece, count, last)

    def _edge(self, block: int) -> int:
        """Where a block begins. Its neighbour works out the same place."""
        if block in (0, self.blocks):
            return self.size if block else self.encoding[1]
        near = read_range(self.path, block * BLOCK - 1, _REACH)
        matches = (cut.search(near, 1) for cut in _IN_BYTES)
        return block * BLOCK - 1 + next((match.start() for match in matches if match), 1)

    def _block(self, block: int) -> Record:
        start, stop = self._edge(block), self._edge(block + 1)
        data = read_range(self.path, start, stop - start)
        if len(data) != stop - start:
            raise EOFError("it was cut short while in use")
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            raise self.mistake(start + error.start, *NOT_UTF8) from error
        return Record(text.replace("\r\n", "\n").replace("\r", "\n"), 1, block + 1 == self.blocks)


@cache
def pydoc_pieces() -> list[Record]:
    """Python's language reference, in pieces small enough for a held-out share to be typical.

    Many topics are also sections of larger ones. Each paragraph is kept once, or the held-out
    part would have been trained on.
    """
    from pydoc_data.topics import topics

    pieces: list[Record] = []
    seen = set()
    for name in sorted(topics, key=lambda name: (-len(topics[name]), name)):
        texts = [""]
        for paragraph in topics[name].strip().split("\n\n"):
            if (words := " ".join(paragraph.split())) not in seen:
                seen.add(words)
                if len(texts[-1]) >= _PYDOC_PIECE:
                    texts.append("")
                texts[-1] += paragraph + "\n\n"
        if len(texts) > 1 or len(texts[0]) > 200:  # Less is a heading whose text was all seen.
            for index, text in enumerate(texts, 1):
                pieces.append(Record(text, len(pieces) + 1, index == len(texts)))
    return pieces


class Pydoc(TextFile):
    def read(self, segment: int, offset: int) -> Iterator[Record]:
        return iter(pydoc_pieces()[offset:])
