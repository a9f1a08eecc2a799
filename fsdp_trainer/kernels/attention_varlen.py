"""Attention inside documents or a window, by torch's variable-length flash attention.

Its operators are called directly, since the number of documents must stay hidden from the compiler.
They hold the log-sum-exp as [heads, tokens].
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.documents import layout
from fsdp_trainer.runtime.private.torch import VARLEN_ATTENTION, VARLEN_ATTENTION_BACKWARD


def _arguments(lookback: Tensor, rows: int, scale: float) -> tuple[tuple[Any, ...], dict[str, Any]]:
    bounds, longest, window = layout(lookback, rows)
    # With a longest document of 1, torch would take the call for a step of generation.
    longest = max(2, longest)
    causal, dropout = window >= longest - 1, 0.0
    sides = {} if causal else {"window_size_left": window, "window_size_right": 0}
    return (bounds, bounds, longest, longest, dropout, causal), {"scale": scale, **sides}


def forward(
    q: Tensor, k: Tensor, v: Tensor, lookback: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    rows, length, heads, _ = q.shape
    settings, options = _arguments(lookback, rows, scale)
    tokens = (t.flatten(0, 1) for t in (q, k, v))
    out, lse, *_ = VARLEN_ATTENTION(*tokens, *settings, False, **options)
    return out.view(q.shape), lse.view(heads, rows, length).transpose(0, 1).contiguous()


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
    settings, options = _arguments(lookback, len(q), scale)
    tokens = (t.flatten(0, 1) for t in (grad, q, k, v, out))
    # The state of dropout's generator, which is not read.
    state = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
    sums = lse.transpose(0, 1).reshape(q.shape[2], -1)
    d_q, d_k, d_v = VARLEN_ATTENTION_BACKWARD(*tokens, sums, *settings, *state, **options)
    return d_q.view(q.shape), d_k.view(k.shape), d_v.view(v.shape)
