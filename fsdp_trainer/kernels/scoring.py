"""Lets the run's objective act inside a model's head, whose signature knows nothing of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdp_trainer.kernels.loss import Logits


@dataclass
class Scoring:
    loss: Callable[[Logits], Tensor]
    calls: int = 0


_current: ContextVar[Scoring | None] = ContextVar("scoring", default=None)


@contextmanager
def scoring(loss: Callable[[Logits], Tensor]) -> Iterator[Scoring]:
    """Makes every head that is called inside it return this loss."""
    token = _current.set(current := Scoring(loss))
    try:
        yield current
    finally:
        _current.reset(token)


def score(logits: Logits) -> Tensor:
    """Returns a head's summed loss: that of `scoring`, or else the cross-entropy."""
    if (current := _current.get()) is None:
        return logits.cross_entropy()
    current.calls += 1
    return current.loss(logits)


def skip_score(device: torch.device) -> Tensor:
    """Stands in for `score`, in a pass whose loss is not used."""
    if (current := _current.get()) is not None:
        current.calls += 1
    return torch.zeros((), device=device)
