"""Causal attention, and attention that stays inside documents or a sliding window.

Both limits are one integer for each token, its `lookback`: how many earlier tokens it sees. For
packed documents that is `Batch.positions`. The fused forms skip the rest, with no host wait.

A head may have a sink, as in gpt-oss: one more score in each softmax, for a value of zero.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fsdp_trainer.kernels.base import Cost, Kernel, operator
from fsdp_trainer.kernels.documents import is_known, visible
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.runtime.private.torch import compile_time_constant, is_faking
from fsdp_trainer.tensors import to_autocast

_FORMS = {"varlen": "attention_varlen", "triton": "attention_triton", "cpu": "cpu.attention"}
"""The modules with a fused `forward` and `backward`, by `DeviceSpec.attention`."""
_HALF = (torch.bfloat16, torch.float16)
_LARGEST_FUSED_HEAD = 256
_NARROWEST_BAND, _BANDS = 128, 4
_BAND_OF_SCORES = 512


def _repeat_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]
    return (k, v) if group == 1 else (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


def by_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    dropout: float,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends by the definition, holding every score."""
    k, v = _repeat_heads(q, k, v)
    scores = torch.where(mask, (q * scale) @ k.mT, -torch.inf)
    if sinks is not None:
        column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, column], -1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]]
    return F.dropout(weights, dropout).to(v.dtype) @ v


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lookback: Tensor,
    scale: float,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends with a mask, in bands of queries that each stop at their last key.

    That keeps most of the causal saving. Where torch has no fused kernel, a band's scores are
    computed again in the backward pass, so memory grows with the length and not with its square.
    """
    k, v = _repeat_heads(q, k, v)
    length, bands = q.shape[2], []
    unfused = sinks is not None or spec(q.device).attention == "scores"
    step = _NARROWEST_BAND * -(-length // (_NARROWEST_BAND * _BANDS))
    step = min(step, _BAND_OF_SCORES) if unfused else step

    def band(q: Tensor, k: Tensor, v: Tensor, lookback: Tensor, first: int) -> Tensor:
        form: Any = partial(by_scores, sinks=sinks) if unfused else F.scaled_dot_product_attention
        out: Tensor = form(q, k, v, visible(lookback, first), dropout, scale=scale)
        return out

    for first in range(0, length, step):
        stop = first + step
        parts = q[:, :, first:stop], k[:, :, :stop], v[:, :, :stop], lookback[:, first:stop], first
        bands.append(checkpoint(band, *parts, use_reentrant=False) if unfused else band(*parts))
    return torch.cat([each.transpose(1, 2) for each in bands], 1).transpose(1, 2)


def _form(device: torch.device) -> Any:
    return import_module(f"{__package__}.{_FORMS[spec(device).attention]}")


def _new_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, length, heads, _size = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty(rows, heads, length, dtype=wide)


def _new_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _product_flops(q: Tensor) -> float:
    """Counts one of attention's products if each row is one document, which is the most."""
    return float(q.numel() * q.shape[1])


def _forward_cost(q: Tensor, k: Tensor, v: Tensor, lookback: Tensor, *_: Any) -> Cost:
    form, moved = spec(q.device).attention, 2 * q.nbytes + k.nbytes + v.nbytes
    scratch = q.nbytes // len(q) if form == "cpu" else 0
    waits = form == "varlen" and not is_known(lookback)
    return Cost(1, moved, 2 * _product_flops(q), scratch, waits)


