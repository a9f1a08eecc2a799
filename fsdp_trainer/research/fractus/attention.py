"""Computes multi-level linear attention a span at a time, so its cost is linear in the length."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GOLDEN_RATIO = (1 + 5**0.5) / 2
SPAN = 128
"""Positions that attend to each other directly. Earlier ones are seen through the state."""


def level_offsets(levels: int, device: torch.device) -> Tensor:
    return GOLDEN_RATIO ** (-2 * torch.arange(levels, device=device, dtype=torch.float32))


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, s: Tensor, z: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the levels' mixed output, shaped like `v`, and the mean of their last states.

    `q` and `k` are [heads, length, levels, size], `v` is [heads, length, size], and all levels
    start from `s` [heads, size, size] and `z` [heads, size]. With each level's share and divisor
    folded into its queries, the levels are just more features of one product.
    """
    levels, sums = len(shares), k.cumsum(1) + z[:, None, None]
    q = q * (shares[:, None] / (q * sums).sum(-1, keepdim=True))
    s, outputs = s.repeat(1, levels, 1), []
    for queries, keys, values in zip(*(_spans(t.flatten(2)) for t in (q, k, v)), strict=True):
        outputs.append(torch.baddbmm(queries @ s, (queries @ keys.mT).tril(), values))
        s = torch.baddbmm(s, keys.mT, values)
    out = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    return out, s.detach().unflatten(1, (levels, -1)).mean(1), sums[:, -1].detach().mean(1)


def _spans(tensor: Tensor) -> tuple[Tensor, ...]:
    # Even a split into one part copies the gradient.
    return tensor.split(SPAN, 1) if tensor.shape[1] > SPAN else (tensor,)


class LinearAttention(nn.Module):
    autocast_weights = ("w_qkv", "b_qkv", "w_out", "b_out")

    def __init__(self, width: int, heads: int, head_size: int, levels: int) -> None:
        super().__init__()
        self.w_qkv = nn.Parameter(torch.empty(3, width, heads * head_size))
        self.b_qkv = nn.Parameter(torch.empty(3, heads * head_size))
        self.w_out = nn.Parameter(torch.empty(heads * head_size, width))
        self.b_out = nn.Parameter(torch.empty(width))
        self.level_logits = nn.Parameter(torch.empty(levels))

    def forward(self, x: Tensor, s: Tensor, z: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        """Returns the output for x [rows, length, width], and the next `s` and `z` [rows, heads,
        ...]."""
        (rows, heads, size), length, device = z.shape, x.shape[1], x.device.type
        mixed = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if mixed else self.w_qkv.dtype
        tokens = x.flatten(0, 1).to(dtype).expand(3, -1, -1)
        qkv = torch.baddbmm(self.b_qkv.unsqueeze(1), tokens, self.w_qkv)
        # The state sums over all of the past, which 16 bits can neither resolve nor bound.
        with torch.autocast(device, enabled=False):
            qkv = qkv.view(3, rows, length, heads, size).transpose(2, 3)
            qkv = qkv.to(torch.float32, memory_format=torch.contiguous_format)
            qk, v = qkv.flatten(1, 2).split((2, 1))
            q, k = F.elu(qk.unsqueeze(-2) + offsets[:, None]) + 1
            shares = self.level_logits.float().softmax(0)
            mix, s, z = linear_attention(
                q, k, v.squeeze(0), s.flatten(0, 1), z.flatten(0, 1), shares
            )
        mix = mix.view(rows, heads, length, size).transpose(1, 2)
        mix = mix.to(dtype, memory_format=torch.contiguous_format).reshape(rows * length, -1)
        out = torch.addmm(self.b_out, mix, self.w_out).view(x.shape)
        return out, s.unflatten(0, (rows, heads)), z.unflatten(0, (rows, heads))
