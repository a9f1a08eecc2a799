"""The head and the loss in one, so that tokens x vocabulary logits never exist.

Tokens are scored a chunk at a time, and each chunk's gradient is taken at once, while its logits
are still there. That costs the same three matrix products as the plain way. Log-probabilities take
a fourth, since their gradient is not known until the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fsdp_trainer.contracts import IGNORE
from fsdp_trainer.kernels.cross_entropy import (
    chunk_divergence,
    chunk_log_probs,
    chunk_loss,
    scale_gradient,
)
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


class _Operands(NamedTuple):
    """What the logits are made of, with a row of `hidden` and `added` for each token."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    added: Tensor | None
    columns: Tensor

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)


class _Chunks:
    """Makes one chunk of logits after another, in one buffer."""

    def __init__(self, operands: _Operands, rows: int) -> None:
        self._operands, (hidden, weight, bias, *_) = operands, operands
        self.matrix = None if weight is None else _aligned(weight, hidden.dtype)
        self._offsets = None if bias is None else _aligned(bias, hidden.dtype)
        self.width = operands.vocabulary if self.matrix is None else len(self.matrix)
        self._buffer = hidden.new_empty(min(rows, len(hidden)), self.width)

    def __getitem__(self, at: slice) -> Tensor:
        operands = self._operands
        x = operands.hidden[at]
        if self.matrix is None:
            logits = self._buffer[: len(x)].copy_(x)
        elif self._offsets is None:
            logits = torch.mm(x, self.matrix.T, out=self._buffer[: len(x)])
        else:
            logits = torch.addmm(self._offsets, x, self.matrix.T, out=self._buffer[: len(x)])
        if operands.added is not None:
            logits.index_add_(1, operands.columns, operands.added[at])
        return logits


def _unpadded(vocabulary: int, logits: Tensor) -> int | None:
    return vocabulary if vocabulary < logits.shape[1] else None


_Visit = Callable[[Tensor, slice, bool], object]
"""Takes a chunk of logits and its tokens. If told to, it overwrites them with their gradient."""


def _scan(
    operands: _Operands, rows: int, needs: Sequence[bool], visit: _Visit
) -> list[Tensor | None]:
    """Visits every chunk, and returns the gradients of the first four operands, if needed."""
    hidden, chunks = operands.hidden, _Chunks(operands, rows)
    matrix, starts = chunks.matrix, range(0, len(hidden), rows)
    per_sum, shape = _CHUNKS_PER_SUM.get(hidden.dtype, len(starts)), (chunks.width, hidden.shape[1])
    d_hidden = torch.empty_like(hidden) if needs[0] else None
    # The first chunk overwrites it, so it needs zeros only if there is none.
    allocate = hidden.new_empty if starts else hidden.new_zeros
    d_weight = allocate(shape) if needs[1] else None
    d_bias = hidden.new_zeros(chunks.width, dtype=torch.float32) if needs[2] else None
    d_added = hidden.new_empty(len(hidden), len(operands.columns)) if needs[3] else None
    is_long = needs[1] and len(starts) > per_sum
    wide = hidden.new_zeros(shape, dtype=torch.float32) if is_long else None
    for number, start in enumerate(starts):
        at = slice(start, start + rows)
        x, logits = hidden[at], chunks[at]
        visit(logits, at, any(needs))
        if d_hidden is not None and matrix is None:
            d_hidden[at] = logits
        elif d_hidden is not None and matrix is not None:
            torch.mm(logits, matrix, out=d_hidden[at])
        if d_added is not None:
            torch.index_select(logits, 1, operands.columns, out=d_added[at])
        if d_bias is not None:
            d_bias += x.new_ones(len(x)) @ logits
        if d_weight is not None:
            d_weight.addmm_(logits.T, x, beta=1 if number % per_sum else 0)
            if wide is not None and ((number + 1) % per_sum == 0 or start == starts[-1]):
                wide += d_weight
    grads = [d_hidden, d_weight if wide is None else wide, d_bias, d_added]
    for grad in grads[1:3]:
        if grad is not None:  # Not a slice, to which autograd would not add in place.
            grad.resize_(operands.vocabulary, *grad.shape[1:])
    return grads


