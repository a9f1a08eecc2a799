"""The loss's elementwise passes: from a chunk of logits to its gradient, and the final scaling."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsdp_trainer import hardware
from fsdp_trainer.contracts import IGNORE
from fsdp_trainer.kernels.base import Cost, operator
from fsdp_trainer.kernels.compiled import example_values, fusable

CPU_TILE = 1 << 20
"""Elements that a plain form widens at a time: few enough to stay in cache."""
GPU_TILE = 1 << 24


def map_logits(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = logits if scale == 1.0 else logits * scale
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _tile_rows(logits: Tensor) -> int:
    tile = GPU_TILE if hardware.gpu(logits.device) else CPU_TILE
    return max(1, min(len(logits), tile // logits.shape[1]))


def _fused(
    logits: Tensor,
    targets: Tensor,
    vocabulary: int | None,
    scale: Tensor,
    cap: Tensor | None,
    with_grad: bool,
) -> Tensor:
    columns = torch.arange(logits.shape[1], device=logits.device, dtype=torch.int32)
    wanted, mapped = targets.unsqueeze(1).int(), logits.float() * scale
    mapped = mapped if cap is None else torch.tanh(mapped / cap) * cap
    scores = mapped if vocabulary is None else mapped.where(columns < vocabulary, -torch.inf)
    top = scores.amax(1, keepdim=True)
    log_sum = (scores - top).exp().sum(1, keepdim=True).log()
    # Not a gather, which would keep the gradient out of this kernel.
    picked = scores.where(columns == wanted, -torch.inf).amax(1, keepdim=True)
    if with_grad:
        grad = (scores - top - log_sum).exp() - (columns == wanted).float()
        if cap is not None:
            grad = grad * (1 - (mapped / cap).square())
        logits.copy_(grad * torch.where(wanted != IGNORE, scale, 0.0))
    return torch.where(wanted != IGNORE, top - picked + log_sum, 0.0).sum()


def _example(device: torch.device) -> tuple[Any, ...]:
    (logits,) = example_values(device, 1, 24, 8200)
    logits[:, -3:] = 0
    targets = torch.arange(24, device=device) * 356
    return logits * 4, targets.where(targets % 5 > 0, IGNORE), 8197, 0.8, 20.0, True


def _cost(
    fused: bool,
    logits: Tensor,
    targets: Tensor,
    vocabulary: int | None,
    scale: float,
    cap: float | None,
    with_grad: bool,
) -> Cost:
    if fused:
        return Cost(2, logits.nbytes * (1 + with_grad), scratch=12 * len(logits))
    rows, narrow, capped = _tile_rows(logits), logits.dtype != torch.float32, cap is not None
    copied = narrow or not with_grad
    mapping = (scale != 1.0) + 3 * capped
    launches = 15 + copied + mapping + with_grad * (5 + narrow + 3 * capped)
    passes = 4 + 2 * mapping + with_grad * (2 + 9 * capped)
    traffic = 4 * passes + (4 + logits.itemsize) * (copied + (narrow and with_grad))
    scratch = 4 * rows * logits.shape[1] * (copied + (capped and with_grad))
    return Cost(launches * -(-len(logits) // rows), traffic * logits.numel(), scratch=scratch)


@fusable(
    _fused,
    example=_example,
    cost=_cost,
    mutates=["logits"],
    fake=lambda logits, *_: logits.new_empty((), dtype=torch.float32),
)
def chunk_loss(
    logits: Tensor,
    targets: Tensor,
    vocabulary: int | None,
    scale: float,
    cap: float | None,
    with_grad: bool,
) -> Tensor:
    """The summed loss. `with_grad` overwrites `logits` with its gradient.

    Columns from `vocabulary` on are padding, which holds zeros and keeps them.
    """
    rows, logits = _tile_rows(logits), logits[:, :vocabulary]
    total = logits.new_zeros((), dtype=torch.float32)
    in_place = with_grad and logits.dtype == torch.float32
    buffer = None if in_place else total.new_empty(rows, logits.shape[1])
    slopes = total.new_empty(rows, logits.shape[1]) if with_grad and cap is not None else None
    for tile, wanted in zip(logits.split(rows), targets.unsqueeze(1).split(rows), strict=True):
        scores = tile if buffer is None else buffer[: len(tile)].copy_(tile)
        if scale != 1.0:
            scores *= scale
        if cap is not None:
            scores.div_(cap).tanh_()
            if slopes is not None:
                torch.square(scores, out=slopes[: len(tile)]).neg_().add_(1)
            scores *= cap
        index, counted = wanted.clamp(min=0), wanted != IGNORE
        margin = scores.amax(1, keepdim=True) - scores.gather(1, index)
        # One exponential serves both: the largest probability gives the sum, and cannot underflow.
        torch.softmax(scores, 1, out=scores)
        total += torch.where(counted, margin - scores.amax(1, keepdim=True).log(), 0.0).sum()
        if with_grad:
            scores.scatter_(1, index, scores.gather(1, index) - 1).mul_(counted * scale)
            if slopes is not None:
                scores *= slopes[: len(tile)]
            if not in_place:
                tile.copy_(scores)
    return total


def _in_tiles(out: Tensor, grad: Tensor | None) -> bool:
    """A CPU kernel would first convert a whole tensor of another type."""
    mixed = grad is not None or out.dtype != torch.float32
    return mixed and hardware.gpu(out.device) is None


def _scale_cost(out: Tensor, grad: Tensor | None, scale: Tensor) -> Cost:
    traffic, size = out.nbytes + (out if grad is None else grad).nbytes, out.numel()
    if not _in_tiles(out, grad):
        return Cost(1, traffic)
    return Cost(3 * -(-size // CPU_TILE), traffic + 16 * size, scratch=4 * min(size, CPU_TILE))


@operator(fake=lambda *_: None, cost=_scale_cost, mutates=["out"])
def scale_gradient(out: Tensor, grad: Tensor | None, scale: Tensor) -> None:
    """Write `grad * scale` to `out`, or with no `grad` scale `out` in place, computing in fp32.

    A 16-bit product would first round the scale, which biases every gradient alike.
    """
    source = out if grad is None else grad
    if not _in_tiles(out, grad):
        torch.mul(source, scale.view(1), out=out)  # A 0-d scale would not promote the type.
        return
    buffer = scale.new_empty(min(out.numel(), CPU_TILE))
    for to, tile in zip(out.view(-1).split(CPU_TILE), source.view(-1).split(CPU_TILE), strict=True):
        to.copy_(buffer[: len(tile)].copy_(tile).mul_(scale))
