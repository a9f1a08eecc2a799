"""Grokfast's filter. `settings` are the running mean's weight and its decay."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.pieces import Number, Split
from fsdp_trainer.kernels.updates import common


def _example(device: torch.device) -> tuple[Any, ...]:
    mean, grad = example_values(device, 2, common.EXAMPLE_SIZE)
    return mean.float(), grad, *common.example_step(device), [1.37, 0.8731]


@fusable(
    split=Split(["mean", "grad"]),
    example=_example,
    cost=lambda *tensors: common.one_pass(tensors[:2]),
    mutates=["mean", "grad"],
)
def grokfast_filter(
    mean: Tensor, grad: Tensor, count: Tensor, divisor: Tensor, skip: Tensor, settings: list[Number]
) -> None:
    """The flat `mean` is fp32 and free of the loss scale, which may change from step to step."""
    weight, decay = settings
    moved = mean.lerp(grad.float() / divisor, torch.where(count == 1, 1.0, 1 - decay))
    moved = torch.where(skip, mean, moved)
    mean.copy_(moved)
    grad.copy_(grad.float() + weight * moved * divisor)
