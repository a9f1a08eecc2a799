"""The loss's elementwise passes: from a chunk of logits to its gradient, and the final scaling."""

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
    columns = torch.arange(logits.shape[1], device=logits.device, dtype=torch.float32)
    wanted, mapped = targets.unsqueeze(1), logits.float() * scale
    mapped = mapped if cap is None else torch.tanh(mapped / cap) * cap
    scores = mapped if vocabulary is None else mapped.where(columns < vocabulary, -torch.inf)
    top = scores.amax(1, keepdim=True)
    # A CPU's exp2 takes half the time of its exp. A named constant would become an input.
    shares = (scores - top).mul_(1.4426950408889634).exp2_()
    total = shares.sum(1, keepdim=True)
    # Not a gather, which would keep the gradient out of this kernel, nor bools, which a CPU takes
    # one by one.
    hit = (columns - wanted.float()).eq_(0)
    picked = scores.clamp(min=-3e38).mul_(hit).sum(1, keepdim=True)
    if with_grad:
        grad = shares.mul_(1 / total).sub_(hit)
        if cap is not None:
            grad.mul_(1 - (mapped / cap).square())
        logits.copy_(grad.mul_(torch.where(wanted != IGNORE, scale, 0.0)))
    return torch.where(wanted != IGNORE, top - picked + total.log(), 0.0).sum()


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
