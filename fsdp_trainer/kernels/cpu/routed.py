"""Products that take tokens to their experts, or bring the results back, an expert at a time.

Only that expert's copies of the tokens exist, so they stay in a CPU's cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost, operator


def _groups(stack: Tensor, ends: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields each expert's matrix, and its rows of the tensors."""
    cuts = ends.tolist()[:-1]
    return zip(stack, *(tensor.tensor_split(cuts) for tensor in tensors), strict=True)


def _new_rows(x: Tensor, stack: Tensor, tokens: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(tokens.shape[0], stack.shape[1 if transposed else 2])


def _new_sums(
    rows: Tensor, stack: Tensor, tokens: Tensor, ends: Tensor, transposed: bool, count: int
) -> Tensor:
    return rows.new_empty(count, stack.shape[1 if transposed else 2])


def _new_stack(
    x: Tensor, rows: Tensor, tokens: Tensor, ends: Tensor, transposed: bool, dtype: torch.dtype
) -> Tensor:
    a, b = (rows, x) if transposed else (x, rows)
    return x.new_empty(len(ends), a.shape[1], b.shape[1], dtype=dtype)


def _cost(x: Tensor, stack: Tensor, tokens: Tensor, *_: Any) -> Cost:
    groups, height, width = stack.shape
    used, matrix = min(groups, len(tokens)), height * width
    moved = len(tokens) * (height + width) * x.itemsize + used * matrix * stack.itemsize
    cast = matrix * x.itemsize if x.dtype != stack.dtype else 0
    return Cost(used * (3 if cast else 2), moved, 2.0 * len(tokens) * matrix, cast)


def _outer_cost(
    x: Tensor, rows: Tensor, tokens: Tensor, ends: Tensor, transposed: bool, dtype: torch.dtype
) -> Cost:
    matrix = x.shape[1] * rows.shape[1]
    read = len(tokens) * (x.shape[1] + rows.shape[1]) * x.itemsize
    cast = matrix * x.itemsize if x.dtype != dtype else 0
    moved = read + len(ends) * matrix * dtype.itemsize
    return Cost(len(ends) * (3 if cast else 2), moved, 2.0 * len(tokens) * matrix, cast)


@operator(fake=_new_rows, cost=_cost)
def spread_product(
    x: Tensor, stack: Tensor, tokens: Tensor, ends: Tensor, transposed: bool
) -> Tensor:
    out = _new_rows(x, stack, tokens, ends, transposed)
    for matrix, own, result in _groups(stack.mT if transposed else stack, ends, tokens, out):
        if len(own):
            torch.mm(x.index_select(0, own), matrix.to(x.dtype), out=result)
    return out


@operator(fake=_new_sums, cost=_cost)
def collect_product(
    rows: Tensor, stack: Tensor, tokens: Tensor, ends: Tensor, transposed: bool, count: int
) -> Tensor:
    sums = rows.new_zeros(count, stack.shape[1 if transposed else 2], dtype=torch.float32)
    for matrix, own, part in _groups(stack.mT if transposed else stack, ends, tokens, rows):
        if len(own):
            sums.index_add_(0, own, (part @ matrix.to(rows.dtype)).float())
    return sums.to(rows.dtype)


@operator(fake=_new_stack, cost=_outer_cost)
def spread_outer(
    x: Tensor, rows: Tensor, tokens: Tensor, ends: Tensor, transposed: bool, dtype: torch.dtype
) -> Tensor:
    """Stacks `x[tokens[group]].T @ rows[group]` or its transpose; an empty group gives zeros."""
    out = _new_stack(x, rows, tokens, ends, transposed, dtype)
    for matrix, own, part in _groups(out, ends, tokens, rows):
        a, b = (part, x.index_select(0, own)) if transposed else (x.index_select(0, own), part)
        if dtype == x.dtype:
            torch.mm(a.T, b, out=matrix)
        else:
            matrix.copy_(a.T @ b)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.transposed = inputs[4]


def _spread_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, stack, tokens, ends), grad = ctx.saved_tensors, grad.contiguous()
    d_x = d_stack = None
    if ctx.needs_input_grad[0]:
        d_x = collect_product(grad, stack, tokens, ends, not ctx.transposed, x.shape[0])
    if ctx.needs_input_grad[1]:
        d_stack = spread_outer(x, grad, tokens, ends, ctx.transposed, stack.dtype)
    return d_x, d_stack, None, None, None


def _collect_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (rows, stack, tokens, ends), grad = ctx.saved_tensors, grad.contiguous()
    d_rows = d_stack = None
    if ctx.needs_input_grad[0]:
        d_rows = spread_product(grad, stack, tokens, ends, not ctx.transposed)
    if ctx.needs_input_grad[1]:
        d_stack = spread_outer(grad, rows, tokens, ends, not ctx.transposed, stack.dtype)
    return d_rows, d_stack, None, None, None, None


for _name, _backward in (("spread", _spread_backward), ("collect", _collect_backward)):
    torch.library.register_autograd(
        f"fsdp_trainer::{_name}_product", _backward, setup_context=_save
    )
