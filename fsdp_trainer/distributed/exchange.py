"""Provides an all-to-all that gradients pass through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _all_to_all(
    x: Tensor, group: dist.ProcessGroup, sent: list[int], received: list[int]
) -> Tensor:
    out = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(out, x.contiguous(), received, sent, group)
    return out


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        group: dist.ProcessGroup,
        sent: list[int],
        received: list[int],
        scale: float,
    ) -> Tensor:
        ctx.arguments = group, sent, received, scale
        return _all_to_all(x, group, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group, sent, received, scale = ctx.arguments
        back = _all_to_all(grad, group, received, sent)
        return back if scale == 1 else back.mul_(scale), None, None, None, None


def exchange(
    x: Tensor,
    group: dist.ProcessGroup,
    sent: Sequence[int],
    received: Sequence[int],
    grad_scale: float = 1.0,
) -> Tensor:
    """Sends `sent[r]` rows of `x` to each rank r in turn, and joins the rows that arrive."""
    out: Tensor = _Exchange.apply(x, group, list(sent), list(received), grad_scale)
    return out
