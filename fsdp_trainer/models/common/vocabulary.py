"""Grows a trained embedding and head for added tokens."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from fsdp_trainer.contracts import Shape, TensorSource
from fsdp_trainer.tensors import PIECE, Extent, extent, origin

log = logging.getLogger(__name__)


def can_grow(saved: Shape, needed: Shape, vocab_size: int) -> bool:
    """Says whether the two differ only in that `saved` has rows for fewer tokens."""
    return needed[:1] == (vocab_size,) and saved[1:] == needed[1:] and () < saved < needed


def _mean_row(source: TensorSource, name: str) -> Tensor:
    rows, width = source.shapes[name][0], math.prod(source.shapes[name][1:])
    total, step = torch.zeros(width, dtype=torch.float64), max(1, PIECE // width)
    for row in range(0, rows, step):
        piece = source.read(name, row * width, min(rows, row + step) * width)
        total += piece.view(-1, width).sum(0, dtype=torch.float64)
    return (total / rows).float()


class _Grown:
    def __init__(self, source: TensorSource, shapes: Mapping[str, Shape]) -> None:
        self.shapes = {**source.shapes, **shapes}
        self._source, self._mean = source, cache(lambda name: _mean_row(source, name))

    def read(self, name: str, start: int, stop: int) -> Tensor:
        end = math.prod(self._source.shapes[name])
        old = self._source.read(name, min(start, end), min(stop, end))
        if stop <= end:
            return old
        mean = self._mean(name)
        return torch.cat((old.float(), mean[torch.arange(max(start, end), stop) % len(mean)]))

    def extent(self, name: str) -> Extent | None:
        is_same = self.shapes[name] == self._source.shapes[name]
        return extent(self._source, name) if is_same else None

    def origin(self) -> object:
        return origin(self._source)


def grown(source: TensorSource, needed: Mapping[str, Shape], vocab_size: int) -> TensorSource:
    """Adds the missing rows, each the mean of the old ones.

    A new token's logit is then the mean logit, so it takes at most 1 / vocabulary of the
    probability and the model's predictions hardly change.
    """
    shapes = {n: s for n, s in needed.items() if can_grow(source.shapes.get(n, s), s, vocab_size)}
    for name in shapes:
        log.info("%s grows from %d to %d rows.", name, source.shapes[name][0], vocab_size)
    return _Grown(source, shapes) if shapes else source
