"""Arranges the ranks as a grid with named axes. Every group that carries tensors is made here."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdp_trainer.runtime.private.torch import real_tensors

# The same ranks are counted out twice, so those that split a sequence may also split the experts.
# Neighbouring ranks, which share a node, lie along the last axis of each.
REPLICATE, SHARD, EXPERT = _BY_WEIGHTS = ("replicate", "shard", "expert")
"""Along these, ranks hold the same weights, split all weights, and split the experts."""
ROWS, CONTEXT = _BY_TOKENS = ("rows", "context")
"""Along these, ranks take different rows of a batch, and split each sequence."""
DATA = (ROWS,)
"""These are the axes of data parallelism."""
WEIGHTS = (SHARD, EXPERT)
"""Together, the ranks along these hold each sharded weight exactly once."""


@dataclass(frozen=True)
class Mesh:
    """Its methods take neighbouring axes of one count, in their order, and treat them as one."""

    device_type: str
    rank: int
    sizes: Mapping[str, int]
    _grids: dict[tuple[int, int], DeviceMesh] = field(default_factory=dict, compare=False)

    def size(self, *axes: str) -> int:
        return math.prod(self.sizes.get(axis, 1) for axis in axes)

    def index(self, *axes: str) -> int:
        """Returns this rank's place among those that differ from it only along these axes."""
        return self.rank // self._stride(axes) % self.size(*axes)

    def group(self, *axes: str) -> ProcessGroup | None:
        """Returns their group, or None for a lone rank. The first call for it is collective."""
        return self.device_mesh(*axes).get_group() if self.size(*axes) > 1 else None

    def device_mesh(self, *axes: str, replicated: bool = False) -> DeviceMesh:
        """Returns torch's mesh of these axes. `replicated` adds earlier axes as a dimension."""
        size, inner = self.size(*axes), self._stride(axes)
        dims = {"outer": self.size(*_BY_WEIGHTS) // (size * inner), "own": size, "inner": inner}
        # A dimension of size 1 would cost a group for each rank.
        dims = {name: length for name, length in dims.items() if length > 1 or name == "own"}
        with real_tensors():
            if (size, inner) not in self._grids:
                shape, names = tuple(dims.values()), tuple(dims)
                grid = init_device_mesh(self.device_type, shape, mesh_dim_names=names)
                self._grids[size, inner] = grid
            wanted = ("outer", "own") if replicated and "outer" in dims else ("own",)
            return self._grids[size, inner][wanted]

    def _stride(self, axes: tuple[str, ...]) -> int:
        order = _BY_WEIGHTS if axes[-1] in _BY_WEIGHTS else _BY_TOKENS
        return self.size(*order[order.index(axes[-1]) + 1 :])
