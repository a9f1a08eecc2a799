"""Defines `gpt` and `ternary` as they are commonly written: whole logits, then a loss."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdp_trainer.models.common.config import LlamaShape


class _BitLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            gamma = self.weight.abs().mean().clamp(min=1e-5)
            weight_error = (self.weight / gamma).round().clamp(-1, 1) * gamma - self.weight
            scale = 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
            input_error = (x * scale).round() / scale - x
        return F.linear(x + input_error, self.weight + weight_error)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos.to(x.dtype) + torch.cat((-high, low), -1) * sin.to(x.dtype)


class _Block(nn.Module):
    def __init__(self, shape: LlamaShape, linear: type[nn.Linear]) -> None:
        super().__init__()
        width, self.head = shape.d_model, shape.d_model // shape.n_heads
        self.input_layernorm = nn.RMSNorm(width, shape.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(width, shape.norm_eps)
        self.q_proj = linear(width, width, bias=False)
        self.k_proj = linear(width, shape.kv_heads * self.head, bias=False)
        self.v_proj = linear(width, shape.kv_heads * self.head, bias=False)
        self.o_proj = linear(width, width, bias=False)
        self.gate_proj = linear(width, shape.ff_width, bias=False)
        self.up_proj = linear(width, shape.ff_width, bias=False)
        self.down_proj = linear(shape.ff_width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.input_layernorm(x)
        q, k, v = (
            project(h).unflatten(-1, (-1, self.head)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        h = F.scaled_dot_product_attention(
            _turn(q, cos, sin), _turn(k, cos, sin), v, is_causal=True, enable_gqa=q.shape != k.shape
        )
        x = x + self.o_proj(h.transpose(1, 2).flatten(2))
        h = self.post_attention_layernorm(x)
        out: Tensor = x + self.down_proj(F.silu(self.gate_proj(h)) * self.up_proj(h))
        return out


class Llama(nn.Module):
    def __init__(self, shape: LlamaShape, *, ternary: bool, recompute: bool) -> None:
        super().__init__()
        assert shape.vocab_size is not None
        self.shape, self.recompute = shape, recompute
        linear = _BitLinear if ternary else nn.Linear
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.d_model)
        self.layers = nn.ModuleList(_Block(shape, linear) for _ in range(shape.n_layers))
        self.norm = nn.RMSNorm(shape.d_model, shape.norm_eps)
        untied = not shape.tie_embeddings
        self.lm_head = nn.Linear(shape.d_model, shape.vocab_size, bias=False) if untied else None

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        head, device = self.shape.d_model // self.shape.n_heads, inputs.device
        speeds = self.shape.rope_theta ** (-torch.arange(0, head, 2, device=device) / head)
        angles = torch.outer(torch.arange(inputs.shape[1], device=device), speeds).repeat(1, 2)
        x, turns = self.embed_tokens(inputs), (angles.cos(), angles.sin())
        for block in self.layers:
            if self.recompute:
                x = checkpoint(block, x, *turns, use_reentrant=False)
            else:
                x = block(x, *turns)
        x = self.norm(x).flatten(0, 1)
        logits = self.lm_head(x) if self.lm_head else F.linear(x, self.embed_tokens.weight)
        return F.cross_entropy(logits.float(), targets.flatten())


def short_name(stored: str) -> str:
    """Returns this model's name for one of our weights."""
    return stored.removeprefix("model.").replace(".self_attn.", ".").replace(".mlp.", ".")
