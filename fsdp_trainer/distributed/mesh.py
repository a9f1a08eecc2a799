"""The ranks as a grid with named axes. Every group that carries tensors comes from here."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdp_trainer.private.torch import real_tensors

REPLICATE, SHARD = "replicate", "shard"
"""Ranks along the first hold the same weights, and ranks along the second split them."""
DATA = (REPLICATE, SHARD)
"""The axes of data parallelism, along which ranks take different rows of a batch."""


@dataclass(frozen=True)
class Mesh:
    device_type: str
    rank: int
    sizes: Mapping[str, int]
    """Outermost first: neighbouring ranks, which share a node, lie along the last axis."""

    def size(self, *axes: str) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def index(self, *axes: str) -> int:
        """This rank's place among those that differ from it only along these axes."""
        names, index = list(self.sizes), 0
        for axis in axes:
            stride = self.size(*names[names.index(axis) + 1 :])
            index = index * self.sizes[axis] + self.rank // stride % self.sizes[axis]
        return index

    def group(self, axis: str) -> ProcessGroup | None:
        """None if this rank is alone on the axis. The first call for any axis is collective."""
        return self._grid.get_group(axis) if self.sizes[axis] > 1 else None

    def device_mesh(self, *axes: str) -> DeviceMesh:
        """torch's DeviceMesh over these axes. Axes of size 1 are dropped, except the last."""
        kept = (*(axis for axis in axes[:-1] if self.sizes[axis] > 1), axes[-1])
        with real_tensors():
            return self._grid[kept]

    @cached_property
    def _grid(self) -> DeviceMesh:
        # An axis of size 1 would cost a group for each rank, but FSDP2 needs one to shard along.
        axes = tuple(axis for axis, size in self.sizes.items() if size > 1 or axis == SHARD)
        with real_tensors():
            shape = tuple(self.sizes[axis] for axis in axes)
            return init_device_mesh(self.device_type, shape, mesh_dim_names=axes)
