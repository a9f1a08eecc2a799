"""Adafactor's passes, each on a rank's rows of a matrix or on a 3-D stack of whole matrices.

With row and column statistics R and C, the update is U = g * sqrt(mean(R) / (R_i * C_j)), scaled
down to an RMS of at most 1. Its squared norm is mean(R) * sum_j (sum_i g_ij² / R_i) / C_j, and a
row's R_i needs that row alone. So every statistic is known before U is applied, and U never
exists in full.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.updates import pieces
from fsdp_trainer.kernels.updates.rounding import store
from fsdp_trainer.kernels.updates.sgd import sgd_fp32

_EXAMPLE = (3, 136, 1032)


def _blend(mean: Tensor, squares: Tensor, count: Tensor, skip: Tensor) -> Tensor:
    """Update a running mean, with transformers' epsilon and decay. The first step replaces it."""
    blended = torch.where(skip, mean, mean.lerp(squares + 1e-30, count**-0.8))
    mean.copy_(blended)
    return blended


def _statistics(device: torch.device, count: int, *shape: int) -> list[Tensor]:
    return [each.float().abs() + 0.1 for each in example_values(device, count, *shape)]


def _measure_fused(
    grad: Tensor, rows: Tensor, count: Tensor, divisor: Tensor, skip: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    squares = (grad.float() / divisor).square()
    rows = _blend(rows, squares.mean(-1), count, skip)
    return squares.sum(-2), (squares / rows.unsqueeze(-1)).sum(-2), rows.sum(-1)


def _measure_example(device: torch.device) -> tuple[Any, ...]:
    grad, rows = example_values(device, 1, *_EXAMPLE), _statistics(device, 1, *_EXAMPLE[:2])
    return *grad, *rows, *pieces.example_step(device)


def _measure_fake(grad: Tensor, rows: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    columns = (*grad.shape[:-2], grad.shape[-1])
    return rows.new_empty(columns), rows.new_empty(columns), rows.new_empty(columns[:-1])


def _measure_cost(fused: bool, grad: Tensor, rows: Tensor, *_: Any) -> Cost:
    if fused:
        return Cost(3, 2 * grad.nbytes, scratch=2 * rows.nbytes)
    return pieces.update_cost(fused, [], [grad], launches=15, passes=6)


@fusable(
    _measure_fused,
    example=_measure_example,
    cost=_measure_cost,
    mutates=["rows"],
    fake=_measure_fake,
)
def adafactor_measure(
    grad: Tensor, rows: Tensor, count: Tensor, divisor: Tensor, skip: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Update R, and return three sums down the rows: of g², of g² / R and of R."""
    plain, weighted, _ = (each.zero_() for each in _measure_fake(grad, rows))
    for at, (squares,) in pieces.in_pieces([], [grad]):
        means = _blend(rows[at], squares.div_(divisor).square_().mean(-1), count, skip)
        sums = torch.stack([torch.ones_like(means), means.reciprocal()], -2) @ squares
        for total, part in zip((plain, weighted), sums.unbind(-2), strict=True):
            (total if grad.ndim == 2 else total[at]).add_(part)
    return plain, weighted, rows.sum(-1)


def _columns(
    columns: Tensor,
    plain: Tensor,
    weighted: Tensor,
    row_total: Tensor,
    count: Tensor,
    skip: Tensor,
    height: Tensor | float,
    elements: Tensor | float,
) -> tuple[Tensor, Tensor]:
    columns = _blend(columns, plain / height, count, skip)
    row_mean = (row_total / height).unsqueeze(-1)
    return row_mean.sqrt() * columns.rsqrt(), (weighted * row_mean / columns).sum() / elements


def _columns_example(device: torch.device) -> tuple[Any, ...]:
    (count, _, skip), (stack, _, width) = pieces.example_step(device), _EXAMPLE
    sums = *_statistics(device, 3, stack, width), *_statistics(device, 1, stack)
    return *sums, count, skip, 5.0, 7.0


def _columns_cost(fused: bool, columns: Tensor, *_: Any) -> Cost:
    if fused:
        return Cost(1, 5 * columns.nbytes)
    return Cost(14, 22 * columns.nbytes, scratch=3 * columns.nbytes)


@fusable(
    _columns,
    example=_columns_example,
    cost=_columns_cost,
    mutates=["columns"],
    fake=lambda columns, *_: (torch.empty_like(columns), columns.new_empty(())),
)
def adafactor_columns(
    columns: Tensor,
    plain: Tensor,
    weighted: Tensor,
    row_total: Tensor,
    count: Tensor,
    skip: Tensor,
    height: float,
    elements: float,
) -> tuple[Tensor, Tensor]:
    """Update C from whole matrices' sums. Return sqrt(mean(R) / C), and their share of mean(U²)."""
    return _columns(columns, plain, weighted, row_total, count, skip, height, elements)


def _row_scale(rows: Tensor, mean_square: Tensor, divisor: Tensor) -> Tensor:
    return rows.rsqrt().mul_(mean_square.clamp(min=1).rsqrt() / divisor).unsqueeze(-1)


def _apply_fused(
    weight: Tensor,
    grad: Tensor,
    rows: Tensor,
    column_scale: Tensor,
    mean_square: Tensor,
    divisor: Tensor,
    skip: Tensor,
    noise: Tensor,
    offsets: list[int],
    settings: list[Tensor],
) -> None:
    (lr, decay), wide = settings, weight.float()
    direction = grad.float() * column_scale.unsqueeze(-2) * _row_scale(rows, mean_square, divisor)
    store(weight, wide - lr * (direction + decay * wide), skip, noise, offsets[0])


def _apply_example(device: torch.device) -> tuple[Any, ...]:
    stack, height, width = _EXAMPLE
    statistics = *_statistics(device, 1, stack, height), *_statistics(device, 1, stack, width)
    # The step's count serves as a mean square above 1, which is clipped.
    step, noise = pieces.example_step(device), pieces.example_noise(device, 1)
    return *example_values(device, 2, *_EXAMPLE), *statistics, *step, *noise, [0.53, 0.11]


def _apply_cost(fused: bool, weight: Tensor, grad: Tensor, rows: Tensor, *_: Any) -> Cost:
    cost = pieces.update_cost(fused, [weight], [grad], launches=4, passes=7)
    if fused:
        return cost
    return replace(cost, launches=cost.launches + 5, scratch=cost.scratch + rows.nbytes)


@fusable(
    _apply_fused,
    example=_apply_example,
    cost=_apply_cost,
    mutates=["weight"],
)
def adafactor_apply(
    weight: Tensor,
    grad: Tensor,
    rows: Tensor,
    column_scale: Tensor,
    mean_square: Tensor,
    divisor: Tensor,
    skip: Tensor,
    noise: Tensor,
    offsets: list[int],
    settings: list[float],
) -> None:
    """`settings` are the learning rate and the weight decay."""
    row_scale = _row_scale(rows, mean_square, divisor)
    for at, (wide, direction) in pieces.in_pieces([weight], [grad], noise, offsets):
        direction *= (column_scale if grad.ndim == 2 else column_scale[at]).unsqueeze(-2)
        direction *= row_scale[at]
        sgd_fp32([wide], [], [direction], None, skip, [*settings, 0.0])


def _vector(
    grad: Tensor,
    mean: Tensor,
    count: Tensor,
    divisor: Tensor,
    skip: Tensor,
    elements: Tensor | float,
) -> tuple[Tensor, Tensor]:
    grad = grad.float() / divisor
    direction = grad * _blend(mean, grad.square(), count, skip).rsqrt()
    return direction, direction.square().sum() / elements


def _vector_example(device: torch.device) -> tuple[Any, ...]:
    tensors = *example_values(device, 1, _EXAMPLE[-1]), *_statistics(device, 1, _EXAMPLE[-1])
    return *tensors, *pieces.example_step(device), 7.0


def _vector_cost(fused: bool, grad: Tensor, mean: Tensor, *_: Any) -> Cost:
    if fused:
        return Cost(1, grad.nbytes + 3 * mean.nbytes)
    return Cost(13, 23 * mean.nbytes, scratch=3 * mean.nbytes)


@fusable(
    _vector,
    example=_vector_example,
    cost=_vector_cost,
    mutates=["mean"],
    fake=lambda grad, mean, *_: (torch.empty_like(mean), mean.new_empty(())),
)
def adafactor_vector(
    grad: Tensor, mean: Tensor, count: Tensor, divisor: Tensor, skip: Tensor, elements: float
) -> tuple[Tensor, Tensor]:
    """A vector keeps whole second moments. Update them, and return U and its share of mean(U²)."""
    return _vector(grad, mean, count, divisor, skip, elements)
