"""AdamW. `settings` are the learning rate, the weight decay, both betas and epsilon."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import operator
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.pieces import Number, Split
from fsdp_trainer.kernels.updates import common
from fsdp_trainer.kernels.updates.rounding import store
from fsdp_trainer.runtime.private.torch import fused_adamw_

EXAMPLE_SETTINGS = [0.5, 0.1, 0.8, 0.9, 1e-3]


@operator(
    fake=lambda *_: None,
    cost=lambda weights, *_: common.multi_tensor_cost(weights, passes=8),
    mutates=["weights", "first", "second", "grads"],
)
def adamw_fp32(
    weights: list[Tensor],
    first: list[Tensor],
    second: list[Tensor],
    grads: list[Tensor],
    counts: list[Tensor],
    divisor: Tensor,
    skip: Tensor,
    settings: list[float],
) -> None:
    """Calls torch's fused kernel on many weights at once."""
    lr, decay, beta1, beta2, eps = settings
    fused_adamw_(
        weights,
        grads,
        first,
        second,
        [],
        counts,
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        weight_decay=decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
        found_inf=skip.float(),
    )


def stepped(
    weight: Tensor,
    first: Tensor,
    second: Tensor,
    grad: Tensor,
    count: Tensor,
    settings: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the new weight and moments, from fp32 values."""
    lr, decay, beta1, beta2, eps = settings
    first = beta1 * first + (1 - beta1) * grad
    second = beta2 * second + (1 - beta2) * grad * grad
    spread = (second / (1 - beta2**count)).sqrt() + eps
    return weight - lr * (decay * weight + first / (1 - beta1**count) / spread), first, second


def _example(device: torch.device) -> tuple[Any, ...]:
    weight, first, second, grad = example_values(device, 4, common.EXAMPLE_SIZE)
    step, noise = common.example_step(device), common.example_noise(device, 3)
    return weight, first, second.abs(), grad, *step, *noise, EXAMPLE_SETTINGS


@fusable(
    split=Split(["weight", "first", "second", "grad"]),
    example=_example,
    cost=lambda *tensors: common.one_pass(tensors[:3], tensors[3:4]),
    mutates=["weight", "first", "second"],
)
def adamw_update(
    weight: Tensor,
    first: Tensor,
    second: Tensor,
    grad: Tensor,
    count: Tensor,
    divisor: Tensor,
    skip: Tensor,
    noise: Tensor,
    offsets: list[int],
    settings: list[Number],
) -> None:
    """Updates one flat weight, where it or its gradient has 16 bits."""
    wide = weight.float(), first.float(), second.float(), grad.float() / divisor
    results = stepped(*wide, count, settings)
    for out, values, offset in zip((weight, first, second), results, offsets, strict=True):
        store(out, values, skip, noise, offset)
