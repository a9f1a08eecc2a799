"""The grouped product with a packed stack, which is dequantised a few experts at a time.

Each launch is given all the rows and writes only its own experts', which it finds on the device.
So the loop is fixed, the host never waits, and each row is still multiplied and stored once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.contracts import Shape
from fsdp_trainer.kernels.grouped import grouped_part
from fsdp_trainer.packed.base import Format, PackedWeight
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.runtime.private.torch import is_faking

_PIECES = 8
"""Of the device's, to dequantise at a time: on a GPU, 128 MiB in 16 bits."""
_COMPILED_LAUNCHES = 16
"""The compiler unrolls the loop, so it is kept this short."""


def _product(x: Tensor, stack: PackedWeight, ends: Tensor, transposed: bool) -> Tensor:
    (experts, height, width), device = stack.shape, spec(x.device)
    size, cuts = max(1, _PIECES * device.piece // (height * width)), None
    if torch.compiler.is_compiling():
        size = max(size, -(-experts // _COMPILED_LAUNCHES))
    elif not device.asynchronous and not is_faking():
        cuts = [0, *ends.tolist()]
    # The view makes Inductor store the rows once, where it would compute a copy for each launch.
    x = x.contiguous().as_strided(x.shape, (x.shape[1], 1))
    out = x.new_empty(x.shape[0], height if transposed else width)
    for first in range(0, experts, size):
        stop = min(first + size, experts)
        if cuts is None or cuts[first] < cuts[stop]:
            # `out` as the model of the type keeps a compiler from dequantising ahead.
            like = out if first else x
            grouped_part(x, stack.experts(first, stop, like), ends, transposed, out, first)
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, form: Format, shape: Shape, transposed: bool, *tensors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.form, ctx.shape, ctx.transposed = form, shape, transposed
        return _product(x, PackedWeight(form, shape, tensors[1:]), tensors[0], transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ends, *parts = ctx.saved_tensors
        stack = PackedWeight(ctx.form, ctx.shape, tuple(parts))
        return _product(grad, stack, ends, not ctx.transposed), *[None] * (4 + len(parts))


def packed_product(x: Tensor, stack: PackedWeight, ends: Tensor, transposed: bool) -> Tensor:
    """Computes `grouped_product`, and keeps nothing dequantised for the backward pass."""
    out: Tensor = _Product.apply(x, stack.format, stack.shape, transposed, ends, *stack.parts)
    return out
