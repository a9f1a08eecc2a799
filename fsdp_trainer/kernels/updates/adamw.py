"""AdamW. `settings` are the learning rate, the weight decay, both betas and epsilon."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import operator
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.updates import pieces
from fsdp_trainer.kernels.updates.rounding import store
from fsdp_trainer.private.torch import fused_adamw_

EXAMPLE_SETTINGS = [0.5, 0.1, 0.8, 0.9, 1e-3]


@operator(
    fake=lambda *_: None,
    cost=lambda weights, *_: pieces.multi_tensor_cost(weights, passes=8),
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
    """torch's own fused kernel, on many weights at once."""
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
    """The form to compile: the new weight and moments, from fp32 values."""
    lr, decay, beta1, beta2, eps = settings
    first = beta1 * first + (1 - beta1) * grad
    second = beta2 * second + (1 - beta2) * grad * grad
    spread = (second / (1 - beta2**count)).sqrt() + eps
    return weight - lr * (decay * weight + first / (1 - beta1**count) / spread), first, second


def _fused(
    weight: Tensor,
    first: Tensor,
    second: Tensor,
    grad: Tensor,
    count: Tensor,
    divisor: Tensor,
    skip: Tensor,
    noise: Tensor,
    offsets: list[int],
    settings: list[Tensor],
) -> None:
    wide = weight.float(), first.float(), second.float(), grad.float() / divisor
    results = stepped(*wide, count, settings)
    for out, values, offset in zip((weight, first, second), results, offsets, strict=True):
        store(out, values, skip, noise, offset)


def _example(device: torch.device) -> tuple[Any, ...]:
    weight, first, second, grad = example_values(device, 4, pieces.EXAMPLE_SIZE)
    step, noise = pieces.example_step(device), pieces.example_noise(device, 3)
    return weight, first, second.abs(), grad, *step, *noise, EXAMPLE_SETTINGS


@fusable(
    _fused,
    example=_example,
    cost=lambda fused, *a: pieces.update_cost(fused, a[:3], a[3:4], launches=2, passes=8),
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
    settings: list[float],
) -> None:
    """One flat weight, where it or its gradient has 16 bits."""
    for _, (w, m, v, g) in pieces.in_pieces([weight, first, second], [grad], noise, offsets):
        adamw_fp32([w], [m], [v], [g], [count], divisor, skip, settings)
