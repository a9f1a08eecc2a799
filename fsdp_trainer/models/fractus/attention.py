"""Multi-level linear attention, a span at a time, so that its cost is linear in the length."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from fsdp_trainer.config.fractus import FractusConfig

GOLDEN_RATIO = (1 + 5**0.5) / 2
SPAN = 128
"""Positions that attend to each other directly. Earlier ones are seen through the state."""


def level_offsets(levels: int, device: torch.device) -> Tensor:
    return GOLDEN_RATIO ** (-2 * torch.arange(levels, device=device, dtype=torch.float32))


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, s: Tensor, z: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs [..., length, size], and the state `s` [..., size, size], `z` [..., size] after."""
    outputs = []
    for queries, keys, values in zip(*(t.split(SPAN, -2) for t in (q, k, v)), strict=True):
        scores = (queries @ keys.mT).tril()
        total = scores.sum(-1, keepdim=True) + (queries * z.unsqueeze(-2)).sum(-1, keepdim=True)
        outputs.append((scores @ values + queries @ s) / total)
        s, z = s + keys.mT @ values, z + keys.sum(-2)
    return torch.cat(outputs, -2), s, z


class Attention(nn.Module):
    def __init__(self, config: FractusConfig) -> None:
        super().__init__()
        self.heads = config.n_heads
        inner = config.n_heads * config.head_width
        self.w_qkv = nn.Parameter(torch.empty(3, config.d_model, inner))
        self.b_qkv = nn.Parameter(torch.empty(3, inner))
        self.w_out = nn.Parameter(torch.empty(inner, config.d_model))
        self.b_out = nn.Parameter(torch.empty(config.d_model))
        self.level_logits = nn.Parameter(torch.empty(config.n_levels))

    def forward(self, x: Tensor, s: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All levels start from one state per head, and the next is the mean of theirs."""
        dtype = self.w_qkv.dtype
        tokens = x.flatten(0, 1).to(dtype).expand(3, -1, -1)
        qkv = torch.baddbmm(self.b_qkv.unsqueeze(1), tokens, self.w_qkv)
        # The state sums over all of the past, which 16 bits can neither resolve nor bound.
        with torch.autocast(x.device.type, enabled=False):
            qkv = rearrange(qkv, "n (b t) (h d) -> n b h t d", b=len(x), h=self.heads)
            q, k, v = qkv.contiguous().float()
            offsets = level_offsets(len(self.level_logits), x.device).view(-1, 1, 1, 1, 1)
            levels, s, z = linear_attention(F.elu(q + offsets) + 1, F.elu(k + offsets) + 1, v, s, z)
            mix = (levels * self.level_logits.float().softmax(0).view_as(offsets)).sum(0)
        mix = rearrange(mix.to(dtype), "b h t d -> (b t) (h d)")
        out = torch.addmm(self.b_out, mix, self.w_out).view(x.shape)
        return out, s.detach().mean(0), z.detach().mean(0)
