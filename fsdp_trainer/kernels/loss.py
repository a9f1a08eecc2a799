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
from fsdp_trainer.tensors import compute_dtype

CHUNK_BYTES = 128 << 20
_MAX_CHUNK_ROWS = 2048
# The fp32 softmax goes in tiles that stay in a CPU's cache; a GPU prefers fewer launches.
_TILE_ELEMENTS = {"cpu": 1 << 20}
# Chunks whose weight gradients may be summed in this type. fp16 could overflow.
_CHUNKS_PER_SUM = {torch.bfloat16: 16, torch.float16: 1}
_ALIGNMENT = 8


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its head's output: scale it, then bound it softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def _score(logits: Tensor, targets: Tensor, shape: LogitMap, with_grad: bool) -> Tensor:
    """The summed loss. `with_grad` overwrites `logits` with the gradient for counted rows."""
    total = logits.new_zeros((), dtype=torch.float32)
    rows = max(1, _TILE_ELEMENTS.get(logits.device.type, 1 << 25) // logits.shape[1])
    size = (min(rows, len(logits)), logits.shape[1])
    wide = None if logits.dtype == torch.float32 else total.new_empty(size)
    scores = total.new_empty(size)
    for tile, wanted in zip(logits.split(rows), targets.split(rows), strict=True):
        index = wanted.clamp(min=0).unsqueeze(1)
        mapped = shape(tile if wide is None else wide[: len(tile)].copy_(tile))
        log_p = torch.log_softmax(mapped, -1, out=scores[: len(tile)])
        picked = log_p.gather(1, index)
        total -= torch.where(wanted != IGNORE, picked.squeeze(1), 0.0).sum()
        if with_grad:
            grad = log_p.exp_().scatter_(1, index, picked.expm1())
            if shape.cap is not None:
                grad *= 1 - (mapped / shape.cap).square_()
            tile.copy_(grad if shape.scale == 1.0 else grad.mul_(shape.scale))
    return total


def _aligned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Padded with rows of zeros, since GPUs' fastest 16-bit products need sizes that 8 divides."""
    missing = -len(weight) % _ALIGNMENT
    if not missing or dtype == torch.float32:
        return weight.to(dtype)
    matrix = weight.new_empty(len(weight) + missing, weight.shape[1], dtype=dtype)
    matrix[: len(weight)], matrix[len(weight) :] = weight, 0
    return matrix


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shape: LogitMap,
        training: bool,
    ) -> Tensor:
        needs = [training and needed for needed in ctx.needs_input_grad[:3]]
        matrix, vocabulary = _aligned(weight, hidden.dtype), len(weight)
        rows = min(_MAX_CHUNK_ROWS, max(1, CHUNK_BYTES // (vocabulary * hidden.element_size())))
        rows = rows - rows % 64 or rows
        starts = range(0, len(hidden), rows)
        per_sum = _CHUNKS_PER_SUM.get(hidden.dtype, len(starts))

        total = hidden.new_zeros((), dtype=torch.float32)
        buffer = hidden.new_empty(min(rows, len(hidden)), len(matrix))
        d_hidden = torch.empty_like(hidden) if needs[0] else None
        # The first chunk overwrites it, so it needs zeros only if there is none.
        allocate = matrix.new_empty if starts else matrix.new_zeros
        d_weight = allocate(matrix.shape) if needs[1] else None
        d_bias = total.new_zeros(len(matrix)) if needs[2] else None
        wide = total.new_zeros(matrix.shape) if needs[1] and len(starts) > per_sum else None
        for number, start in enumerate(starts):
            x, wanted = hidden[start : start + rows], targets[start : start + rows]
            logits = torch.mm(x, matrix.T, out=buffer[: len(x)])
            if bias is not None:
                logits[:, :vocabulary] += bias
            total += _score(logits[:, :vocabulary], wanted, shape, any(needs))
            # Ignored rows are masked on the narrow side of each product, where it is cheap.
            counted = (wanted != IGNORE).unsqueeze(1).to(x.dtype)
            if d_hidden is not None:
                torch.mm(logits, matrix, out=d_hidden[start : start + rows]).mul_(counted)
            if d_bias is not None:
                d_bias += (counted.T @ logits).squeeze(0)
            if d_weight is not None:
                d_weight.addmm_(logits.T, x * counted, beta=1 if number % per_sum else 0)
                if wide is not None and ((number + 1) % per_sum == 0 or start == starts[-1]):
                    wide += d_weight
        # Not save_for_backward: these are scaled in place and handed on, to spare a copy.
        ctx.grads = (d_hidden, d_weight if wide is None else wide, d_bias)
        for grad in ctx.grads[1:]:
            if grad is not None:  # Not a slice, to which autograd would not add in place.
                grad.resize_(vocabulary, *grad.shape[1:])
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return (*(g if g is None else _scaled(g, scale) for g in grads), None, None, None)


def _scaled(grad: Tensor, scale: Tensor) -> Tensor:
    if grad.dtype == torch.float32:
        return grad.mul_(scale)
    # A 16-bit product would first round the scale, which biases every gradient alike.
    for piece in grad.view(-1).split(_TILE_ELEMENTS.get(grad.device.type, 1 << 25)):
        piece.copy_(piece.float().mul_(scale))
    return grad


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    shape: LogitMap = LogitMap(),
) -> Tensor:
    """Cross-entropy of `shape(hidden @ weight.T + bias)`, summed over targets, in fp32."""
    hidden = hidden.to(compute_dtype(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        loss: Tensor = _FusedLoss.apply(
            hidden.reshape(-1, hidden.shape[-1]).contiguous(),
            weight,
            bias,
            targets.reshape(-1),
            shape,
            torch.is_grad_enabled(),
        )
    return loss


def logits_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The same sum, for a model that insists on making whole logits."""
    return nn.functional.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORE, reduction="sum"
    )
