"""Products of rows that are sorted by expert, each group with its own matrix of a stack.

They are registered as operators so that the compiler and the memory planner see only shapes,
which do not depend on the routing. A stack is cast only for the length of a call, so no copy
waits for the backward pass, and its gradient is written once, in the stack's own layout.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_trainer import hardware

_ALIGNMENT = 16
_PRODUCT, _OUTER = "fsdp_trainer::grouped_product", "fsdp_trainer::grouped_outer"


def grouped_product(x: Tensor, stack: Tensor, ends: Tensor, *, transposed: bool = False) -> Tensor:
    """Rows `ends[e - 1]` to `ends[e]` of `x` times `stack[e]` or its transpose, in `x`'s type."""
    out: Tensor = torch.ops.fsdp_trainer.grouped_product(x, stack, ends, transposed)
    return out


def _has_kernel(x: Tensor, *widths: int) -> bool:
    aligned = all(width * x.element_size() % _ALIGNMENT == 0 for width in widths)
    return aligned and hardware.has_grouped_mm(x)


def _aligned(tensor: Tensor) -> Tensor:
    # ZeRO's weights are slices of one flat buffer, and can start anywhere.
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def _groups(ends: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *ends.tolist()])]


def _new_product(x: Tensor, stack: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(len(x), stack.shape[1 if transposed else 2])


def _product(x: Tensor, stack: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    x = x.contiguous()
    if _has_kernel(x, *stack.shape[1:]):
        stack = _aligned(stack.to(x.dtype))
        return F.grouped_mm(_aligned(x), stack.mT if transposed else stack, offs=ends)
    out = _new_product(x, stack, ends, transposed)
    for matrix, rows in zip(stack.mT if transposed else stack, _groups(ends), strict=True):
        if rows.stop > rows.start:
            torch.mm(x[rows], matrix.to(x.dtype), out=out[rows])
    return out


def _new_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(len(ends), a.shape[1], b.shape[1])


def _outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """The stack of `a[group].T @ b[group]`, which is zero for an empty group."""
    a, b = a.contiguous(), b.contiguous()
    if _has_kernel(a, a.shape[1], b.shape[1]):
        return F.grouped_mm(_aligned(a).T, _aligned(b), offs=ends)
    out = _new_outer(a, b, ends)
    for matrix, rows in zip(out, _groups(ends), strict=True):
        torch.mm(a[rows].T, b[rows], out=matrix)
    return out


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.transposed = inputs[3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, stack, ends = ctx.saved_tensors
    d_x = d_stack = None
    if ctx.needs_input_grad[0]:
        d_x = grouped_product(grad, stack, ends, transposed=not ctx.transposed)
    if ctx.needs_input_grad[1]:
        sides = (grad, x) if ctx.transposed else (x, grad)
        d_stack = torch.ops.fsdp_trainer.grouped_outer(*sides, ends).to(stack.dtype)
    return d_x, d_stack, None, None


torch.library.define(_PRODUCT, "(Tensor x, Tensor stack, Tensor ends, bool transposed) -> Tensor")
torch.library.impl(_PRODUCT, "default", _product)
torch.library.register_fake(_PRODUCT, _new_product)
torch.library.register_autograd(_PRODUCT, _backward, setup_context=_keep)
torch.library.define(_OUTER, "(Tensor a, Tensor b, Tensor ends) -> Tensor")
torch.library.impl(_OUTER, "default", _outer)
torch.library.register_fake(_OUTER, _new_outer)
