"""The formats. In each, a matrix has a row for each output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fsdp_trainer.contracts import Shape
from fsdp_trainer.kernels.nf4 import GROUP, ROW, dequantise_nf4, level_pairs
from fsdp_trainer.packed.base import Format


@dataclass(frozen=True, kw_only=True)
class NF4(Format):
    """Our own, for `adapter.base=nf4`. A group depends on its own weights alone, so it is the same
    on every layout of ranks."""

    name = "NF4"

    def matrix_parts(self, rows: int, columns: int) -> dict[str, Shape]:
        return {"nf4": (rows * columns // GROUP, ROW)}

    def matrices(self, parts: Sequence[Tensor], rows: int, columns: int, like: Tensor) -> Tensor:
        groups, pairs = parts
        weights: Tensor = dequantise_nf4(groups.flatten(0, 1), pairs, like)
        return weights

    def table(self) -> Tensor:
        return level_pairs()
