"""Causal attention, and attention that stays inside documents or a sliding window.

Both limits are one integer for each token, its `reach`: how many earlier tokens it sees. For packed
documents that is `Batch.positions`. The fused form skips what is out of reach. On a CPU it calls
torch's kernel for each document, and on a GPU it is attention_triton.py, which needs no host wait.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_trainer import hardware
from fsdp_trainer.kernels.base import Cost, Kernel, operator
from fsdp_trainer.private.torch import (
    CPU_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    compile_time_constant,
    is_faking,
)
from fsdp_trainer.tensors import to_autocast

_HALF = (torch.bfloat16, torch.float16)
_LARGEST_FUSED_HEAD = 256
# Shorter documents share a call on a CPU, and no band of the plain form is narrower.
_SHORTEST_SPAN = 128
_BANDS = 4


def visible(reach: Tensor, first: int = 0) -> Tensor:
    """[rows, 1, queries, keys], for the queries from `first` on and every key up to the last."""
    keys = torch.arange(first + reach.shape[1], device=reach.device)
    distance = keys[first:, None] - keys
    return ((distance >= 0) & (distance <= reach[..., None])).unsqueeze(1)


def _repeat_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]
    return (k, v) if group == 1 else (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, reach: Tensor, scale: float, dropout: float = 0.0
) -> Tensor:
    """With a mask. Each band of queries stops at its last key, which keeps most of the causal
    saving on GPUs that have only torch's memory-efficient kernel."""
    k, v = _repeat_heads(q, k, v)
    length, bands = q.shape[2], []
    step = _SHORTEST_SPAN * -(-length // (_SHORTEST_SPAN * _BANDS))
    for first in range(0, length, step):
        stop = first + step
        band = q[:, :, first:stop], k[:, :, :stop], v[:, :, :stop]
        mask = visible(reach[:, first:stop], first)
        bands.append(F.scaled_dot_product_attention(*band, mask, dropout, scale=scale))
    return torch.cat([band.transpose(1, 2) for band in bands], 1).transpose(1, 2)


def _spans(reach: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """A row, whole documents in it, and their additive mask if causal attention is not enough."""
    for index, seen in enumerate(reach.tolist()):
        row, first = slice(index, index + 1), 0
        stops = [token for token, count in enumerate(seen) if token and not count] + [len(seen)]
        for stop, following in itertools.zip_longest(stops, stops[1:]):
            if following and following - first <= _SHORTEST_SPAN:
                continue
            mask = None
            if seen[stop - 1] < stop - 1 - first:
                mask = torch.where(visible(reach[row, first:stop]), 0.0, -torch.inf).to(dtype)
            yield row, slice(first, stop), mask
            first = stop


def _new_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, length, heads, _size = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty(rows, heads, length, dtype=wide)


def _new_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _product_flops(q: Tensor) -> float:
    """Of one of attention's products if each row is one document, which is the most it can be."""
    return float(q.numel() * q.shape[1])


def _forward_cost(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Cost:
    scratch = 0 if hardware.gpu(q.device) else q.nbytes // len(q)
    return Cost(1, 2 * q.nbytes + k.nbytes + v.nbytes, 2 * _product_flops(q), scratch)


def _backward_cost(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Cost:
    inputs = q.nbytes + k.nbytes + v.nbytes
    if hardware.gpu(q.device):  # Both kernels compute the scores and their gradient.
        return Cost(2, 3 * (inputs + q.nbytes), 7 * _product_flops(q), 4 * q.numel() // q.shape[3])
    return Cost(1, 2 * (inputs + q.nbytes), 5 * _product_flops(q), inputs // len(q))


@operator(fake=_new_outputs, cost=_forward_cost)
def document_attention(
    q: Tensor, k: Tensor, v: Tensor, reach: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """On contiguous [rows, length, heads, head size]. Also gives each softmax's log-sum-exp."""
    if hardware.gpu(q.device):
        from fsdp_trainer.kernels import attention_triton

        return attention_triton.forward(q, k, v, reach, scale)
    out, lse = _new_outputs(q)
    for row, span, mask in _spans(reach, q.dtype):
        heads_first = (t[row, span].transpose(1, 2) for t in (q, k, v))
        part, sums = CPU_ATTENTION(*heads_first, 0.0, True, attn_mask=mask, scale=scale)
        out[row, span], lse[row, :, span] = part.transpose(1, 2), sums
    return out, lse


@operator(fake=_new_gradients, cost=_backward_cost)
def document_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    reach: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if hardware.gpu(q.device):
        from fsdp_trainer.kernels import attention_triton

        return attention_triton.backward(grad, q, k, v, reach, out, lse, scale)
    d_q, d_k, d_v = _new_gradients(grad, q, k, v)
    for row, span, mask in _spans(reach, q.dtype):
        heads_first = (t[row, span].transpose(1, 2) for t in (grad, q, k, v, out))
        parts = CPU_ATTENTION_BACKWARD(
            *heads_first, lse[row, :, span], 0.0, True, attn_mask=mask, scale=scale
        )
        for whole, part in zip((d_q, d_k, d_v), parts, strict=True):
            whole[row, span] = part.transpose(1, 2)
    return d_q, d_k, d_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, reach, out, lse = ctx.saved_tensors
    grads = document_attention_backward(grad.contiguous(), q, k, v, reach, out, lse, ctx.scale)
    return *grads, None, None


torch.library.register_autograd(
    "fsdp_trainer::document_attention", _differentiate, setup_context=_save
)


def fused_attention(q: Tensor, k: Tensor, v: Tensor, reach: Tensor, scale: float) -> Tensor:
    q, k, v = (t.transpose(1, 2).contiguous() for t in (q, k, v))
    out, _ = document_attention(q, k, v, reach.expand(len(q), -1).contiguous(), scale)
    return out.transpose(1, 2)


def _with_gradients(form: Callable[..., Tensor], grad: Tensor, *arguments: Any) -> list[Tensor]:
    inputs = [t.detach().requires_grad_() for t in arguments[:3]]
    out = form(*inputs, *arguments[3:])
    return [out.detach(), *torch.autograd.grad((out * grad).sum(), inputs)]


class _AttentionKernel(Kernel):
    def check(self, device: torch.device) -> None:
        """On a new thread, which the caller's autocast, no_grad and checkpointing do not reach."""

        def on_device() -> None:
            with torch.accelerator.device_index(device.index):
                Kernel.check(self, device)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(on_device).result()


@cache
def _kernel(dtype: torch.dtype, size: int) -> Kernel:
    """Each type and head size compiles to other code, so each has its own check on a GPU."""

    def example(device: torch.device) -> tuple[Any, ...]:
        generator = torch.Generator().manual_seed(0)
        tensors = (torch.randn(1, heads, 208, size, generator=generator) for heads in (2, 2, 1, 1))
        reach = torch.cat([torch.arange(length) for length in (30, 1, 170, 7)])[None]
        card = hardware.gpu(device)
        narrow = torch.float32 if card is None else dtype if card.has_bf16 else torch.float16
        return *(t.to(device, narrow) for t in tensors), reach.to(device), size**-0.5

    plain, fused = (partial(_with_gradients, form) for form in (plain_attention, fused_attention))
    return _AttentionKernel("document attention", plain, fused, example, tolerance=5e-2)


KERNEL = _kernel(torch.bfloat16, 64)


@compile_time_constant
def _takes_fused(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    card = hardware.gpu(device)
    # Triton uses no tensor cores on GPUs from before bf16.
    if card and not (card.has_bf16 and dtype in _HALF):
        return False
    return is_faking() or (_kernel(dtype, size) if card else KERNEL).is_right(device)


def _busy_share(tasks: int) -> float:
    threads = torch.get_num_threads()
    return tasks / (tasks + -tasks % threads)


@compile_time_constant
def _takes_fewer_key_heads(
    device: torch.device, dtype: torch.dtype, query_heads: int, key_heads: int
) -> bool:
    """Heads are counted over all rows."""
    if card := hardware.gpu(device):
        # Of torch's other GPU kernels, only one that is quadratic in memory takes them.
        return card.has_flash_attention and dtype in _HALF
    # A CPU's backward pass gives each key head to one thread, which may leave others idle.
    return _busy_share(key_heads) > 0.9 * _busy_share(query_heads)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    reach: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """On [rows, heads, length, head size]. `reach` is [rows or 1, length], or None for no limit."""
    q, k, v = to_autocast(q), to_autocast(k), to_autocast(v)
    usual_heads = q.shape[3] == v.shape[3] <= _LARGEST_FUSED_HEAD
    if reach is None:
        heads = (len(t) * t.shape[1] for t in (q, k))
        if not (usual_heads and _takes_fewer_key_heads(q.device, q.dtype, *heads)):
            k, v = _repeat_heads(q, k, v)
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, None, dropout, is_causal=True, scale=scale, enable_gqa=grouped
        )
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if usual_heads and not dropout and _takes_fused(q.device, q.dtype, int(q.shape[3])):
        return fused_attention(q, k, v, reach, scale)
    return plain_attention(q, k, v, reach, scale, dropout)
