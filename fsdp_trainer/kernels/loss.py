"""The head and the loss in one, so that tokens x vocabulary logits never exist.

Tokens are scored a chunk at a time, and each chunk's gradient is taken at once, while its logits
are still there. That costs the same three matrix products as the plain way.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fsdp_trainer.contracts import IGNORE
from fsdp_trainer.kernels.cross_entropy import chunk_loss, scale_gradient
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.runtime.private.torch import is_faking
from fsdp_trainer.tensors import compute_dtype

_MAX_CHUNK_ROWS = 2048
_ROW_MULTIPLE = 64
# Chunks whose weight gradients may be summed in this type. fp16 could overflow.
_CHUNKS_PER_SUM = {torch.bfloat16: 16, torch.float16: 1}


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its head's output: scale it, then apply a soft cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1.0 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def _chunk_rows(hidden: Tensor, vocabulary: int) -> int:
    """As few chunks as the budget allows, of about equal size."""
    budget = spec(hidden.device).loss_chunk_bytes
    most = min(_MAX_CHUNK_ROWS, max(1, budget // (vocabulary * hidden.itemsize)))
    most = most - most % _ROW_MULTIPLE or most
    chunks = max(1, -(-len(hidden) // most))
    rows = max(1, -(-len(hidden) // chunks))
    return min(most, rows + -rows % _ROW_MULTIPLE)


def _aligned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts it, and pads it with rows of zeros to the size that the device multiplies fastest."""
    missing = -len(weight) % spec(weight.device).head_multiple
    if not missing or dtype == torch.float32:
        return weight.to(dtype)
    padded = weight.new_empty(len(weight) + missing, *weight.shape[1:], dtype=dtype)
    padded[: len(weight)].copy_(weight)
    padded[len(weight) :].zero_()
    return padded


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        added: Tensor | None,
        columns: Tensor,
        targets: Tensor,
        shape: LogitMap,
        rows: int,
        training: bool,
    ) -> Tensor:
        needs = [training and needed for needed in ctx.needs_input_grad[:4]]
        matrix, vocabulary = _aligned(weight, hidden.dtype), len(weight)
        offsets = None if bias is None else _aligned(bias, hidden.dtype)
        unpadded = vocabulary if vocabulary < len(matrix) else None
        starts = range(0, len(hidden), rows)
        per_sum = _CHUNKS_PER_SUM.get(hidden.dtype, len(starts))

        total = hidden.new_zeros((), dtype=torch.float32)
        buffer = hidden.new_empty(min(rows, len(hidden)), len(matrix))
        d_hidden = torch.empty_like(hidden) if needs[0] else None
        # The first chunk overwrites it, so it needs zeros only if there is none.
        allocate = matrix.new_empty if starts else matrix.new_zeros
        d_weight = allocate(matrix.shape) if needs[1] else None
        d_bias = total.new_zeros(len(matrix)) if needs[2] else None
        d_added = hidden.new_empty(len(hidden), len(columns)) if needs[3] else None
        wide = total.new_zeros(matrix.shape) if needs[1] and len(starts) > per_sum else None
        for number, start in enumerate(starts):
            x, wanted = hidden[start : start + rows], targets[start : start + rows]
            if offsets is None:
                logits = torch.mm(x, matrix.T, out=buffer[: len(x)])
            else:
                logits = torch.addmm(offsets, x, matrix.T, out=buffer[: len(x)])
            if added is not None:
                logits.index_add_(1, columns, added[start : start + rows])
            total += chunk_loss(logits, wanted, unpadded, shape.scale, shape.cap, any(needs))
            if d_hidden is not None:
                torch.mm(logits, matrix, out=d_hidden[start : start + rows])
            if d_added is not None:
                torch.index_select(logits, 1, columns, out=d_added[start : start + rows])
            if d_bias is not None:
                d_bias += x.new_ones(len(x)) @ logits
            if d_weight is not None:
                d_weight.addmm_(logits.T, x, beta=1 if number % per_sum else 0)
                if wide is not None and ((number + 1) % per_sum == 0 or start == starts[-1]):
                    wide += d_weight
        # Not save_for_backward: these are scaled in place and handed on, to spare a copy.
        ctx.grads = (d_hidden, d_weight if wide is None else wide, d_bias, d_added)
        ctx.dtypes = (hidden.dtype, weight.dtype, torch.float32, hidden.dtype)
        for grad in ctx.grads[1:3]:
            if grad is not None:  # Not a slice, to which autograd would not add in place.
                grad.resize_(vocabulary, *grad.shape[1:])
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = list(ctx.grads), None
        for at, (grad, dtype) in enumerate(zip(grads, ctx.dtypes, strict=True)):
            if grad is not None:
                # Cast in the same pass, which autograd would otherwise do in another.
                grads[at] = grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype)
                scale_gradient(grads[at], None if grad.dtype == dtype else grad, scale)
        return (*grads, None, None, None, None, None)


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    shape: LogitMap = LogitMap(),
    extra: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Returns the cross-entropy of `shape(hidden @ weight.T + bias)`, summed over targets, in fp32.

    `extra` holds some distinct token ids, and for each position what is added to their logits.
    """
    hidden = hidden.to(compute_dtype(weight)).reshape(-1, hidden.shape[-1]).contiguous()
    targets = targets.reshape(-1).contiguous()
    rows = _chunk_rows(hidden, len(weight))
    columns, added = extra or (targets[:0], None)
    added = None if added is None else added.to(hidden.dtype).reshape(-1, len(columns))
    # Finding the counted rows would wait for a GPU. A trace has no values, and counts them all.
    if not (spec(targets.device).asynchronous or is_faking() or targets.is_meta):
        counted = (targets != IGNORE).nonzero().squeeze(1)
        if len(counted) < len(targets):
            hidden, targets = hidden.index_select(0, counted), targets[counted]
            added = None if added is None else added.index_select(0, counted)
    with torch.autocast(hidden.device.type, enabled=False):
        loss: Tensor = _FusedLoss.apply(
            hidden, weight, bias, added, columns, targets, shape, rows, torch.is_grad_enabled()
        )
    return loss


def logits_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns the same sum, for a model that makes whole logits."""
    return nn.functional.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORE, reduction="sum"
    )
