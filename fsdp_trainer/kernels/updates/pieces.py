"""What the plain updates share: a loop over bounded fp32 pieces, its cost, and example arguments.

A piece that was not changed rounds back to itself, so a skipped step needs no branch on the host.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fsdp_trainer import hardware
from fsdp_trainer.kernels.base import Cost
from fsdp_trainer.kernels.updates.rounding import PERIOD, noise_table, round_into

CPU_PIECE = 15 << 14
"""Elements: a handful of fp32 copies stay in cache, and each is under the 1 MiB from which the
allocator maps fresh pages."""
GPU_PIECE = 1 << 23
"""Elements: large enough for a kernel to outlast its launch."""
EXAMPLE_SIZE = 2 * PERIOD + 1001
# torch's multi-tensor kernels take at most this much in a launch.
_TENSORS_PER_LAUNCH, _ELEMENTS_PER_LAUNCH = 36, 320 << 16


def piece_rows(tensor: Tensor) -> int:
    limit = GPU_PIECE if hardware.gpu(tensor.device) else CPU_PIECE
    return max(1, min(len(tensor), limit // max(1, math.prod(tensor.shape[1:]))))


def in_pieces(
    changed: Sequence[Tensor],
    read: Sequence[Tensor],
    noise: Tensor | None = None,
    offsets: Sequence[int] = (),
) -> Iterator[tuple[slice, list[Tensor]]]:
    """Whole rows of tensors of one shape, in fp32: which rows, and each tensor's part.

    What the caller does to a part of `changed` is kept, and is rounded if the tensor is bf16.
    The parts of `read` are copies, which the caller may overwrite.
    """
    tensors = [*changed, *read]
    rows, row = piece_rows(tensors[0]), tensors[0].shape[1:]
    # Reused from piece to piece, since fresh memory costs page faults.
    buffers = [
        None
        if at < len(changed) and tensor.dtype == torch.float32
        else tensor.new_empty(rows, *row, dtype=torch.float32)
        for at, tensor in enumerate(tensors)
    ]
    for start in range(0, len(tensors[0]), rows):
        stored = [tensor[start : start + rows] for tensor in tensors]
        parts = [
            part if buffer is None else buffer[: len(part)].copy_(part)
            for part, buffer in zip(stored, buffers, strict=True)
        ]
        yield slice(start, start + rows), parts
        for out, values, offset in zip(stored[: len(changed)], parts, offsets, strict=False):
            if noise is not None and out is not values:
                round_into(out.view(-1), values.view(-1), noise, offset + start * math.prod(row))


def update_cost(
    fused: bool,
    changed: Sequence[Tensor],
    read: Sequence[Tensor],
    *,
    launches: int,
    passes: float,
    buffers: float = 0,
) -> Cost:
    """Of one fused pass over these tensors, or of a loop over `in_pieces`.

    The keywords describe the loop's body: its launches, the fp32 pieces that it reads or writes,
    and those that it allocates.
    """
    if fused:
        return Cost(1, 2 * sum(t.nbytes for t in changed) + sum(t.nbytes for t in read))
    first = [*changed, *read][0]
    rows, rounded = piece_rows(first), [t for t in changed if t.dtype != torch.float32]
    copied = [*rounded, *read]
    # Rounding adds noise in two parts, masks and narrows: 4 launches, and 22 bytes an element.
    traffic = 4 * passes + sum(4 + t.itemsize for t in copied) + 22 * len(rounded)
    return Cost(
        -(-len(first) // rows) * (launches + len(copied) + 4 * len(rounded)),
        int(traffic * first.numel()),
        scratch=int(4 * rows * math.prod(first.shape[1:]) * (len(copied) + buffers)),
    )


def multi_tensor_cost(tensors: Sequence[Tensor], passes: int) -> Cost:
    """Of one of torch's kernels over a list, which reads or writes its size `passes` times."""
    launches = len(tensors)
    if hardware.gpu(tensors[0].device):
        elements = sum(tensor.numel() for tensor in tensors)
        launches = max(-(-launches // _TENSORS_PER_LAUNCH), -(-elements // _ELEMENTS_PER_LAUNCH))
    return Cost(launches, passes * sum(tensor.nbytes for tensor in tensors))


def example_step(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """`count`, `divisor` and `skip`."""
    count, divisor, skip = (torch.tensor(value, device=device) for value in (3.0, 2.5, False))
    return count, divisor, skip


def example_noise(device: torch.device, tensors: int) -> tuple[Tensor, list[int]]:
    """`noise` and `offsets`."""
    return noise_table(0, device), [PERIOD + 60_000 + 7 * at for at in range(tensors)]
