# mypy: ignore-errors
"""Flash attention for AMD GPUs, in which a query sees itself and the `lookback` tokens before it.

The bounds of every loop are read on the GPU, so the host needs to know nothing about documents.
Tensors are contiguous [rows, length, heads, head size]; `lse` and `delta` [rows, heads, length].
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(math.log2(math.e))
OPTIONS = {"num_warps": 4, "num_stages": 1}


@triton.jit
def _places(row, tokens, head, heads, length, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Returns the offsets of one head's vectors, padded to WIDTH, and which of them exist."""
    columns = tl.arange(0, WIDTH)[None, :]
    first = (row.to(tl.int64) * length * heads + head) * SIZE
    offsets = first + tokens[:, None].to(tl.int64) * (heads * SIZE) + columns
    return offsets, (tokens[:, None] < length) & (columns < SIZE)


@triton.jit
def _first_keys(lookback, row, tokens, length):
    """A token past the end sees only itself."""
    seen = tl.load(lookback + row * length + tokens, tokens < length, other=0).to(tl.int32)
    return tl.maximum(tokens - seen, 0)


@triton.jit
def forward_kernel(
    q,
    k,
    v,
    lookback,
    out,
    lse,
    scale,
    length,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    begin, head, row = tl.program_id(0) * BLOCK, tl.program_id(1), tl.program_id(2)
    queries = begin + tl.arange(0, BLOCK)
    first = _first_keys(lookback, row, queries, length)
    at, real = _places(row, queries, head, HEADS, length, SIZE, WIDTH)
    x = tl.load(q + at, real, other=0.0)
    # Finite, so that a query that has met none of its keys yet gets no NaN.
    top = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, WIDTH], tl.float32)
    for start in range(tl.min(first) // BLOCK * BLOCK, begin + BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        key_at, key_real = _places(row, keys, head // GROUP, HEADS // GROUP, length, SIZE, WIDTH)
        key, value = tl.load(k + key_at, key_real, 0.0), tl.load(v + key_at, key_real, 0.0)
        visible = (keys[None, :] >= first[:, None]) & (keys[None, :] <= queries[:, None])
        scores = tl.where(visible, tl.dot(x, tl.trans(key)) * (scale * _LOG2_E), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None])
        top = new_top
    tl.store(out + at, (mixed / total[:, None]).to(x.dtype), real)
    sums = (row * HEADS + head) * length + queries
    tl.store(lse + sums, (top + tl.log2(total)) / _LOG2_E, queries < length)


