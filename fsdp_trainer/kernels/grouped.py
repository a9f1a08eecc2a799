"""Products of rows that are sorted by expert, each group with its own matrix of a stack.

They are operators, so the compiler and the planner see only shapes, which do not depend on the
routing. No stack is ever cast as a whole, and its gradient is written once, in its own type.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_trainer.kernels.base import Cost, Kernel, operator
from fsdp_trainer.runtime.device_spec import spec

_ALIGNMENT = 16
# With fewer rows in each group, a CPU takes longer to cast the weights than to use them.
_ROWS_TO_REPAY_A_CAST = 128


def work_dtype(stack: Tensor, rows: int) -> torch.dtype:
    """Returns the type in which to multiply that many rows by the stack."""
    device = stack.device
    sparse = not spec(device).asynchronous and rows < _ROWS_TO_REPAY_A_CAST * len(stack)
    if torch.is_autocast_enabled(device.type) and not sparse:
        return torch.get_autocast_dtype(device.type)
    return stack.dtype


def _new_product(x: Tensor, stack: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(x.shape[0], stack.shape[1 if transposed else 2])


def _new_outer(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty(len(ends), a.shape[1], b.shape[1], dtype=dtype)


def _groups(ends: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    cuts = ends.tolist()[:-1]
    return [tensor.tensor_split(cuts) for tensor in tensors]


def plain_part(
    x: Tensor, stack: Tensor, ends: Tensor, transposed: bool, out: Tensor, first: int
) -> None:
    cuts = [0, *ends.tolist()][first : first + len(stack) + 1]
    for matrix, (low, high) in zip(stack.mT if transposed else stack, pairwise(cuts), strict=True):
        if low < high:
            torch.mm(x[low:high], matrix.to(x.dtype), out=out[low:high])


def plain_product(x: Tensor, stack: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    out = _new_product(x, stack, ends, transposed)
    plain_part(x, stack, ends, transposed, out, 0)
    return out


def plain_outer(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    out = _new_outer(a, b, ends, dtype)
    for matrix, left, right in zip(out, *_groups(ends, a, b), strict=True):
        if dtype == a.dtype:
            torch.mm(left.T, right, out=matrix)
        else:
            matrix.copy_(left.T @ right)
    return out


def _is_sparse(x: Tensor, ends: Tensor) -> bool:
    """Tells whether groups are so small that a large tile would be mostly padding."""
    return len(x) < 16 * len(ends)


def triton_part(
    x: Tensor, stack: Tensor, ends: Tensor, transposed: bool, out: Tensor, first: int
) -> None:
    from fsdp_trainer.kernels.grouped_triton import product

    product(x, stack.contiguous(), ends, transposed, out, first, _is_sparse(x, ends))


def triton_product(x: Tensor, stack: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    out = _new_product(x, stack, ends, transposed)
    triton_part(x, stack, ends, transposed, out, 0)
    return out


def triton_outer(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    from fsdp_trainer.kernels.grouped_triton import outer

    out = _new_outer(a, b, ends, dtype)
    outer(a, b, ends, out, _is_sparse(a, ends))
    return out


def _aligned(tensor: Tensor) -> Tensor:
    # ZeRO-3's weights can start anywhere in a flat buffer.
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def torch_product(x: Tensor, stack: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    stack = _aligned(stack)
    return F.grouped_mm(_aligned(x), stack.mT if transposed else stack, offs=ends)


def torch_outer(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    out = F.grouped_mm(_aligned(a).T, _aligned(b), offs=ends)
    # It may leave an empty group's matrix unwritten: pytorch/pytorch#172439.
    empty = ends == F.pad(ends[:-1], (1, 0))
    return out.masked_fill_(empty[:, None, None], 0)


def _suits_torch(x: Tensor, dtype: torch.dtype, *widths: int) -> bool:
    aligned = all(width * x.itemsize % _ALIGNMENT == 0 for width in widths)
    return spec(x.device).grouped_mm and aligned and x.dtype == dtype == torch.bfloat16


def _integers(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """Draws small ones, whose sums are exact in every type."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-1, 2, shape, generator=generator, device="cpu").to(device, dtype)


def _ends(device: torch.device, sparse: bool) -> Tensor:
    """Cuts 100 rows, with empty groups first, last and between."""
    ends = [0, 3, 3, 90, 100, 100] + [100] * sparse
    return torch.tensor(ends, dtype=torch.int32, device=device)


# Each combination of types and tiles compiles to other code, so each has its own check.
@cache
def product_kernel(
    fused: Any, rows: torch.dtype, stack: torch.dtype, transposed: bool, sparse: bool = True
) -> Kernel:
    def example(device: torch.device) -> tuple[Any, ...]:
        x, ends = _integers(device, rows, 100, 80 if transposed else 144), _ends(device, sparse)
        return x, _integers(device, stack, len(ends), 144, 80), ends, transposed

    return Kernel("grouped product", plain_product, fused, example)


