"""Tensor sources of packed weights: their parts in a checkpoint's files, and their values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdp_trainer.contracts import Shape, TensorSource
from fsdp_trainer.packed.base import Format, PackedWeight, part_name
from fsdp_trainer.tensors import Extent, extent, origin


@dataclass(frozen=True)
class Saved:
    """A weight as a checkpoint holds it."""

    format: Format
    shape: Shape
    pieces: Mapping[str, Sequence[str | Tensor]]
    """For each suffix, what is laid end to end in that part: tensors of equal size, which are in
    the files under these names, or are given."""

    @property
    def first_piece(self) -> str | Tensor:
        return next(iter(self.pieces.values()))[0]


class SavedParts:
    """Serves the parts of these weights, as bytes."""

    def __init__(self, files: TensorSource, weights: Mapping[str, Saved]) -> None:
        self._files, self._pieces = files, dict[str, Sequence[str | Tensor]]()
        self.shapes: dict[str, Shape] = {}
        for name, saved in weights.items():
            for suffix, shape in saved.format.parts(saved.shape).items():
                self.shapes[part_name(name, suffix)] = shape
                self._pieces[part_name(name, suffix)] = saved.pieces[suffix]

    def _piece_bytes(self, name: str) -> int:
        return math.prod(self.shapes[name]) // len(self._pieces[name])

    def extent(self, name: str) -> Extent | None:
        key, *others = self._pieces[name]
        found = extent(self._files, key) if isinstance(key, str) and not others else None
        return found and found._replace(dtype=torch.uint8)

    def origin(self) -> object:
        return origin(self._files)

    def _bytes(self, piece: str | Tensor, size: int, start: int, stop: int) -> Tensor:
        if isinstance(piece, Tensor):
            return piece.view(torch.uint8)[start:stop]
        width = size // math.prod(self._files.shapes[piece])
        elements = self._files.read(piece, start // width, -(-stop // width))
        return elements.view(torch.uint8)[start % width :][: stop - start]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        size, pieces = self._piece_bytes(name), self._pieces[name]
        runs = [
            self._bytes(pieces[at // size], size, max(0, start - at), min(size, stop - at))
            for at in range(start - start % size, stop if stop > start else 0, size)
        ]
        return runs[0] if len(runs) == 1 else torch.cat([torch.empty(0, dtype=torch.uint8), *runs])


class Unpacked:
    """Serves the values of weights whose parts are in `source`, a matrix or an expert at a time."""

    def __init__(self, source: TensorSource, weights: Mapping[str, tuple[Format, Shape]]) -> None:
        self._source, self._weights = source, weights
        self.shapes = {name: shape for name, (_, shape) in weights.items()}
        self._latest: dict[tuple[str, int], Tensor] = {}

    def _matrix(self, name: str, index: int) -> Tensor:
        if (values := self._latest.get((name, index))) is None:
            form, shape = self._weights[name]
            sizes = {suffix: math.prod(part) for suffix, part in form.parts(shape[-2:]).items()}
            parts = [
                self._source.read(part_name(name, suffix), index * size, (index + 1) * size)
                for suffix, size in sizes.items()
            ]
            weight = PackedWeight(form, shape[-2:], (*parts, form.table()))
            like = torch.empty(0, 0, dtype=form.exact_in, device="cpu")
            values = weight.matrix(like).flatten()
            self._latest = {(name, index): values}
        return values

    def read(self, name: str, start: int, stop: int) -> Tensor:
        form, shape = self._weights[name]
        size, out = math.prod(shape[-2:]), torch.empty(stop - start, dtype=form.exact_in)
        for at in range(start - start % size, stop if stop > start else 0, size):
            values = self._matrix(name, at // size)[max(0, start - at) : stop - at]
            out[max(0, at - start) :][: len(values)] = values
        return out
