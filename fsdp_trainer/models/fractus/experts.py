"""Stacked experts. Tokens are sorted by expert, and none is dropped.

A stack gets a gradient in every step, whichever experts were used, so all ranks reduce the same
tensors. With a module for each expert, FSDP2 and ZeRO would get that wrong without an error.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_trainer.config.fractus import FractusConfig
from fsdp_trainer.kernels.grouped import grouped_product

# With fewer tokens for each expert, a CPU takes longer to cast the weights than to use them.
_TOKENS_TO_REPAY_A_CAST = 128


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Experts(nn.Module):
    def __init__(self, config: FractusConfig) -> None:
        super().__init__()
        count, rank = config.n_experts, config.expert_rank
        stream, hidden = config.d_model, config.expert_width
        self.dense = rank == 0
        if self.dense:
            self.w1 = _parameter(count, stream, hidden)
            self.w2 = _parameter(count, hidden, stream)
        else:
            self.V1, self.U1 = _parameter(count, stream, rank), _parameter(count, hidden, rank)
            self.V2, self.U2 = _parameter(count, hidden, rank), _parameter(count, stream, rank)
            self.scale1, self.scale2 = _parameter(count, 1, 1), _parameter(count, 1, 1)
        self.b1, self.b2 = _parameter(count, hidden), _parameter(count, stream)

    def forward(self, x: Tensor, chosen: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """The gated sum for x [tokens, d_model] and choices [tokens, top_k]; each expert's load."""
        owners, order = chosen.flatten().sort(stable=True)
        counts = owners.new_zeros(len(self.b1)).scatter_add(0, owners, torch.ones_like(owners))
        ends = counts.cumsum(0, dtype=torch.int32)
        rows = x.to(self._work_type(owners)).index_select(0, order // chosen.shape[1])
        with torch.autocast(x.device.type, enabled=False):
            out = self._apply_sorted(rows, owners, ends)
        out = out.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (out * gates.unsqueeze(-1)).sum(1), counts

    def _work_type(self, owners: Tensor) -> torch.dtype:
        device = owners.device.type
        sparse = device == "cpu" and len(owners) < _TOKENS_TO_REPAY_A_CAST * len(self.b1)
        if torch.is_autocast_enabled(device) and not sparse:
            return torch.get_autocast_dtype(device)
        return self.b1.dtype

    def _apply_sorted(self, rows: Tensor, owners: Tensor, ends: Tensor) -> Tensor:
        def own(stack: Tensor) -> Tensor:
            # Looked up in fp32, so that the gradient's sum over an expert's tokens is fp32 too.
            return F.embedding(owners, stack.flatten(1).float()).to(rows.dtype)

        def low_rank(x: Tensor, v: Tensor, scale: Tensor, u: Tensor) -> Tensor:
            narrow = grouped_product(x, v, ends) * own(scale)
            return grouped_product(narrow, u, ends, transposed=True)

        if self.dense:
            hidden = grouped_product(rows, self.w1, ends)
        else:
            hidden = low_rank(rows, self.V1, self.scale1, self.U1)
        hidden = F.gelu(hidden + own(self.b1), approximate="tanh")
        if self.dense:
            return grouped_product(hidden, self.w2, ends) + own(self.b2)
        return low_rank(hidden, self.V2, self.scale2, self.U2) + own(self.b2)