@cache
def part_kernel(rows: torch.dtype, transposed: bool, sparse: bool = True) -> Kernel:
    whole = product_kernel(triton_product, rows, rows, transposed, sparse)

    def example(device: torch.device) -> tuple[Any, ...]:
        x, stack, ends, _ = whole.example(device)
        return x, stack[2:4], ends, transposed, _new_product(x, stack, ends, transposed).zero_(), 2

    return Kernel("partial grouped product", plain_part, triton_part, example)


@cache
def outer_kernel(fused: Any, rows: torch.dtype, stack: torch.dtype, sparse: bool = True) -> Kernel:
    def example(device: torch.device) -> tuple[Any, ...]:
        a, b = (_integers(device, rows, 100, width) for width in (144, 80))
        return a, b, _ends(device, sparse), stack

    return Kernel("grouped outer product", plain_outer, fused, example)


def _product_cost(x: Tensor, stack: Tensor, ends: Tensor, transposed: bool) -> Cost:
    groups, height, width = stack.shape
    used, matrix = min(groups, len(x)), height * width
    moved = len(x) * (height + width) * x.itemsize + used * matrix * stack.itemsize
    flops = 2.0 * len(x) * matrix
    if _suits_torch(x, stack.dtype, height, width) or spec(x.device).triton:
        return Cost(1, moved, flops)
    cast = matrix * x.itemsize if x.dtype != stack.dtype else 0
    return Cost(used * (2 if cast else 1), moved, flops, cast, spec(x.device).asynchronous)


def _part_cost(
    x: Tensor, stack: Tensor, ends: Tensor, transposed: bool, out: Tensor, first: int
) -> Cost:
    """Takes the rows to be spread evenly, which gives the right sum over all parts."""
    share, device = len(stack) / len(ends), spec(x.device)
    moved = int(share * (x.nbytes + out.nbytes)) + stack.nbytes
    cost = Cost(1, moved, 2.0 * len(x) * stack.numel() / len(ends))
    return cost if device.triton else replace(cost, launches=len(stack), waits=device.asynchronous)


def _outer_cost(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Cost:
    matrix = a.shape[1] * b.shape[1]
    written = len(ends) * matrix * dtype.itemsize
    moved, flops = (a.numel() + b.numel()) * a.itemsize + written, 2.0 * len(a) * matrix
    if _suits_torch(a, dtype, a.shape[1], b.shape[1]):
        return Cost(4, moved + 2 * written, flops)
    if spec(a.device).triton:
        return Cost(1, moved, flops)
    cast = matrix * a.itemsize if a.dtype != dtype else 0
    return Cost(len(ends) * (2 if cast else 1), moved, flops, cast, spec(a.device).asynchronous)


@operator(fake=_new_product, cost=_product_cost)
def grouped_product(x: Tensor, stack: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """Rows `ends[e - 1]` to `ends[e]` of `x` times `stack[e]` or its transpose, in `x`'s type."""
    form: Any = plain_product
    suits_torch = _suits_torch(x, stack.dtype, *stack.shape[1:])
    if suits_torch or spec(x.device).triton:
        fused = torch_product if suits_torch else triton_product
        form = product_kernel(fused, x.dtype, stack.dtype, transposed, _is_sparse(x, ends))
    out: Tensor = form(x.contiguous(), stack, ends, transposed)
    return out


@operator(fake=lambda *_: None, cost=_part_cost, mutates=["out"])
def grouped_part(
    x: Tensor, stack: Tensor, ends: Tensor, transposed: bool, out: Tensor, first: int
) -> None:
    """Writes the rows of `grouped_product` that belong to the groups from `first` on.

    `stack` has only those groups' matrices, in `x`'s type. No other row is read or written.
    """
    if not stack.is_contiguous():
        stack, transposed = stack.mT, not transposed
    form: Any = plain_part
    if spec(x.device).triton:  # torch's product cannot begin at a row that only the GPU knows.
        form = part_kernel(x.dtype, transposed, _is_sparse(x, ends))
    form(x.contiguous(), stack, ends, transposed, out, first)


@operator(fake=_new_outer, cost=_outer_cost)
def grouped_outer(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the stack of `a[group].T @ b[group]`, which is zero for an empty group."""
    form: Any = plain_outer
    suits_torch = _suits_torch(a, dtype, a.shape[1], b.shape[1])
    if suits_torch or spec(a.device).triton:
        fused = torch_outer if suits_torch else triton_outer
        form = outer_kernel(fused, a.dtype, dtype, _is_sparse(a, ends))
    out: Tensor = form(a.contiguous(), b.contiguous(), ends, dtype)
    return out


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.transposed = inputs[3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, stack, ends = ctx.saved_tensors
    d_x = d_stack = None
    if ctx.needs_input_grad[0]:
        d_x = grouped_product(grad, stack, ends, not ctx.transposed)
    if ctx.needs_input_grad[1]:
        a, b = (grad, x) if ctx.transposed else (x, grad)
        d_stack = grouped_outer(a, b, ends, stack.dtype)
    return d_x, d_stack, None, None


torch.library.register_autograd("fsdp_trainer::grouped_product", _backward, setup_context=_save)
