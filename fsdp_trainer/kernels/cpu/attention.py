"""Attention inside documents or a window, with one call of torch's CPU kernel for each document."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fsdp_trainer.kernels.documents import visible
from fsdp_trainer.runtime.private.torch import CPU_ATTENTION, CPU_ATTENTION_BACKWARD

_SHORTEST_SPAN = 128
"""Shorter documents share a call."""


def _spans(lookback: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Yields a row, whole documents in it, and their mask if causal attention is not enough."""
    for index, seen in enumerate(lookback.tolist()):
        row, first = slice(index, index + 1), 0
        stops = [token for token, count in enumerate(seen) if token and not count] + [len(seen)]
        for stop, following in itertools.zip_longest(stops, stops[1:]):
            if following and following - first <= _SHORTEST_SPAN:
                continue
            mask = None
            if seen[stop - 1] < stop - 1 - first:
                mask = torch.where(visible(lookback[row, first:stop]), 0.0, -torch.inf).to(dtype)
            yield row, slice(first, stop), mask
            first = stop


def forward(
    q: Tensor, k: Tensor, v: Tensor, lookback: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    (rows, length, heads, _), wide = q.shape, torch.promote_types(q.dtype, torch.float32)
    out, lse = q.new_empty(q.shape), q.new_empty(rows, heads, length, dtype=wide)
    lookback = lookback.expand(rows, -1)
    for row, span, mask in _spans(lookback, q.dtype):
        heads_first = (t[row, span].transpose(1, 2) for t in (q, k, v))
        part, sums = CPU_ATTENTION(*heads_first, 0.0, True, attn_mask=mask, scale=scale)
        out[row, span], lse[row, :, span] = part.transpose(1, 2), sums
    return out, lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lookback: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    d_q, d_k, d_v = (t.new_empty(t.shape) for t in (q, k, v))
    lookback = lookback.expand(len(q), -1)
    for row, span, mask in _spans(lookback, q.dtype):
        heads_first = (t[row, span].transpose(1, 2) for t in (grad, q, k, v, out))
        parts = CPU_ATTENTION_BACKWARD(
            *heads_first, lse[row, :, span], 0.0, True, attn_mask=mask, scale=scale
        )
        for whole, part in zip((d_q, d_k, d_v), parts, strict=True):
            whole[row, span] = part.transpose(1, 2)
    return d_q, d_k, d_v
