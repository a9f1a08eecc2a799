"""The head's elementwise passes: from a chunk of logits to its gradient, and the final scaling."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.contracts import IGNORE
from fsdp_trainer.kernels.base import Cost, operator
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.pieces import Number, Split
from fsdp_trainer.runtime.device_spec import spec


def _example(device: torch.device) -> tuple[Any, ...]:
    (logits,) = example_values(device, 1, 24, 8200)
    logits[:, -3:] = 0
    targets = torch.arange(24, device=device) * 356
    return logits * 4, targets.where(targets % 5 > 0, IGNORE), 8197, 0.8, 20.0, True


def _cost(logits: Tensor, *rest: Any) -> Cost:
    with_grad = rest[-1]
    return Cost(2, logits.nbytes * (1 + with_grad), scratch=12 * len(logits))


def _scores(
    logits: Tensor, vocabulary: int | None, scale: Number, cap: Number | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the columns' numbers, and the model's logits without and with padding at -inf."""
    columns = torch.arange(logits.shape[1], device=logits.device, dtype=torch.float32)
    mapped = logits.float() * scale
    mapped = mapped if cap is None else torch.tanh(mapped / cap) * cap
    scores = mapped if vocabulary is None else mapped.where(columns < vocabulary, -torch.inf)
    return columns, mapped, scores


