"""Validation batches: the same every time, with each target in exactly one of them."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np

from fsdp_trainer.contracts import Batch
from fsdp_trainer.data.stream import Position, Stream
from fsdp_trainer.data.tokens import InMemory, Packer, Part, Tokens


class Validation:
    def __init__(self, data: Tokens | Stream, packer: Packer, lanes: bool) -> None:
        self._data, self._packer, self._lanes = data, packer, lanes
        self._kept: dict[int, Tokens] = {}

    def _runs(self, batch_tokens: int, max_tokens: int | None) -> Iterator[Tokens]:
        data, most = self._data, max_tokens or sys.maxsize - 1
        if not isinstance(data, Stream):
            yield Part(data, 0, min(len(data), most + 1))
        elif max_tokens is None and not self._lanes:
            yield from (InMemory(ids) for _, ids in data.rounds(batch_tokens, Position()))
        else:
            if most not in self._kept:
                self._kept = {most: InMemory(next(data.rounds(most, Position()))[1])}
            yield self._kept[most]

    def batches(self, rows: int, length: int, max_tokens: int | None = None) -> Iterator[Batch]:
        """Over the first `max_tokens` targets. With lanes every batch has all its rows."""
        for tokens in self._runs(rows * length, max_tokens):
            inputs = len(tokens) - 1
            if self._lanes:
                # Lanes are never cut shorter than a row, whose context they would lose.
                lane = max(length, -(-inputs // rows))
                steps = (
                    [(row * lane + at, row * lane + min(at + length, lane)) for row in range(rows)]
                    for at in range(0, lane, length)
                )
            else:
                starts = range(0, inputs, length)
                steps = (
                    [(start, start + length) for start in starts[first : first + rows]]
                    for first in range(0, len(starts), rows)
                )
            for ranges in steps:
                spans = [
                    tokens.span(start, min(stop, inputs) + 1)
                    if start < inputs
                    else np.zeros((3, 0), np.int64)
                    for start, stop in ranges
                ]
                # The `chunk` router reads a row's last position, which should not be padding.
                longest = max(span.shape[1] for span in spans) - 1
                yield self._packer.batch(spans, max(1, longest) if self._lanes else length)
