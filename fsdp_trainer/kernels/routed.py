"""Grouped products that take tokens to their experts, or bring the results back.

A GPU copies each token once for each of its experts, and multiplies all the copies in one launch.
A CPU has the copies of only one expert at a time, which stay in its cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer import hardware
from fsdp_trainer.kernels.base import Cost, operator
from fsdp_trainer.kernels.grouped import grouped_product


class Routes:
    """One row for each of the choices [tokens, top_k], sorted by expert."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        device = chosen.device
        owners, self._order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(experts, device=device)
        self.ends = torch.searchsorted(owners, numbers, right=True, out_int32=True)
        rows = torch.arange(len(owners), device=device)
        self._places = torch.empty_like(rows).scatter_(0, self._order, rows).view(chosen.shape)
        self._tokens = self._order // chosen.shape[1]

    def sorted(self, values: Tensor) -> Tensor:
        """[rows, 1], from a number for each choice."""
        return values.flatten().index_select(0, self._order).unsqueeze(1)

    def spread(self, x: Tensor, stack: Tensor, transposed: bool) -> Tensor:
        """For each row, its token of `x` times its expert's matrix, or the transpose of that."""
        if hardware.is_gpu(x.device):
            rows = _Spread.apply(x, self._tokens, self._places)
            return grouped_product(rows, stack, self.ends, transposed)
        return spread_product(x, stack, self._tokens, self.ends, transposed)

    def collect(self, rows: Tensor, stack: Tensor, transposed: bool) -> Tensor:
        """For each token, the sum of its rows times their experts' matrices."""
        if hardware.is_gpu(rows.device):
            rows = grouped_product(rows, stack, self.ends, transposed)
            summed: Tensor = _Collect.apply(rows, self._tokens, self._places)
            return summed
        return collect_product(rows, stack, self._tokens, self.ends, transposed, len(self._places))


def _summed(rows: Tensor, places: Tensor) -> Tensor:
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)


# Each of these two is the other's gradient. Autograd's own would add atomically, in any order.
class _Spread(torch.autograd.Function):
    """Row i is of `tokens[i]`, and token t's rows are `places[t]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _summed(grad, ctx.saved_tensors[0]), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return _summed(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.saved_tensors[0]), None, None


def _groups(stack: Tensor, ends: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each expert's matrix, and its rows of the tensors."""
    cuts = ends.tolist()[:-1]
    return zip(stack, *(tensor.tensor_split(cuts) for tensor in tensors), strict=True)


def _new_rows(x: Tensor, stack: Tensor, tokens: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(len(tokens), stack.shape[1 if transposed else 2])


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
    """The stack of `x[tokens[group]].T @ rows[group]` or its transpose; zero for an empty group."""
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
        d_x = collect_product(grad, stack, tokens, ends, not ctx.transposed, len(x))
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
