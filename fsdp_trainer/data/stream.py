"""Text to tokens, in steps that can each be redone from a few integers.

    segments, permuted -> windows of documents, permuted -> chunks, tokenised -> rounds

A round is a fixed number of tokens, which is then read like a small token file. A resume reads
one window again and tokenises one round, wherever in the corpus that is.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fsdp_trainer.contracts import Tokenizer
from fsdp_trainer.data.corpus import Corpus, Piece, Place
from fsdp_trainer.data.permutation import Permutation
from fsdp_trainer.data.plain_text import cut_point
from fsdp_trainer.errors import UserError

# Cursors count in these, so a change needs a new cursor and manifest version.
WINDOW = 8 << 20
CHUNK = 1 << 18
_OVERHEAD = 64  # A record's cost in characters, so that a window of tiny ones stays small.


class Position(NamedTuple):
    window: int = 0
    segment: int = 0
    offset: int = 0
    records: int = 0
    chunk: int = 0
    token: int = 0


class Chunk(NamedTuple):
    position: Position
    pieces: list[Piece]


def _groups(pieces: Iterable[Piece], characters: int) -> Iterator[list[Piece]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        size += len(piece.text) + _OVERHEAD
        if size >= characters:
            yield group
            group, size = [], 0
    if group:
        yield group


def _bounded(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """A tokenizer needs about a hundred times a text's size, so long records go in parts."""
    for piece in pieces:
        start = 0
        while len(piece.text) - start > 2 * CHUNK:
            stop = cut_point(piece.text, start + CHUNK, min(CHUNK, 1024))
            yield piece._replace(text=piece.text[start:stop], ends=False)
            start = stop
        yield piece._replace(text=piece.text[start:]) if start else piece


def chunks(corpus: Corpus, start: Position, key: object = None) -> Iterator[Chunk]:
    """The rest of one epoch, shuffled if there is a `key`."""
    place = Place(start.segment, start.offset, start.records)
    order = None if key is None else Permutation(corpus.segments, "segments", key)
    windows = _groups(corpus.pieces(place, order), CHUNK if key is None else WINDOW)
    for number, window in enumerate(windows, start.window):
        following = window[-1].after
        if key is not None:
            shuffle = Permutation(len(window), "window", key, number)
            window = [window[shuffle[index]] for index in range(len(window))]
        for index, pieces in enumerate(_groups(_bounded(window), CHUNK)):
            if (number, index) >= (start.window, start.chunk):
                yield Chunk(Position(number, *place, index), pieces)
        place = following


def encode(tokenizer: Tokenizer, chunk: Chunk) -> np.ndarray:
    eos = np.array([tokenizer.eos_id], np.int32)
    parts = []
    for piece, ids in zip(
        chunk.pieces, tokenizer.encode([piece.text for piece in chunk.pieces]), strict=True
    ):
        parts += [ids, eos] if piece.ends else [ids]
    return np.concatenate(parts)


@dataclass(frozen=True)
class Stream:
    corpus: Corpus
    tokenizer: Tokenizer
    vocab_size: int

    def _encoded(self, start: Position, key: object) -> Iterator[tuple[Position, np.ndarray]]:
        for chunk in chunks(self.corpus, start, key):
            ids = encode(self.tokenizer, chunk)
            if ids.max(initial=0) >= self.vocab_size:
                raise UserError(
                    f"data.tokenizer gives the id {ids.max()} for {self.corpus.paths[0]}, outside "
                    f"the model's vocabulary of {self.vocab_size}.\nSet model.vocab_size to "
                    f"{self.tokenizer.vocab_size}, or use the model's own tokenizer."
                )
            yield chunk.position, ids

    def count(self) -> int:
        return sum(len(ids) for _, ids in self._encoded(Position(), None))

    def rounds(
        self, size: int, start: Position, key: object = None
    ) -> Iterator[tuple[Position, np.ndarray]]:
        """`size` inputs each, and one more token as the last target. The last round is shorter."""
        parts: list[np.ndarray] = []
        held, at = 0, start.token
        for position, ids in self._encoded(start, key):
            while held + len(ids) - at > size:
                stop = at + size - held
                yield start, np.concatenate([*parts, ids[at : stop + 1]])
                start, parts, held, at = position._replace(token=stop), [], 0, stop
            parts.append(ids[at:])
            held, at = held + len(ids) - at, 0
        if parts:
            yield start, np.concatenate(parts)
