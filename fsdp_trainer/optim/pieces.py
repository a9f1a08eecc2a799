"""Lets an optimizer work in fp32 on weights of either type, one bounded piece at a time.

An fp32 tensor is edited where it lies. A bf16 one is widened into a reused buffer and rounded
back stochastically. A piece that was not changed rounds back to itself, so a skipped step needs
no branch on the host.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdp_trainer.contracts import Shard

CPU_PIECE = 1 << 18
"""Elements: small enough for a handful of fp32 copies to stay in cache."""
DEVICE_PIECE = 1 << 23
"""Elements: large enough for a kernel to outlast its launch."""


class Scratch:
    """Buffers that are reused from piece to piece, since fresh memory costs page faults."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def take(self, slot: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        buffer = self._buffers.get((slot, dtype))
        if buffer is None or buffer.numel() < size:
            buffer = torch.empty(size, dtype=dtype, device=self._device)
            self._buffers[slot, dtype] = buffer
        return buffer if buffer.numel() == size else buffer[:size]


@dataclass(frozen=True)
class Piece:
    """Elements `start` to `stop` of a flattened local shard."""

    start: int
    stop: int
    scratch: Scratch

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1)[self.start : self.stop]

    def units(self, unit: int) -> slice:
        """The piece's place in something that has one entry for each `unit` elements."""
        return slice(self.start // unit, self.stop // unit)

    def buffer(self, slot: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.scratch.take(slot, self.size, dtype)

    def load(self, tensor: Tensor, slot: str) -> Tensor:
        """Flat and fp32: a view if the tensor is fp32, else a copy in the buffer `slot`."""
        part = self.of(tensor)
        return part if part.dtype == torch.float32 else self.buffer(slot).copy_(part)


def row_size(shard: Shard) -> int:
    return math.prod(shard.shape[1:])


def split(tensor: Tensor, scratch: Scratch, unit: int = 1) -> Iterator[Piece]:
    """Pieces that hold a whole number of units, and at least one."""
    limit = CPU_PIECE if tensor.device.type == "cpu" else DEVICE_PIECE
    size = max(1, limit // unit) * unit
    for start in range(0, tensor.numel(), size):
        yield Piece(start, min(start + size, tensor.numel()), scratch)
