"""The Llama block. Its layers carry transformers' names, so an export renames nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fsdp_trainer import hardware
from fsdp_trainer.config.models import LlamaShape
from fsdp_trainer.tensors import to_autocast

MakeLinear = Callable[[int, int], nn.Module]
_INPUT_ONLY = (True, False, False)


def plain_linear(inputs: int, outputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False)


def rotary_angles(positions: Tensor, head_size: int, theta: float) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [rows, length, 1, head_size / 2]. No buffer, which an engine may cast."""
    exponents = torch.arange(0, head_size, 2, device=positions.device).float() / head_size
    angles = positions.float()[..., None, None] * (1.0 / theta**exponents)
    return angles.cos(), angles.sin()


def document_mask(positions: Tensor) -> Tensor:
    """[rows, 1, length, length]: a token sees back as far as its document's start."""
    index = torch.arange(positions.shape[1], device=positions.device)
    distance = index[:, None] - index[None, :]
    return ((distance >= 0) & (distance <= positions[..., None])).unsqueeze(1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


class _CPUNorm(torch.autograd.Function):
    """torch has no RMS kernel for CPUs: its formula keeps two fp32 copies, and makes a dozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return wide.mul_(scale).mul_(weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        grad, width, d_weight = grad.contiguous(), len(weight), None
        if ctx.needs_input_grad[1]:
            # Not from the kernel below, which sums 16-bit rows in 16 bits and ends 20% off.
            d_weight = (x * scale.to(x.dtype)).mul_(grad).reshape(-1, width).sum(0)
        # A layer norm whose mean is zero has this gradient, but for the term that its mean adds.
        d_x, _, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, [width], torch.zeros_like(scale), scale, weight.float(), None, _INPUT_ONLY
        )
        with torch.autocast("cpu", enabled=False):
            mean_term = (grad @ (weight / width)).unsqueeze(-1) * scale
        return d_x.add_(mean_term.to(x.dtype)), d_weight, None


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        if x.is_cpu and x.dtype != torch.float64 and not torch.compiler.is_compiling():
            out = _CPUNorm.apply(x, weight, self.eps)
        else:
            out = F.rms_norm(x, weight.shape, weight, self.eps)
        # Cast once here, or autocast makes and keeps a copy for each projection that follows.
        return to_autocast(out)


class Attend(nn.Module):
    """Causal attention without its projections, on [rows, heads, length, head size]."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        repeats = q.shape[1] // k.shape[1]
        if repeats > 1 and (mask is not None or not hardware.fuses_grouped_attention(q)):
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=q.shape[1] != k.shape[1]
        )


class Attention(nn.Module):
    def __init__(self, config: LlamaShape, linear: MakeLinear) -> None:
        super().__init__()
        self.head_size = config.d_model // config.n_heads
        self.q_proj = linear(config.d_model, config.d_model)
        self.k_proj = linear(config.d_model, config.kv_heads * self.head_size)
        self.v_proj = linear(config.d_model, config.kv_heads * self.head_size)
        self.o_proj = linear(config.d_model, config.d_model)
        self.attend = Attend()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_size))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k, v = (t.transpose(1, 2) for t in (_rotate(q, cos, sin), _rotate(k, cos, sin), v))
        out: Tensor = self.o_proj(rearrange(self.attend(q, k, v, mask), "b h t d -> b t (h d)"))
        return out


class SwiGLU(nn.Module):
    def __init__(self, config: LlamaShape, linear: MakeLinear) -> None:
        super().__init__()
        self.gate_proj = linear(config.d_model, config.ff_width)
        self.up_proj = linear(config.d_model, config.ff_width)
        self.down_proj = linear(config.ff_width, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Block(nn.Module):
    def __init__(self, config: LlamaShape, linear: MakeLinear) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.d_model, config.norm_eps)
        self.self_attn = Attention(config, linear)
        self.post_attention_layernorm = RMSNorm(config.d_model, config.norm_eps)
        self.mlp = SwiGLU(config, linear)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), cos, sin, mask))
        out: Tensor = x + self.dropout(self.mlp(self.post_attention_layernorm(x)))
        return out
