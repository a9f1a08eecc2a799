"""Text files as one sequence of pieces, which can be entered at any place that it has reported."""

from __future__ import annotations

import hashlib
import logging
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from fsdp_trainer.data.files import PYDOC, digest, open_bytes, retrying, suffix, wait_or_give_up
from fsdp_trainer.data.json_text import JsonText
from fsdp_trainer.data.permutation import Permutation
from fsdp_trainer.data.plain_text import PlainText, Pydoc, cut_point, pydoc_pieces
from fsdp_trainer.data.table_text import ArrowText, CsvText, ParquetText
from fsdp_trainer.data.text_file import Record, TextFile

logger = logging.getLogger(__name__)

_FORMATS: dict[str, type[TextFile]] = {
    ".txt": PlainText,
    ".jsonl": JsonText,
    ".ndjson": JsonText,
    ".json": JsonText,
    ".csv": CsvText,
    ".tsv": CsvText,
    ".parquet": ParquetText,
    ".arrow": ArrowText,
}
_GOLDEN = (math.sqrt(5) - 1) / 2
_LEAST_TAIL = 1 / 32  # Shorter held-out scraps of running text would have no context.


class Place(NamedTuple):
    segment: int = 0
    """In the order of reading."""
    offset: int = 0
    records: int = 0
    """Those with text that came before in this segment."""


class Piece(NamedTuple):
    text: str
    ends: bool
    after: Place


def _open(path: str, column: str) -> TextFile:
    if path == PYDOC:
        return Pydoc(path, column)
    if suffix(path) in _FORMATS:
        return _FORMATS[suffix(path)](path, column)
    with open_bytes(path) as file:
        head = file.read(8).removeprefix(b"\xef\xbb\xbf")
    kinds = {b'{"': JsonText, b"PAR1": ParquetText}
    return next((kinds[mark] for mark in kinds if head.startswith(mark)), PlainText)(path, column)


def _records(file: TextFile, segment: int, offset: int) -> Iterator[Record]:
    """After a failed read, goes on from the last record that was handed over."""
    failures = 0
    while True:
        try:
            for record in file.read(segment, offset):
                offset, failures = record.after, 0
                yield record
            return
        except Exception as error:
            wait_or_give_up(file.path, error, failures)
            failures += 1


def _chosen(segment: int, record: int, share: float) -> bool:
    """Evenly spaced records, from the corpus's first on. Segments begin at different phases."""
    phase = segment * _GOLDEN % 1
    return math.ceil((record + 1) * share - phase) > math.ceil(record * share - phase)


class Corpus:
    """With a `holdout` share, it is that share if `held` and else the rest."""

    def __init__(
        self, paths: Sequence[str], column: str, holdout: float = 0, held: bool = False
    ) -> None:
        self.paths = list(paths)
        self._files = [retrying(path, _open, path, column) for path in paths]
        self._starts = [0, *accumulate(retrying(one.path, one.segments) for one in self._files)]
        self.segments = self._starts[-1]
        self._holdout, self._held = holdout, held
        self._told_of_empty = False

    def digest(self) -> str:
        state = hashlib.sha256(digest([path for path in self.paths if path != PYDOC]).encode())
        if PYDOC in self.paths:
            state.update(repr(pydoc_pieces()).encode())
        return state.hexdigest()[:16]

    def _share(self, file: TextFile, segment: int, index: int, record: Record) -> str:
        """Our side of a record. Running text gives up the tails of pieces, as it may have few."""
        share, text = self._holdout, record.text
        one_of_many = record.ends and index == 0 and share * len(self._files) >= 5
        tail = max(share, _LEAST_TAIL) if file.flowing and not one_of_many else 1
        cut = len(text)
        if _chosen(segment, index, share / tail):
            cut = 0 if tail == 1 else cut_point(text, int(len(text) * (1 - tail)), reach=16)
        return text[cut:] if self._held else text[:cut]

    def pieces(self, start: Place, order: Permutation | None = None) -> Iterator[Piece]:
        for turn in range(start.segment, self.segments):
            segment = turn if order is None else order[turn]
            number = bisect_right(self._starts, segment) - 1
            file = self._files[number]
            offset, index = start[1:] if turn == start.segment else (0, 0)
            for record in _records(file, segment - self._starts[number], offset):
                text = record.text
                if not text or (text.isspace() and not file.flowing):
                    if not self._told_of_empty:
                        logger.info("%s has records with no text; all such are skipped.", file.path)
                        self._told_of_empty = True
                    continue
                if self._holdout:
                    text = self._share(file, segment, index, record)
                index += 1
                if text:
                    yield Piece(text, record.ends, Place(turn, record.after, index))
