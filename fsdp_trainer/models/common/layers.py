"""Builds the Llama block. Its layers carry transformers' names, so an export renames nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from fsdp_trainer.distributed.sequences import active_split
from fsdp_trainer.kernels.attention import attend
from fsdp_trainer.kernels.norm import rms_norm
from fsdp_trainer.models.common.config import LlamaShape
from fsdp_trainer.tensors import to_autocast

MakeLinear = Callable[[int, int], nn.Module]


def plain_linear(inputs: int, outputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False)


def rotary_angles(positions: Tensor, head_size: int, theta: float) -> tuple[Tensor, Tensor]:
    """Returns cosines and sines, [rows, length, 1, head_size / 2].

    They are no buffer, since an engine may cast those.
    """
    exponents = torch.arange(0, head_size, 2, device=positions.device).float() / head_size
    angles = positions.float()[..., None, None] * (1.0 / theta**exponents)
    return angles.cos(), angles.sin()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        # Cast once here, or autocast makes and keeps a copy for each projection that follows.
        return to_autocast(rms_norm(x, self.weight, self.eps))


class Attend(nn.Module):
    """Computes attention without its projections. It is a module so that it can be hooked."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, lookback: Tensor | None) -> Tensor:
        if split := active_split(self):
            return split.attend(partial(attend, lookback=split.whole.positions), q, k, v)
        return attend(q, k, v, lookback)


class Attention(nn.Module):
    def __init__(self, config: LlamaShape, linear: MakeLinear, qk_norm: bool) -> None:
        super().__init__()
        self.head_size = config.d_model // config.n_heads
        self.q_proj = linear(config.d_model, config.d_model)
        self.k_proj = linear(config.d_model, config.kv_heads * self.head_size)
        self.v_proj = linear(config.d_model, config.kv_heads * self.head_size)
        self.o_proj = linear(config.d_model, config.d_model)
        self.q_norm, self.k_norm = (
            RMSNorm(self.head_size, config.norm_eps) if qk_norm else nn.Identity() for _ in "qk"
        )
        self.attend = Attend()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, lookback: Tensor | None) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_size))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = _rotate(self.q_norm(q), cos, sin), _rotate(self.k_norm(k), cos, sin)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        out: Tensor = self.o_proj(rearrange(self.attend(q, k, v, lookback), "b h t d -> b t (h d)"))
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
    def __init__(self, config: LlamaShape, linear: MakeLinear, qk_norm: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.d_model, config.norm_eps)
        self.self_attn = Attention(config, linear, qk_norm)
        self.post_attention_layernorm = RMSNorm(config.d_model, config.norm_eps)
        self.mlp = SwiGLU(config, linear)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, lookback: Tensor | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), cos, sin, lookback))
        out: Tensor = x + self.dropout(self.mlp(self.post_attention_layernorm(x)))
        return out
