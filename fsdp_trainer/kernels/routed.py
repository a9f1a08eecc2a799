"""Takes tokens to their experts, and brings the results back.

Each token is copied once for each of its experts, and one launch multiplies all the copies.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Routes:
    """One row for each of the choices [tokens, top_k], sorted by expert."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        device = chosen.device
        owners, self._order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(experts, device=device)
        self.ends = torch.searchsorted(owners, numbers, right=True, out_int32=True)
        rows = torch.arange(owners.shape[0], device=device)
        self._places = torch.empty_like(rows).scatter_(0, self._order, rows).view(chosen.shape)
        self._tokens = self._order // chosen.shape[1]

    def sorted(self, values: Tensor) -> Tensor:
        """Returns [rows, 1], from a number for each choice."""
        return values.flatten().index_select(0, self._order).unsqueeze(1)

    def spread(self, x: Tensor) -> Tensor:
        """Returns each row's token of `x`."""
        rows: Tensor = _Spread.apply(x, self._tokens, self._places)
        return rows

    def collect(self, rows: Tensor) -> Tensor:
        """Returns the sum of each token's rows."""
        summed: Tensor = _Collect.apply(rows, self._tokens, self._places)
        return summed


def _summed(rows: Tensor, places: Tensor) -> Tensor:
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)


# Each of these two is the other's gradient. Autograd's own would add atomically, in any order.
class _Spread(torch.autograd.Function):
    """Row i is of `tokens[i]`, and token t's rows are `places[t]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _summed(grad, ctx.saved_tensors[0]), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return _summed(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.saved_tensors[0]), None, None
