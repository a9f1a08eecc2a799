"""Adafactor's passes, each on a rank's rows of a matrix or on a 3-D stack of whole matrices.

With row and column statistics R and C, the update is U = g * sqrt(mean(R) / (R_i * C_j)), scaled
down to an RMS of at most 1. Its squared norm is mean(R) * sum_j (sum_i g_ij² / R_i) / C_j, and a
row's R_i needs that row alone. So every statistic is known before U is applied, and U never
exists in full.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.pieces import Number, Split
from fsdp_trainer.kernels.updates import common
from fsdp_trainer.kernels.updates.rounding import store

_EXAMPLE = (3, 136, 1032)


def _blend(mean: Tensor, squares: Tensor, count: Tensor, skip: Tensor) -> Tensor:
    """Updates a running mean with transformers' epsilon and decay; the first step replaces it."""
    blended = torch.where(skip, mean, mean.lerp(squares + 1e-30, count**-0.8))
    mean.copy_(blended)
    return blended


def _statistics(device: torch.device, count: int, *shape: int) -> list[Tensor]:
    return [each.float().abs() + 0.1 for each in example_values(device, count, *shape)]


def _measure_example(device: torch.device) -> tuple[Any, ...]:
    grad, rows = example_values(device, 1, *_EXAMPLE), _statistics(device, 1, *_EXAMPLE[:2])
    return *grad, *rows, *common.example_step(device)


def _measure_fake(grad: Tensor, rows: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    columns = (*grad.shape[:-2], grad.shape[-1])
    return rows.new_empty(columns), rows.new_empty(columns), rows.new_empty(columns[:-1])


@fusable(
    # A matrix is cut into rows, and a stack into matrices.
    split=lambda grad: Split(["grad", "rows"], summed=grad.ndim == 2),
    example=_measure_example,
    cost=lambda grad, rows, *_: Cost(3, 2 * grad.nbytes, scratch=2 * rows.nbytes),
    mutates=["rows"],
    fake=_measure_fake,
)
def adafactor_measure(
    grad: Tensor, rows: Tensor, count: Tensor, divisor: Tensor, skip: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Updates R, and returns three sums down the rows: of g², of g² / R and of R."""
    squares = (grad.float() / divisor).square_()
    rows = _blend(rows, squares.mean(-1), count, skip)
    return squares.sum(-2), (squares / rows.unsqueeze(-1)).sum(-2), rows.sum(-1)


def _columns_example(device: torch.device) -> tuple[Any, ...]:
    (count, _, skip), (stack, _, width) = common.example_step(device), _EXAMPLE
    sums = *_statistics(device, 3, stack, width), *_statistics(device, 1, stack)
    return *sums, count, skip, 5.0, 7.0


@fusable(
    split=Split([]),
    example=_columns_example,
    cost=lambda columns, *_: Cost(1, 5 * columns.nbytes),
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
    height: Number,
    elements: Number,
) -> tuple[Tensor, Tensor]:
    """Updates C from whole matrices' sums. Returns sqrt(mean(R) / C) and a share of mean(U²)."""
    columns = _blend(columns, plain / height, count, skip)
    row_mean = (row_total / height).unsqueeze(-1)
    return row_mean.sqrt() * columns.rsqrt(), (weighted * row_mean / columns).sum() / elements


def _apply_example(device: torch.device) -> tuple[Any, ...]:
    stack, height, width = _EXAMPLE
    statistics = *_statistics(device, 1, stack, height), *_statistics(device, 1, stack, width)
    # The step's count serves as a mean square above 1, which is clipped.
    step, noise = common.example_step(device), common.example_noise(device, 1)
    return *example_values(device, 2, *_EXAMPLE), *statistics, *step, *noise, [0.53, 0.11]


def _apply_split(weight: Tensor) -> Split:
    names = ["weight", "grad", "rows"]
    return Split(names if weight.ndim == 2 else [*names, "column_scale"])


@fusable(
    split=_apply_split,
    example=_apply_example,
    cost=lambda weight, grad, *_: common.one_pass([weight], [grad]),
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
    settings: list[Number],
) -> None:
    """`settings` are the learning rate and the weight decay."""
    (lr, decay), wide = settings, weight.float()
    row_scale = rows.rsqrt() * (mean_square.clamp(min=1).rsqrt() / divisor)
    direction = (grad.float() * column_scale.unsqueeze(-2)).mul_(row_scale.unsqueeze(-1))
    store(weight, wide - direction.addcmul_(wide, decay).mul_(lr), skip, noise, offsets[0])


def _vector_example(device: torch.device) -> tuple[Any, ...]:
    tensors = *example_values(device, 1, _EXAMPLE[-1]), *_statistics(device, 1, _EXAMPLE[-1])
    return *tensors, *common.example_step(device), 7.0


@fusable(
    split=Split([]),
    example=_vector_example,
    cost=lambda grad, mean, *_: Cost(1, grad.nbytes + 3 * mean.nbytes),
    mutates=["mean"],
    fake=lambda grad, mean, *_: (torch.empty_like(mean), mean.new_empty(())),
)
def adafactor_vector(
    grad: Tensor, mean: Tensor, count: Tensor, divisor: Tensor, skip: Tensor, elements: Number
) -> tuple[Tensor, Tensor]:
    """Updates a vector's whole second moments, and returns U and its share of mean(U²)."""
    grad = grad.float() / divisor
    direction = grad * _blend(mean, grad.square(), count, skip).rsqrt()
    return direction, direction.square().sum() / elements
