"""What a weight format declares, and how a module holds a weight in one.

A weight's parts are frozen parameters of bytes, so a backend shards and fills them like any other,
and no precision casts them. A stack's parts have the expert as their first dimension.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import Shape


@dataclass(frozen=True, kw_only=True)
class Format:
    """A subclass describes one matrix, and this class lays out the model's weight in those."""

    name: ClassVar[str]
    exact_in: ClassVar[torch.dtype] = torch.float32
    """The narrowest type that holds its weights without rounding."""
    transposed: bool = False
    """Whether the model holds the transpose of the matrix that the parts give."""
    joined: int = 1
    """How many matrices, one below the other, make an expert's. Gate and up are two."""

    def matrix_parts(self, rows: int, columns: int) -> dict[str, Shape]:
        """Returns the shape of each part by its suffix. The last dimension counts bytes.

        The first part has at least two dimensions, so that a stack's is known for a stack.
        """
        raise NotImplementedError

    def matrices(self, parts: Sequence[Tensor], rows: int, columns: int, like: Tensor) -> Tensor:
        """Returns the weights of a batch of matrices, in order and in any shape.

        The parts have the batch as their first dimension, and are followed by the `table`.
        """
        raise NotImplementedError

    def table(self) -> Tensor:
        """Returns the constants that `matrices` needs on the device."""
        raise NotImplementedError

    def matrix_shape(self, shape: Shape) -> tuple[int, int]:
        """Returns the rows and columns of each matrix in a weight of this shape."""
        rows, columns = (shape[-1], shape[-2]) if self.transposed else shape[-2:]
        return rows // self.joined, columns

    def parts(self, shape: Shape) -> dict[str, Shape]:
        """Returns the shapes of the bytes that hold a matrix or a stack, by suffix."""
        batch = (*shape[:-2], self.joined) if self.joined > 1 else shape[:-2]
        each = self.matrix_parts(*self.matrix_shape(shape))
        return {suffix: (*batch, *part) for suffix, part in each.items()}


class PackedWeight(NamedTuple):
    format: Format
    shape: Shape
    """That of the weight in the plain model, or of this rank's experts."""
    parts: tuple[Tensor, ...]
    """The format's parts in its order, and then its table."""

    def matrix(self, like: Tensor) -> Tensor:
        """Returns the whole weight, in the type of the matrix `like`. It may be a transposed view.

        Give the matrix that it will multiply. A compiler then cannot merge the backward pass's
        call with the forward pass's, which would keep the weight in between.
        """
        form, (*held, table) = self.format, self.parts
        rows, columns = form.matrix_shape(self.shape)
        shapes = form.matrix_parts(rows, columns).values()
        batched = [part.view(-1, *shape) for part, shape in zip(held, shapes, strict=True)]
        weights = form.matrices([*batched, table], rows, columns, like)
        weights = weights.reshape(*self.shape[:-2], form.joined * rows, columns)
        return weights.mT if form.transposed else weights

    def experts(self, first: int, stop: int, like: Tensor) -> Tensor:
        """Returns `matrix(like)[first:stop]`, and dequantises no other expert."""
        some = [part[first:stop] for part in self.parts[:-1]]
        shape = (len(some[0]), *self.shape[1:])
        return PackedWeight(self.format, shape, (*some, self.parts[-1])).matrix(like)


def part_name(weight: str, suffix: str) -> str:
    """No part has the weight's own name, so code that reads the weight fails, and gets no bytes."""
    return f"{weight}_{suffix}"


def pack(module: nn.Module, key: str, form: Format) -> None:
    """Replaces a parameter of a meta module with the parts that hold it in this format."""
    shape = tuple(module.get_parameter(key).shape)
    delattr(module, key)
    for suffix, size in form.parts(shape).items():
        empty = torch.empty(size, dtype=torch.uint8, device="meta")
        module.register_parameter(part_name(key, suffix), nn.Parameter(empty, requires_grad=False))
    # A copy, since a module lists a buffer that it has twice only once, and backends go by that.
    module.register_buffer(part_name(key, "table"), form.table().clone(), persistent=False)
    vars(module).setdefault("packed_weights", {})[key] = form, shape


def packed_weight(module: Any, key: str) -> PackedWeight | None:
    """Returns the module's weight `key` as it holds it now, or None if that is not packed."""
    if key not in getattr(module, "packed_weights", ()):
        return None
    form, shape = module.packed_weights[key]
    parts = tuple(getattr(module, part_name(key, each)) for each in (*form.parts(shape), "table"))
    return PackedWeight(form, (parts[0].shape[0], *shape[1:]) if len(shape) > 2 else shape, parts)
