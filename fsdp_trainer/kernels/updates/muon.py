"""Muon's Nesterov momentum, and its Newton-Schulz iteration."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost, operator
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.pieces import Number, Split
from fsdp_trainer.kernels.updates import common
from fsdp_trainer.kernels.updates.rounding import store

COEFFICIENTS = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
EPS = 1e-7


def _example(device: torch.device) -> tuple[Any, ...]:
    (_, divisor, skip), noise = common.example_step(device), common.example_noise(device, 1)
    return *example_values(device, 2, common.EXAMPLE_SIZE), divisor, skip, *noise, [0.8731, 0.1269]


@fusable(
    split=Split(["buffer", "grad"]),
    example=_example,
    cost=lambda *tensors: common.one_pass(tensors[:2]),
    mutates=["buffer", "grad"],
)
def muon_momentum(
    buffer: Tensor,
    grad: Tensor,
    divisor: Tensor,
    skip: Tensor,
    noise: Tensor,
    offsets: list[int],
    settings: list[Number],
) -> None:
    """Updates the flat momentum buffer, and overwrites the gradient with Nesterov's direction.

    `settings` are the momentum and 1 - momentum, which fp32 would not subtract as exactly.
    """
    (momentum, share), wide = settings, grad.float() / divisor
    moved = buffer.float().lerp(wide, share)
    grad.copy_(wide.lerp(moved, momentum))
    store(buffer, moved, skip, noise, offsets[0])


def _orthogonalise_cost(matrices: Tensor) -> Cost:
    short, long = sorted(matrices.shape[-2:])
    count = math.prod(matrices.shape[:-2])
    size, gram = matrices.nbytes, count * short * short * matrices.itemsize
    transposed = matrices.shape[-2] > matrices.shape[-1]
    return Cost(
        3 + 3 * ITERATIONS + transposed,
        (3 + 2 * transposed) * size + ITERATIONS * (5 * size + 6 * gram),
        2.0 * ITERATIONS * count * short * short * (2 * long + short),
        size + 2 * gram,
    )


@operator(fake=lambda matrices: matrices.new_empty(matrices.shape), cost=_orthogonalise_cost)
def orthogonalise(matrices: Tensor) -> Tensor:
    """Takes one matrix or a batch of them, in their own type."""
    a, b, c = COEFFICIENTS
    add_product = torch.addmm if matrices.ndim == 2 else torch.baddbmm
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp_(min=EPS)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).contiguous()
