"""The plain form of a kernel: its torch function, uncompiled, over a few rows at a time."""

from __future__ import annotations

import functools
import inspect
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.runtime.private.torch import TorchDispatchMode, real_tensors, tree_leaves

Number = Tensor
"""Marks an argument that callers give as a float, and that the function gets as a 0-d tensor."""


@dataclass(frozen=True)
class Split:
    """The arguments that are cut along their first dimension, and how the results are joined."""

    names: Collection[str]
    summed: bool = False
    row: int | None = None
    """The elements that a row stands for, if not those of the first argument's."""


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [map_leaves(change, each) for each in value]
    return change(value)


@functools.lru_cache(maxsize=256)
def _scalar(value: float, device: torch.device) -> Tensor:
    """It is filled, since a copy from the host would wait for the GPU."""
    with real_tensors(), torch.inference_mode(False):
        return torch.full((), value, dtype=torch.float32, device=device)


def as_inputs(arguments: Sequence[Any]) -> list[Any]:
    """Makes floats tensors, and detaches all: torch recompiles for views and for aliases."""
    device = arguments[0].device

    def convert(value: Any) -> Any:
        if isinstance(value, float):
            value = _scalar(value, device)
        return value.detach() if isinstance(value, Tensor) else value

    inputs: list[Any] = map_leaves(convert, arguments)
    return inputs


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class InPieces:
    """An argument named `offsets` holds places in whole tensors, and advances with the pieces."""

    def __init__(self, source: Callable[..., Any], split: Callable[[Tensor], Split]) -> None:
        self._source, self._split = source, split
        self._names = list(inspect.signature(source).parameters)
        self._costs: dict[Hashable, Cost] = {}

    def _rows(self, first: Tensor) -> int | None:
        """Returns the rows in a piece, or None if there is only one piece."""
        split = self._split(first)
        row = max(1, split.row or math.prod(first.shape[1:]))
        rows = max(1, spec(first.device).piece // row)
        return rows if split.names and rows < len(first) else None

    def _piece(self, arguments: Sequence[Any], start: int, rows: int) -> list[Any]:
        names, piece = self._split(arguments[0]).names, []
        for name, value in zip(self._names, arguments, strict=True):
            if name in names and value is not None:
                value = map_leaves(lambda tensor: tensor[start : start + rows], value)
            elif name == "offsets":
                value = [offset + start * math.prod(arguments[0].shape[1:]) for offset in value]
            piece.append(value)
        return piece

    def __call__(self, *arguments: Any) -> Any:
        inputs, first = as_inputs(arguments), arguments[0]
        rows, summed = self._rows(first), self._split(first).summed
        if rows is None:
            return self._source(*inputs)
        joined: list[Tensor] = []
        for start in range(0, len(first), rows):
            result = self._source(*self._piece(inputs, start, rows))
            parts = _tensors(result)
            if not start:
                joined = parts if summed else [p.new_empty(len(first), *p.shape[1:]) for p in parts]
            for whole, part in zip(joined, parts, strict=True):
                if not summed:
                    whole[start : start + rows] = part
                elif start:
                    whole.add_(part)
        return tuple(joined) if len(joined) > 1 else joined[0] if joined else None

    def cost(self, *arguments: Any) -> Cost:
        """Counts one piece on meta tensors, and scales that to the whole."""
        first = arguments[0]
        rows = self._rows(first)

        def outline(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.shape, value.dtype
            return type(value) if type(value) in (int, float) else value

        def meta(value: Any) -> Any:
            if isinstance(value, Tensor):
                return torch.empty(value.shape, dtype=value.dtype, device="meta")
            return value

        key = rows, repr(map_leaves(outline, arguments))
        if key not in self._costs:
            with real_tensors():
                inputs = as_inputs(map_leaves(meta, arguments))
                piece = self._piece(inputs, 0, rows) if rows else inputs
                with _Count() as count:
                    results = _tensors(self._source(*piece))
            pieces = len(first) / rows if rows else 1
            size, joins = sum(result.nbytes for result in results), pieces > 1
            self._costs[key] = Cost(
                math.ceil(pieces) * (count.launches + joins * len(results)),
                int(pieces * (count.bytes + joins * 2 * size)),
                scratch=count.peak + (size if joins else -size),
            )
        return self._costs[key]


class _Count(TorchDispatchMode):
    """Counts launches, the bytes that they read and write, and the most memory that they hold."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = self.peak = self._held = 0

    def _free(self, size: int) -> None:
        self._held -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        read, written = _tensors(args), _tensors(out)
        old = {id(tensor.untyped_storage()) for tensor in read}
        fresh = [t.untyped_storage() for t in written if id(t.untyped_storage()) not in old]
        for storage in fresh:
            self._held += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._held)
        name = func.overloadpacket.__name__
        if fresh or name.endswith("_"):
            # These do not read the whole of their first argument.
            read = read[1:] if name in ("copy_", "index_select") else read
            self.launches += 1
            self.bytes += sum(tensor.nbytes for tensor in read + written)
        return out
