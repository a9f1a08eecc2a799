"""Grokfast's filter. `settings` are the running mean's weight and its decay."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.updates import pieces


def _fused(
    mean: Tensor, grad: Tensor, count: Tensor, divisor: Tensor, skip: Tensor, settings: list[Tensor]
) -> None:
    weight, decay = settings
    moved = mean.lerp(grad.float() / divisor, torch.where(count == 1, 1.0, 1 - decay))
    moved = torch.where(skip, mean, moved)
    mean.copy_(moved)
    grad.copy_(grad.float() + weight * moved * divisor)


def _example(device: torch.device) -> tuple[Any, ...]:
    mean, grad = example_values(device, 2, pieces.EXAMPLE_SIZE)
    return mean.float(), grad, *pieces.example_step(device), [1.37, 0.8731]


def _cost(fused: bool, mean: Tensor, grad: Tensor, *_: Any) -> Cost:
    if fused:
        return pieces.update_cost(fused, [mean, grad], [], launches=0, passes=0)
    passes = 12 + grad.itemsize / 4
    return pieces.update_cost(fused, [mean], [grad], launches=5, passes=passes, buffers=1)


@fusable(_fused, example=_example, cost=_cost, mutates=["mean", "grad"])
def grokfast_filter(
    mean: Tensor, grad: Tensor, count: Tensor, divisor: Tensor, skip: Tensor, settings: list[float]
) -> None:
    """The flat `mean` is fp32 and free of the loss scale, which may change from step to step."""
    weight, decay = settings
    share, spare = torch.where(count == 1, 1.0, 1 - decay), mean.new_empty(pieces.piece_rows(mean))
    for at, (kept, wide) in pieces.in_pieces([mean], [grad]):
        moved = torch.div(wide, divisor, out=spare[: len(kept)])
        torch.where(skip, kept, torch.lerp(kept, moved, share, out=moved), out=kept)
        grad[at].copy_(wide.addcmul_(kept, divisor, value=weight))
