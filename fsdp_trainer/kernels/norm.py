"""RMS normalisation that keeps only its input, in that input's type, for the backward pass.

torch has no kernel for it on a CPU, where its formula keeps two fp32 copies and makes a dozen. On a
GPU it has one, which autocast runs in fp32 from torch 2.13 on.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fsdp_trainer.kernels.base import Cost, operator
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.runtime.private.torch import GPU_RMS_NORM, GPU_RMS_NORM_BACKWARD


def _new_outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)


def _new_gradients(grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), torch.empty_like(weight)


def _forward_cost(x: Tensor, *_: Any) -> Cost:
    if spec(x.device).rms_norm:
        return Cost(1, 2 * x.nbytes)
    wide, narrows = 4 * x.numel(), x.dtype != torch.float32
    return Cost(8 + narrows, x.nbytes + 6 * wide + narrows * (wide + x.nbytes), 0, narrows * wide)


def _backward_cost(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor, trained: bool) -> Cost:
    if spec(x.device).rms_norm:
        return Cost(1 + trained, (3 + 2 * trained) * x.nbytes)
    casts = (2 + trained) * (x.dtype != torch.float32)
    return Cost(6 + 3 * trained + casts, (6 + 6 * trained) * x.nbytes)


@operator(fake=_new_outputs, cost=_forward_cost)
def rms_norm_forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the result, and the reciprocal of each vector's root mean square."""
    if spec(x.device).rms_norm:
        out, scale = GPU_RMS_NORM(x.contiguous(), weight.shape, weight, eps)
        return out, scale
    wide = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
    scale = squares.div_(len(weight)).add_(eps).rsqrt_()
    return wide.mul_(scale).mul_(weight).to(x.dtype), scale


@operator(fake=_new_gradients, cost=_backward_cost)
def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor, trained: bool
) -> tuple[Tensor, Tensor]:
    """The weight's gradient is left unwritten unless it is `trained`."""
    width = len(weight)
    if spec(x.device).rms_norm:
        d_x, d_weight = GPU_RMS_NORM_BACKWARD(grad, x, [width], scale, weight, (True, trained))
        return d_x, d_weight if trained else torch.empty_like(weight)
    d_weight = torch.empty_like(weight)
    if trained:
        # Not from the kernel below, which sums 16-bit rows in 16 bits and ends 20% off.
        d_weight = (x * scale.to(x.dtype)).mul_(grad).reshape(-1, width).sum(0)
    # A layer norm whose mean is zero has this gradient, but for the term that its mean adds.
    d_x, _, _ = torch.ops.aten.native_layer_norm_backward(
        grad, x, [width], torch.zeros_like(scale), scale, weight.float(), None, (True, False, False)
    )
    mean_term = (grad @ (weight / width)).unsqueeze(-1) * scale
    return d_x.add_(mean_term.to(x.dtype)), d_weight


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, scale = rms_norm_forward(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight, scale), trained = ctx.saved_tensors, ctx.needs_input_grad[1]
        with torch.autocast(grad.device.type, enabled=False):
            d_x, d_weight = rms_norm_backward(grad.contiguous(), x, weight, scale, trained)
        return d_x, d_weight if trained else None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Keeps the type of `x`. The compiler gets torch's formula, to fuse with its neighbours."""
    weight = weight.to(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        if x.dtype == torch.float64 or torch.compiler.is_compiling():
            return F.rms_norm(x, weight.shape, weight, eps)
        out: Tensor = _Norm.apply(x, weight, eps)
    return out
