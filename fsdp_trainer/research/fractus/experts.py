"""Runs stacked experts. Tokens are sorted by expert, and none is dropped.

A stack gets a gradient in every step, whichever experts were used, so all ranks reduce the same
tensors. With a module for each expert, FSDP2 and ZeRO would get that wrong without an error.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Experts(nn.Module):
    def __init__(self, count: int, width: int, hidden: int, rank: int) -> None:
        super().__init__()
        self.dense = rank == 0
        if self.dense:
            self.w1, self.w2 = _parameter(count, width, hidden), _parameter(count, hidden, width)
        else:
            self.V1, self.U1 = _parameter(count, width, rank), _parameter(count, hidden, rank)
            self.V2, self.U2 = _parameter(count, hidden, rank), _parameter(count, width, rank)
            self.scale1, self.scale2 = _parameter(count, 1, 1), _parameter(count, 1, 1)
        self.b1, self.b2 = _parameter(count, hidden), _parameter(count, width)

    def work_dtype(self, rows: int) -> torch.dtype:
        return self.b1.dtype

    def product(self, x: Tensor, stack: Tensor, ends: Tensor, transposed: bool) -> Tensor:
        """Multiplies rows `ends[e - 1]` to `ends[e]` of `x` by `stack[e]` or its transpose."""
        groups = zip(x.tensor_split(ends.tolist()[:-1]), stack, strict=True)
        return torch.cat([rows @ (matrix.T if transposed else matrix) for rows, matrix in groups])

    def lookup(self, rows: Tensor, owners: Tensor, ends: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a function that gives each row its own expert's part of a stack of biases or
        scales."""
        # In fp32, so that the gradient's sum over an expert's tokens is fp32 too.
        return lambda stack: F.embedding(owners, stack.flatten(1).float()).to(rows.dtype)

    def forward(self, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        """Returns the gated sum for x [tokens, width] and choices [tokens, top_k]."""
        owners, order = chosen.flatten().sort(stable=True)
        experts = torch.arange(len(self.b1), device=x.device)
        ends = torch.searchsorted(owners, experts, right=True, out_int32=True)
        rows = x.to(self.work_dtype(len(owners))).index_select(0, order // chosen.shape[1])
        with torch.autocast(x.device.type, enabled=False):
            out = self._apply_sorted(rows, owners, ends)
        out = torch.empty_like(out).index_copy_(0, order, out).unflatten(0, chosen.shape)
        return (out * gates.unsqueeze(-1)).sum(1)

    def _apply_sorted(self, rows: Tensor, owners: Tensor, ends: Tensor) -> Tensor:
        own = self.lookup(rows, owners, ends)

        def low_rank(x: Tensor, v: Tensor, scale: Tensor, u: Tensor) -> Tensor:
            return self.product(self.product(x, v, ends, False) * own(scale), u, ends, True)

        if self.dense:
            hidden = self.product(rows, self.w1, ends, False)
        else:
            hidden = low_rank(rows, self.V1, self.scale1, self.U1)
        hidden = F.gelu(hidden + own(self.b1), approximate="tanh")
        if self.dense:
            return self.product(hidden, self.w2, ends, False) + own(self.b2)
        return low_rank(hidden, self.V2, self.scale2, self.U2) + own(self.b2)
