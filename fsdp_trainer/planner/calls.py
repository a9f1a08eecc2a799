"""Watches the operators of a run on fake tensors, and says what each would cost on its device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fsdp_trainer.kernels.base import COSTS, Cost
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.private import fakes
from fsdp_trainer.runtime.private.torch import GROUPED_MM, schema

aten = torch.ops.aten
_NO_KERNEL = ("_unsafe_view", "resize_", "record_stream", "set_", "wait_tensor")
_OVERWRITE = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")
_LOOK_UP = ("embedding", "index", "index_select", "gather")
_SCATTER = ("scatter_", "scatter_add_", "index_put_", "index_add_", "index_copy_")


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def storage_id(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def distinct_bytes(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    if 0 not in (strides := tensor.stride()):
        return tensor.nbytes
    sizes = zip(tensor.shape, strides, strict=True)
    return tensor.itemsize * prod(size for size, stride in sizes if stride)


@dataclass(frozen=True)
class _Operator:
    """Caches what all calls of an operator share, since asking torch each time is slow."""

    name: str
    full_name: str
    tags: frozenset[torch.Tag]
    arguments: tuple[str, ...]
    changed: tuple[str, ...]
    flops: Callable[..., int] | None


@cache
def _operator(func: Any) -> _Operator:
    name, arguments = func.overloadpacket.__name__, schema(func).arguments
    return _Operator(
        name,
        schema(func).name,
        frozenset(func.tags),
        tuple(a.name for a in arguments),
        tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        flop_registry.get(getattr(aten, name.removesuffix("_"), None)),
    )


@dataclass
class Call:
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any

    def __post_init__(self) -> None:
        self._operator = _operator(self.func)
        self.name, self.tags = self._operator.name, self._operator.tags
        self.named = dict(zip(self._operator.arguments, self.args, strict=False)) | self.kwargs
        self.inputs = list(tensors_in((*self.args, *self.kwargs.values())))
        self.outputs = list(tensors_in((self.out,)))
        self.is_collective = "c10d" in self.func.namespace and self.name not in _NO_KERNEL
        kept = {storage_id(tensor) for tensor in self.inputs}
        self.fresh = [tensor for tensor in self.outputs if storage_id(tensor) not in kept]
        self.is_grouped = "grouped_mm" in self.name
        self.writes, self.reads = self._writes(), self._reads()
        self.cost = self._cost()

    def _writes(self) -> list[Tensor]:
        written = self.outputs or list(tensors_in(map(self.named.get, self._operator.changed)))
        return self.inputs[-1:] if self.name in _SCATTER else written

    def _reads(self) -> list[Tensor]:
        if self.name in (*_OVERWRITE, *_SCATTER) or self.kwargs.get("beta") == 0:
            return list(tensors_in(self.args[1:]))
        if self.name in _LOOK_UP:
            return self.outputs
        if self.name.startswith("new_") or self.name.endswith("_like"):
            return []
        return [tensor for tensor in self.inputs if tensor is not self.kwargs.get("out")]

    def _cost(self) -> Cost:
        if declared := COSTS.get(self._operator.full_name):
            return declared(*self.args)
        if "empty" in self.name or self.name in _NO_KERNEL or not self.writes:
            return Cost(0, 0)
        moved = sum(map(distinct_bytes, (*self.reads, *self.writes)))
        return Cost(self.loops or 1, moved, self._flops())

    @property
    def loops(self) -> int:
        """Counts a grouped product's groups, if torch waits for the GPU and runs each alone."""
        if not self.is_grouped:
            return 0
        card, first = hardware.gpu(self.inputs[0].device), self.inputs[0]
        is_fast = card is not None and card.has_grouped_mm and first.dtype == torch.bfloat16
        return 0 if is_fast else len(self.named["offs"])

    def _flops(self) -> float:
        if self.name.startswith("_scaled_dot_product"):
            # Two products forward and five backward, of which a causal mask skips half.
            products = 5 if self.name.endswith("backward") else 2
            each = 2 * self.named["query"].numel() * self.named["key"].shape[-2]
            return float(products * each / (2 if self.named.get("is_causal") else 1))
        if self.is_grouped:
            return 2.0 * self.inputs[0].numel() * self.inputs[1].shape[-1]
        formula = self._operator.flops
        return float(formula(*self.args, out_val=self.out)) if formula else 0.0


class Watcher(fakes.FakeDispatchMode):
    """Shows each call that is not a view to the listeners."""

    def __init__(self, *listeners: Callable[[Call], None]) -> None:
        super().__init__()
        self._listeners = listeners

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is GROUPED_MM:
            # torch's fake form takes bf16 alone, though its kernels take any type.
            left, right, offsets = args[0], args[1], kwargs.get("offs", args[-1])
            groups = (len(offsets),) if right.ndim == 2 else ()
            return left.new_empty(*groups, len(left), right.shape[-1])
        return fakes.call(func, args, kwargs)

    def dispatch(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A sharded or fp8 tensor comes back as its plain parts.
        out = self.run(func, args, kwargs)
        if not func.is_view and func.namespace not in ("prim", "profiler"):
            call = Call(func, args, kwargs, out)
            for listener in self._listeners:
                listener(call)
        return out