class _Summed(torch.autograd.Function):
    """Sums what `loss` returns for each chunk, with the gradient that it leaves there."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, (rows, training, loss) = _Operands(*arguments[:5]), arguments[5:]
        hidden, weight = operands[:2]
        total = hidden.new_zeros((), dtype=torch.float32)
        needs = [training and needed for needed in ctx.needs_input_grad[:4]]
        # Not save_for_backward: these are scaled in place and handed on, to spare a copy.
        ctx.grads = _scan(operands, rows, needs, lambda *chunk: total.add_(loss(*chunk)))
        ctx.dtypes = (hidden.dtype, getattr(weight, "dtype", None), torch.float32, hidden.dtype)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        for at, (grad, dtype) in enumerate(zip(grads, ctx.dtypes, strict=True)):
            if grad is not None:
                # Cast in the same pass, which autograd would otherwise do in another.
                grads[at] = grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype)
                scale_gradient(grads[at], None if grad.dtype == dtype else grad, scale)
        return (*grads, None, None, None, None)


def _log_probs_into(
    out: Tensor, targets: Tensor, weights: Tensor, vocabulary: int, shape: LogitMap
) -> _Visit:
    def visit(logits: Tensor, at: slice, with_grad: bool) -> None:
        unpadded = _unpadded(vocabulary, logits)
        out[at] = chunk_log_probs(
            logits, targets[at], weights[at], unpadded, shape.scale, shape.cap, with_grad
        )

    return visit


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, (targets, ctx.rows, ctx.shape) = _Operands(*arguments[:5]), arguments[5:]
        ctx.save_for_backward(*operands, targets)
        out, unused = (targets.new_zeros(len(targets), dtype=torch.float32) for _ in range(2))
        visit = _log_probs_into(out, targets, unused, operands.vocabulary, ctx.shape)
        _scan(operands, ctx.rows, [False] * 4, visit)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, targets = ctx.saved_tensors
        operands, unused = _Operands(*saved), torch.empty_like(grad)
        visit = _log_probs_into(unused, targets, grad.contiguous(), operands.vocabulary, ctx.shape)
        with torch.autocast(grad.device.type, enabled=False):
            grads = _scan(operands, ctx.rows, ctx.needs_input_grad[:4], visit)
        return (*grads, None, None, None, None)


@dataclass(frozen=True)
class Logits:
    """Stands for `shape(hidden @ weight.T + bias)`. Its methods make them a chunk at a time.

    It is good only during the head's call, since a sharded weight is gathered for that alone.
    """

    hidden: Tensor
    weight: Tensor | None
    """None for a model that makes whole logits, which are then `hidden`."""
    targets: Tensor
    bias: Tensor | None = None
    shape: LogitMap = LogitMap()
    extra: tuple[Tensor, Tensor] | None = None
    """Some distinct token ids, and for each position what is added to their logits."""

    def _counted(self) -> tuple[Tensor, Tensor | None]:
        """Returns the targets to score, and their flat places unless that is all of them."""
        targets = self.targets.reshape(-1).contiguous()
        # Finding the counted rows would wait for a GPU. A trace has no values, and counts them all.
        if spec(targets.device).asynchronous or is_faking() or targets.is_meta:
            return targets, None
        places = (targets != IGNORE).nonzero().squeeze(1)
        return (targets[places], places) if len(places) < len(targets) else (targets, None)

    def _operands(self, places: Tensor | None) -> tuple[_Operands, int]:
        """Returns them for those places, and the rows of a chunk."""
        dtype = self.hidden.dtype if self.weight is None else compute_dtype(self.weight)
        hidden = self.hidden.to(dtype).reshape(-1, self.hidden.shape[-1]).contiguous()
        columns, added = self.extra or (self.targets.new_empty(0), None)
        added = None if added is None else added.to(dtype).reshape(-1, len(columns))
        operands = _Operands(hidden, self.weight, self.bias, added, columns)
        rows = _chunk_rows(hidden, operands.vocabulary)
        if places is None:
            return operands, rows
        added = None if added is None else added.index_select(0, places)
        return operands._replace(hidden=hidden.index_select(0, places), added=added), rows

    def cross_entropy(self) -> Tensor:
        """Returns it summed over the targets, in fp32."""
        if self.weight is None:
            logits, targets = self.hidden.flatten(0, -2).float(), self.targets.flatten()
            return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
        targets, places = self._counted()
        (operands, rows), shape = self._operands(places), self.shape

        def loss(logits: Tensor, at: slice, with_grad: bool) -> Any:
            unpadded = _unpadded(operands.vocabulary, logits)
            return chunk_loss(logits, targets[at], unpadded, shape.scale, shape.cap, with_grad)

        with torch.autocast(targets.device.type, enabled=False):
            total: Tensor = _Summed.apply(*operands, rows, torch.is_grad_enabled(), loss)
        return total

    def log_probs(self) -> Tensor:
        """Returns each target's log-probability in fp32, and 0 where there is no target."""
        targets, places = self._counted()
        operands, rows = self._operands(places)
        with torch.autocast(targets.device.type, enabled=False):
            values: Tensor = _LogProbs.apply(*operands, targets, rows, self.shape)
        if places is not None:
            values = values.new_zeros(self.targets.numel()).index_copy(0, places, values)
        return values.view(self.targets.shape)

    @torch.no_grad()
    def ranked(self, places: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of a token at each flat place, and the most likely token
        there. A place may repeat.
        """
        operands, rows = self._operands(places)
        log_probs, unused = (tokens.new_zeros(len(tokens), dtype=torch.float32) for _ in range(2))
        score = _log_probs_into(log_probs, tokens, unused, operands.vocabulary, self.shape)
        most_likely = torch.empty_like(tokens)

        def visit(logits: Tensor, at: slice, with_grad: bool) -> None:
            most_likely[at] = self.shape(logits[:, : operands.vocabulary]).argmax(1)
            score(logits, at, with_grad)

        with torch.autocast(tokens.device.type, enabled=False):
            _scan(operands, rows, [False] * 4, visit)
        return log_probs, most_likely

    def distillation(
        self, teacher: Logits, temperature: float = 1.0, label_weight: float = 0.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns (1 - w)·T²·KL + w·cross-entropy, and with no gradient the KL and the
        cross-entropy, each summed over the targets.

        The teacher's softmax is over the ids that both vocabularies have.
        """
        targets, places = self._counted()
        (operands, rows), (theirs, _) = self._operands(places), teacher._operands(places)
        rows = -(-rows // 2)  # Two chunks share the budget.
        shared, shapes = min(operands.vocabulary, theirs.vocabulary), (self.shape, teacher.shape)
        maps = [value for shape in shapes for value in (shape.scale, shape.cap)]
        sums = targets.new_zeros(2, dtype=torch.float32)
        with torch.no_grad():
            teacher_chunks = _Chunks(theirs, rows)

        def loss(logits: Tensor, at: slice, with_grad: bool) -> Tensor:
            taught = teacher_chunks[at]
            if missing := logits.shape[1] - taught.shape[1]:
                taught = F.pad(taught, (0, missing))
            sizes = _unpadded(operands.vocabulary, logits), _unpadded(shared, logits)
            each_row = chunk_divergence(
                logits, taught, targets[at], *sizes, *maps, temperature, label_weight, with_grad
            )
            both = torch.stack(each_row).sum(1)
            sums.add_(both)
            return (1 - label_weight) * temperature**2 * both[0] + label_weight * both[1]

        with torch.autocast(targets.device.type, enabled=False):
            total: Tensor = _Summed.apply(*operands, rows, torch.is_grad_enabled(), loss)
        return total, sums[0], sums[1]
