"""Watches the operators of a run on fake tensors, and says what each would cost on its device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fsdp_trainer import hardware
from fsdp_trainer.kernels.base import COSTS, Cost
from fsdp_trainer.private.torch import GROUPED_MM, TorchDispatchMode, schema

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
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.itemsize * prod(size for size, stride in sizes if stride)


@dataclass
class Call:
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any

    def __post_init__(self) -> None:
        self.name: str = self.func.overloadpacket.__name__
        self.inputs = list(tensors_in((*self.args, *self.kwargs.values())))
        self.outputs = list(tensors_in((self.out,)))
        self.is_collective = "c10d" in self.func.namespace and self.name not in _NO_KERNEL
        kept = {storage_id(tensor) for tensor in self.inputs}
        self.fresh = [tensor for tensor in self.outputs if storage_id(tensor) not in kept]
        self.is_grouped = "grouped_mm" in self.name

    @cached_property
    def named(self) -> dict[str, Any]:
        names = (argument.name for argument in schema(self.func).arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    @cached_property
    def writes(self) -> list[Tensor]:
        arguments = schema(self.func).arguments
        changed = (
            self.named.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write
        )
        written = self.outputs or list(tensors_in(changed))
        return self.inputs[-1:] if self.name in _SCATTER else written

    @cached_property
    def reads(self) -> list[Tensor]:
        if self.name in (*_OVERWRITE, *_SCATTER) or self.kwargs.get("beta") == 0:
            return list(tensors_in(self.args[1:]))
        if self.name in _LOOK_UP:
            return self.outputs
        if self.name.startswith("new_") or self.name.endswith("_like"):
            return []
        return [tensor for tensor in self.inputs if tensor is not self.kwargs.get("out")]

    @cached_property
    def cost(self) -> Cost:
        if declared := COSTS.get(schema(self.func).name):
            return declared(*self.args)
        if "empty" in self.name or self.name in _NO_KERNEL or not self.writes:
            return Cost(0, 0)
        moved = sum(map(distinct_bytes, (*self.reads, *self.writes)))
        return Cost(self.loops or 1, moved, self._flops())

    @property
    def loops(self) -> int:
        """The groups of a grouped product that torch runs one by one, after waiting for the GPU."""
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
        formula = flop_registry.get(getattr(aten, self.name.removesuffix("_"), None))
        return float(formula(*self.args, out_val=self.out)) if formula else 0.0


class Watcher(TorchDispatchMode):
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
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A sharded or fp8 tensor comes back as its plain parts.
        out = self.run(func, args, kwargs or {})
        if not func.is_view and func.namespace not in ("prim", "profiler"):
            call = Call(func, args, kwargs or {}, out)
            for listener in self._listeners:
                listener(call)
        return out