def _backward_cost(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Cost:
    form, inputs = spec(q.device).attention, q.nbytes + k.nbytes + v.nbytes
    if form == "triton":  # Both kernels compute the scores and their gradient.
        return Cost(2, 3 * (inputs + q.nbytes), 7 * _product_flops(q), 4 * q.numel() // q.shape[3])
    # Flash attention sums the queries' gradient in fp32, with 128 spare rows for each document,
    # and gives each query head its own keys'. Documents are taken to have 128 tokens.
    scratch = inputs // len(q) if form == "cpu" else 6 * q.nbytes
    return Cost(1, 2 * (inputs + q.nbytes), 5 * _product_flops(q), scratch)


@operator(fake=_new_outputs, cost=_forward_cost)
def document_attention(
    q: Tensor, k: Tensor, v: Tensor, lookback: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Takes contiguous [rows, length, heads, head size], and also returns each log-sum-exp."""
    out, lse = _form(q.device).forward(q, k, v, lookback, scale)
    return out, lse


@operator(fake=_new_gradients, cost=_backward_cost)
def document_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lookback: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    d_q, d_k, d_v = _form(q.device).backward(grad, q, k, v, lookback, out, lse, scale)
    return d_q, d_k, d_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, lookback, out, lse = ctx.saved_tensors
    grads = document_attention_backward(grad.contiguous(), q, k, v, lookback, out, lse, ctx.scale)
    return *grads, None, None


torch.library.register_autograd(
    "fsdp_trainer::document_attention", _differentiate, setup_context=_save
)


class _WithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator. So the usual backward pass is right, if it
    is given the output and the log-sum-exp that include the sink."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, lookback: Tensor, scale: float
    ) -> Tensor:
        out, without = document_attention(q, k, v, lookback, scale)
        lse = torch.logaddexp(without, sinks.to(without.dtype)[:, None])
        out = (out * (without - lse).exp().mT[..., None]).to(q.dtype).contiguous()
        ctx.save_for_backward(q, k, v, lookback, out, lse, sinks)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, lookback, out, lse, sinks = ctx.saved_tensors
        grad, d_sinks = grad.contiguous(), None
        grads = document_attention_backward(grad, q, k, v, lookback, out, lse, ctx.scale)
        if ctx.needs_input_grad[3]:
            shares = (sinks[:, None] - lse).exp()
            d_sinks = -(shares * (grad.to(lse.dtype) * out).sum(3).mT).sum((0, 2)).to(sinks.dtype)
        return *grads, d_sinks, None, None


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, lookback: Tensor, scale: float, sinks: Tensor | None = None
) -> Tensor:
    q, k, v = (t.transpose(1, 2).contiguous() for t in (q, k, v))
    if sinks is None:
        out, _ = document_attention(q, k, v, lookback, scale)
    else:
        out = _WithSinks.apply(q, k, v, sinks, lookback, scale)
    return out.transpose(1, 2)


def _with_gradients(form: Callable[..., Tensor], grad: Tensor, *arguments: Any) -> list[Tensor]:
    """Attends with no window and with one, which a kernel may do in different ways."""
    inputs = [t.detach().requires_grad_() for t in arguments[:3]]
    (lookback, scale, sinks), results = arguments[3:], []
    for limit in (lookback, lookback.clamp(max=99)):
        out = form(*inputs, limit, scale, sinks=sinks)
        results += [out.detach(), *torch.autograd.grad((out * grad).sum(), inputs)]
    return results


class _AttentionKernel(Kernel):
    def check(self, device: torch.device) -> None:
        """Runs on a new thread, outside the caller's autocast, no_grad and checkpointing."""

        def on_device() -> None:
            with torch.accelerator.device_index(device.index):
                Kernel.check(self, device)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(on_device).result()


@cache
def attention_kernel(form: str, dtype: torch.dtype, size: int, has_sinks: bool = False) -> Kernel:
    """Each form, type and head size runs other code, so each has its own check."""

    def example(device: torch.device) -> tuple[Any, ...]:
        generator = torch.Generator().manual_seed(0)
        tensors = (torch.randn(2, heads, 208, size, generator=generator) for heads in (2, 2, 1, 1))
        documents = torch.cat([torch.arange(length) for length in (30, 1, 170, 7)])
        lookback = torch.stack([documents, torch.arange(208)])
        sinks = torch.tensor([1.0, 4.0]).to(device, dtype) if has_sinks else None
        return *(t.to(device, dtype) for t in tensors), lookback.to(device), size**-0.5, sinks

    plain, fused = (partial(_with_gradients, each) for each in (plain_attention, fused_attention))
    return _AttentionKernel("document attention", plain, fused, example, tolerance=5e-2)


@compile_time_constant
def _passes_check(
    device: torch.device, form: str, dtype: torch.dtype, size: int, has_sinks: bool
) -> bool:
    if is_faking():
        return True
    kernel = attention_kernel(form, dtype, size, True) if has_sinks else None
    return (kernel or attention_kernel(form, dtype, size)).is_right(device)


def _takes_fused(q: Tensor, has_sinks: bool) -> bool:
    form, size = spec(q.device).attention, int(q.shape[3])
    if form == "cpu":
        return True
    if form not in _FORMS or q.dtype not in _HALF or (form == "varlen" and size % 8):
        return False
    return _passes_check(q.device, form, q.dtype, size, has_sinks)


def _busy_share(tasks: int) -> float:
    threads = torch.get_num_threads()
    return tasks / (tasks + -tasks % threads)


@compile_time_constant
def _keeps_threads_busy(query_heads: int, key_heads: int) -> bool:
    """A CPU's backward pass gives each key head of each row to one thread."""
    return _busy_share(key_heads) > 0.9 * _busy_share(query_heads)


def _takes_fewer_key_heads(q: Tensor, k: Tensor) -> bool:
    device = spec(q.device)
    if device.asynchronous:
        # Of torch's other GPU kernels, only one that is quadratic in memory takes them.
        return device.flash_attention and q.dtype in _HALF
    return _keeps_threads_busy(len(q) * q.shape[1], len(k) * k.shape[1])


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lookback: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes [rows, heads, length, head size]. A `lookback` is [rows or 1, length]."""
    q, k, v = to_autocast(q), to_autocast(k), to_autocast(v)
    usual_heads = q.shape[3] == v.shape[3] <= _LARGEST_FUSED_HEAD
    if lookback is None and (sinks is not None or spec(q.device).attention == "scores"):
        lookback = torch.arange(q.shape[2], device=q.device)[None]
    if lookback is None:
        if not (usual_heads and _takes_fewer_key_heads(q, k)):
            k, v = _repeat_heads(q, k, v)
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, None, dropout, is_causal=True, scale=scale, enable_gqa=grouped
        )
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if usual_heads and not dropout and _takes_fused(q, sinks is not None):
        return fused_attention(q, k, v, lookback, scale, sinks)
    return plain_attention(q, k, v, lookback, scale, dropout, sinks)
