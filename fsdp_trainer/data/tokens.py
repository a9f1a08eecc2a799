"""A run of tokens that can be read anywhere, and the batch that spans of it make.

A span is int64 [3, tokens]: the ids, their labels (not shifted), and 1 where a row of a data set
begins. A span of n + 1 tokens gives n inputs and n targets.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch

from fsdp_trainer.contracts import IGNORE, Batch
from fsdp_trainer.data.arrow_tokens import read_shards
from fsdp_trainer.data.files import is_remote, retrying, spread, suffix
from fsdp_trainer.data.shards import Column, TokenShard, read_header
from fsdp_trainer.errors import UserError

IDS, LABELS, STARTS = range(3)
_CHECKED_AT_START = 1 << 21


class Tokens(Protocol):
    def __len__(self) -> int: ...

    def span(self, start: int, stop: int) -> np.ndarray: ...


def _span(ids: np.ndarray) -> np.ndarray:
    span = np.zeros((3, len(ids)), np.int64)
    span[IDS] = span[LABELS] = ids
    return span


@dataclass(frozen=True)
class InMemory:
    ids: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def span(self, start: int, stop: int) -> np.ndarray:
        return _span(self.ids[start:stop])


@dataclass(frozen=True)
class Part:
    whole: Tokens
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def span(self, start: int, stop: int) -> np.ndarray:
        return self.whole.span(self.start + start, self.start + stop)


class TokenFiles:
    """Files laid end to end."""

    def __init__(self, paths: Sequence[str], vocab_size: int, token_type: str = "auto") -> None:
        self._vocab_size = vocab_size
        shards: list[TokenShard] = []
        for path in paths:
            if is_remote(path):
                raise UserError(f"{path}: token files are read in place. Download it first.")
            if suffix(path) == ".arrow":
                shards += retrying(path, read_shards, path)
            else:
                shards.append(retrying(path, read_header, path, token_type))
        self._shards = [shard for shard in shards if shard.ids.count]
        self._starts = [0, *accumulate(shard.ids.count for shard in self._shards)]
        self.has_rows = all(shard.rows is not None for shard in self._shards)
        # Every read is checked, but the wrong tokenizer should not have to wait for that.
        sample = spread(self._shards, 64)
        for shard in sample:
            self._checked(shard.ids, 0, min(shard.ids.count, _CHECKED_AT_START // len(sample)))

    def __len__(self) -> int:
        return self._starts[-1]

    def _checked(self, column: Column, start: int, stop: int, labels: bool = False) -> np.ndarray:
        values = column.read(start, stop)
        known = values[values != IGNORE] if labels else values
        if len(known) and not 0 <= int(known.min()) <= int(known.max()) < self._vocab_size:
            worst = int(known.min() if known.min() < 0 else known.max())
            raise UserError(
                f"{column.path}: holds the {'label' if labels else 'token id'} {worst}, outside "
                f"the model's vocabulary of {self._vocab_size}.\n"
                "Set model.vocab_size to that of the tokenizer that wrote this file, or tokenise "
                "the text again with the model's."
            )
        return values

    def _read(self, shard: TokenShard, start: int, stop: int) -> np.ndarray:
        span = _span(self._checked(shard.ids, start, stop))
        if shard.labels is not None:
            span[LABELS] = self._checked(shard.labels, start, stop, labels=True)
        if shard.mask is not None:
            span[LABELS, shard.mask.read(start, stop) == 0] = IGNORE
        if isinstance(shard.rows, int):
            span[STARTS, -start % shard.rows :: shard.rows] = 1
        elif shard.rows is not None:
            offsets = shard.rows.read(0, shard.rows.count).astype(np.int64)
            offsets -= offsets[0] + start
            span[STARTS, offsets[(offsets >= 0) & (offsets < stop - start)]] = 1
        return span

    def span(self, start: int, stop: int) -> np.ndarray:
        parts = []
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            first, end = self._starts[index], min(stop, self._starts[index + 1])
            parts.append(self._read(self._shards[index], start - first, end - first))
            start, index = end, index + 1
        return np.concatenate(parts, axis=1)


@dataclass(frozen=True)
class Packer:
    isolate: bool = False
    eos_id: int | None = None

    def batch(self, spans: Sequence[np.ndarray], length: int) -> Batch:
        """A row for each span. Short ones are padded, with no target."""
        rows = np.zeros((3, len(spans), length + 1), np.int64)
        rows[LABELS] = IGNORE
        for row, span in enumerate(spans):
            rows[:, row, : span.shape[1]] = span
        inputs, targets = rows[IDS, :, :-1].copy(), rows[LABELS, :, 1:].copy()
        if not self.isolate:
            return Batch(torch.from_numpy(inputs), torch.from_numpy(targets))
        starts = rows[STARTS, :, :-1] == 1
        if self.eos_id is not None:
            starts[:, 1:] |= inputs[:, :-1] == self.eos_id
        columns = np.arange(length, dtype=np.int64)
        positions = columns - np.maximum.accumulate(starts * columns, axis=1)
        return Batch(*map(torch.from_numpy, (inputs, targets, positions)))