def _exponentials(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's highest score, the exponentials of the scores less that, and their sum."""
    top = scores.amax(1, keepdim=True)
    # A CPU's exp2 takes half the time of its exp. A named constant would become an input.
    shares = (scores - top).mul_(1.4426950408889634).exp2_()
    return top, shares, shares.sum(1, keepdim=True)


def _cross_entropy(
    scores: Tensor, columns: Tensor, wanted: Tensor, with_grad: bool
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss, and `with_grad` its gradient."""
    top, shares, total = _exponentials(scores)
    # Not a gather, which would keep the gradient out of this kernel, nor bools, which a CPU takes
    # one by one.
    hit = (columns - wanted.float()).eq_(0)
    picked = scores.clamp(min=-3e38).mul_(hit).sum(1, keepdim=True)
    grad = shares.mul_(1 / total).sub_(hit) if with_grad else shares
    return top - picked + total.log(), grad


def _write_gradient(
    logits: Tensor, grad: Tensor, mapped: Tensor, cap: Number | None, factors: Tensor
) -> None:
    if cap is not None:
        grad.mul_(1 - (mapped / cap).square())
    logits.copy_(grad.mul_(factors))


@fusable(
    split=Split(["logits", "targets"], summed=True),
    example=_example,
    cost=_cost,
    mutates=["logits"],
    fake=lambda logits, *_: logits.new_empty((), dtype=torch.float32),
)
def chunk_loss(
    logits: Tensor,
    targets: Tensor,
    vocabulary: int | None,
    scale: Number,
    cap: Number | None,
    with_grad: bool,
) -> Tensor:
    """Returns the summed loss. `with_grad` overwrites `logits` with its gradient.

    Columns from `vocabulary` on are padding, which holds zeros and keeps them.
    """
    wanted = targets.unsqueeze(1)
    columns, mapped, scores = _scores(logits, vocabulary, scale, cap)
    losses, grad = _cross_entropy(scores, columns, wanted, with_grad)
    if with_grad:
        _write_gradient(logits, grad, mapped, cap, torch.where(wanted != IGNORE, scale, 0.0))
    return torch.where(wanted != IGNORE, losses, 0.0).sum()


def _each_row(logits: Tensor) -> Tensor:
    return logits.new_empty(len(logits), dtype=torch.float32)


def _log_probs_example(device: torch.device) -> tuple[Any, ...]:
    logits, targets, *rest = _example(device)
    return logits, targets, torch.linspace(-1, 2, len(logits), device=device), *rest


@fusable(
    split=Split(["logits", "targets", "weights"]),
    example=_log_probs_example,
    cost=lambda logits, *rest: Cost(1, logits.nbytes * (1 + rest[-1])),
    mutates=["logits"],
    fake=lambda logits, *_: _each_row(logits),
)
def chunk_log_probs(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    vocabulary: int | None,
    scale: Number,
    cap: Number | None,
    with_grad: bool,
) -> Tensor:
    """Returns each target's log-probability, or 0 where there is none.

    `with_grad` overwrites `logits` with the gradient of their sum by `weights`.
    """
    wanted = targets.unsqueeze(1)
    columns, mapped, scores = _scores(logits, vocabulary, scale, cap)
    losses, grad = _cross_entropy(scores, columns, wanted, with_grad)
    if with_grad:
        factors = torch.where(wanted != IGNORE, -scale * weights.unsqueeze(1), 0.0)
        _write_gradient(logits, grad, mapped, cap, factors)
    return torch.where(wanted != IGNORE, -losses, 0.0).squeeze(1)


def _divergence_example(device: torch.device) -> tuple[Any, ...]:
    logits, targets, vocabulary, scale, cap, with_grad = _example(device)
    teacher = logits.roll(1, 0) + logits
    return logits, teacher, targets, vocabulary, 8190, scale, cap, 0.6, 15.0, 1.7, 0.3, with_grad


def _divergence_cost(logits: Tensor, teacher: Tensor, *rest: Any) -> Cost:
    """The compiler gives the gradient a buffer before it overwrites the logits."""
    written = logits.nbytes if rest[-1] else 0
    return Cost(1, logits.nbytes + teacher.nbytes + written, scratch=written)


@fusable(
    split=Split(["logits", "teacher", "targets"]),
    example=_divergence_example,
    cost=_divergence_cost,
    mutates=["logits"],
    fake=lambda logits, *_: (_each_row(logits), _each_row(logits)),
    is_long=True,
)
def chunk_divergence(
    logits: Tensor,
    teacher: Tensor,
    targets: Tensor,
    vocabulary: int | None,
    teacher_vocabulary: int | None,
    scale: Number,
    cap: Number | None,
    teacher_scale: Number,
    teacher_cap: Number | None,
    temperature: Number,
    label_weight: Number,
    with_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Returns each row's KL(teacher ‖ student) at the temperature T, and its cross-entropy.

    `with_grad` overwrites `logits` with the gradient of (1 - w)·T²·KL + w·cross-entropy. The
    teacher's logits have the same shape, and no more columns that are not padding.
    """
    wanted = targets.unsqueeze(1)
    columns, mapped, scores = _scores(logits, vocabulary, scale, cap)
    _, taught, teacher_scores = _scores(teacher, teacher_vocabulary, teacher_scale, teacher_cap)
    losses, grad = _cross_entropy(scores, columns, wanted, with_grad)
    top, shares, total = _exponentials(scores / temperature)
    teacher_top, teacher_shares, teacher_total = _exponentials(teacher_scores / temperature)
    teacher_shares.mul_(1 / teacher_total)
    gap = (taught - mapped).mul_(teacher_shares).sum(1, keepdim=True) / temperature
    kl = gap + (top - teacher_top) + (total / teacher_total).log()
    if with_grad:
        soft = shares.mul_(1 / total).sub_(teacher_shares).mul_((1 - label_weight) * temperature)
        grad.mul_(label_weight).add_(soft)
        _write_gradient(logits, grad, mapped, cap, torch.where(wanted != IGNORE, scale, 0.0))
    counted = targets != IGNORE
    return kl.squeeze(1).where(counted, 0.0), losses.squeeze(1).where(counted, 0.0)


def _scaled_at_once(out: Tensor) -> int:
    """A CPU converts a tensor of another type before it multiplies, so it takes pieces."""
    device = spec(out.device)
    return max(1, out.numel()) if device.asynchronous else device.piece


def _scale_cost(out: Tensor, grad: Tensor | None, scale: Tensor) -> Cost:
    source, size = out if grad is None else grad, _scaled_at_once(out)
    narrow = 0 if spec(out.device).asynchronous else sum(t.itemsize < 4 for t in (source, out))
    scratch = 4 * narrow * min(size, out.numel())
    return Cost(-(-out.numel() // size), out.nbytes + source.nbytes, scratch=scratch)


@operator(fake=lambda *_: None, cost=_scale_cost, mutates=["out"])
def scale_gradient(out: Tensor, grad: Tensor | None, scale: Tensor) -> None:
    """Writes `grad * scale` to `out`, or with no `grad` scales `out` in place, computing in fp32.

    A 16-bit product would first round the scale, which biases every gradient alike.
    """
    source, size = out if grad is None else grad, _scaled_at_once(out)
    for target, piece in zip(out.view(-1).split(size), source.view(-1).split(size), strict=True):
        torch.mul(piece, scale.view(1), out=target)  # A 0-d scale would not promote the type.