@triton.jit
def query_gradient_kernel(
    q,
    k,
    v,
    lookback,
    out,
    lse,
    grad,
    delta,
    d_q,
    scale,
    length,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """It also writes `delta`, each query's out . grad, for the kernel that follows."""
    begin, head, row = tl.program_id(0) * BLOCK, tl.program_id(1), tl.program_id(2)
    queries = begin + tl.arange(0, BLOCK)
    first = _first_keys(lookback, row, queries, length)
    at, real = _places(row, queries, head, HEADS, length, SIZE, WIDTH)
    x, g = tl.load(q + at, real, other=0.0), tl.load(grad + at, real, other=0.0)
    sums = (row * HEADS + head) * length + queries
    log_total = tl.load(lse + sums, queries < length, other=0.0)
    along = tl.sum(tl.load(out + at, real, other=0.0).to(tl.float32) * g.to(tl.float32), 1)
    tl.store(delta + sums, along, queries < length)
    result = tl.zeros([BLOCK, WIDTH], tl.float32)
    for start in range(tl.min(first) // BLOCK * BLOCK, begin + BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        key_at, key_real = _places(row, keys, head // GROUP, HEADS // GROUP, length, SIZE, WIDTH)
        key, value = tl.load(k + key_at, key_real, 0.0), tl.load(v + key_at, key_real, 0.0)
        visible = (keys[None, :] >= first[:, None]) & (keys[None, :] <= queries[:, None])
        scores = tl.where(visible, tl.dot(x, tl.trans(key)) * scale, -float("inf"))
        weights = tl.exp2((scores - log_total[:, None]) * _LOG2_E)
        d_scores = weights * (tl.dot(g, tl.trans(value)) - along[:, None])
        result = tl.dot(d_scores.to(key.dtype), key, result)
    tl.store(d_q + at, (result * scale).to(x.dtype), real)


@triton.jit
def key_gradient_kernel(
    q,
    k,
    v,
    lookback,
    lse,
    grad,
    delta,
    d_k,
    d_v,
    scale,
    length,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program sums over all the query heads that share a key head, so no add is atomic."""
    begin, key_head, row = tl.program_id(0) * BLOCK, tl.program_id(1), tl.program_id(2)
    keys = begin + tl.arange(0, BLOCK)
    key_at, key_real = _places(row, keys, key_head, HEADS // GROUP, length, SIZE, WIDTH)
    key, value = tl.load(k + key_at, key_real, 0.0), tl.load(v + key_at, key_real, 0.0)
    stop = begin
    for start in range(begin, length, BLOCK):
        first = _first_keys(lookback, row, start + tl.arange(0, BLOCK), length)
        stop = tl.where(tl.min(first) < begin + BLOCK, start + BLOCK, stop)
    d_key, d_value = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    for head in range(key_head * GROUP, (key_head + 1) * GROUP):
        for start in range(begin, stop, BLOCK):
            queries = start + tl.arange(0, BLOCK)
            first = _first_keys(lookback, row, queries, length)
            at, real = _places(row, queries, head, HEADS, length, SIZE, WIDTH)
            x, g = tl.load(q + at, real, other=0.0), tl.load(grad + at, real, other=0.0)
            sums = (row * HEADS + head) * length + queries
            log_total = tl.load(lse + sums, queries < length, other=0.0)
            along = tl.load(delta + sums, queries < length, other=0.0)
            visible = (keys[:, None] >= first[None, :]) & (keys[:, None] <= queries[None, :])
            scores = tl.where(visible, tl.dot(key, tl.trans(x)) * scale, -float("inf"))
            weights = tl.exp2((scores - log_total[None, :]) * _LOG2_E)
            d_value = tl.dot(weights.to(g.dtype), g, d_value)
            d_scores = weights * (tl.dot(value, tl.trans(g)) - along[None, :])
            d_key = tl.dot(d_scores.to(x.dtype), x, d_key)
    tl.store(d_k + key_at, (d_key * scale).to(key.dtype), key_real)
    tl.store(d_v + key_at, d_value.to(key.dtype), key_real)


def constants(heads: int, key_heads: int, size: int) -> dict[str, int]:
    """Blocks are sized for a Radeon's registers, from which larger ones spill to memory."""
    width = max(16, triton.next_power_of_2(size))
    group, block = heads // key_heads, 32 if width <= 128 else 16
    return {"HEADS": heads, "GROUP": group, "SIZE": size, "WIDTH": width, "BLOCK": block}


def _launch(kernel: triton.JITFunction, heads: int, scale: float, *tensors: Tensor) -> None:
    (rows, length, query_heads, size), key_heads = tensors[0].shape, tensors[1].shape[2]
    fixed = constants(query_heads, key_heads, size)
    grid = (triton.cdiv(length, fixed["BLOCK"]), heads, rows)
    kernel[grid](*tensors, scale, length, **fixed, **OPTIONS)


def forward(
    q: Tensor, k: Tensor, v: Tensor, lookback: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    rows, length, heads, _ = q.shape
    lookback = lookback.expand(rows, -1).contiguous()
    out, lse = torch.empty_like(q), q.new_empty(rows, heads, length, dtype=torch.float32)
    _launch(forward_kernel, heads, scale, q, k, v, lookback, out, lse)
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
    lookback = lookback.expand(len(q), -1).contiguous()
    d_q, d_k, d_v, delta = (torch.empty_like(t) for t in (q, k, v, lse))
    _launch(query_gradient_kernel, q.shape[2], scale, q, k, v, lookback, out, lse, grad, delta, d_q)
    _launch(key_gradient_kernel, k.shape[2], scale, q, k, v, lookback, lse, grad, delta, d_k, d_v)
    return d_q, d_k, d_v
