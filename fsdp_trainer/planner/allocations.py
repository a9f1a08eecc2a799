"""Records every allocation of a run on fake tensors, and reads the peaks off afterwards.

A tensor's kind is often known only later (a product turns out to be a gradient), so the tracker
keeps events and sums them at the end.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from fsdp_trainer.costs import BUFFERS, Usage
from fsdp_trainer.planner.calls import Call, storage_id
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.private.torch import autograd_node, local_tensor


@dataclass(eq=False)
class _Allocation:
    kind: str
    size: int = 0


def _cpu_scratch(call: Call) -> int:
    """Returns what torch's CPU kernels allocate for themselves."""
    if call.name in ("_allgather_base_", "_reduce_scatter_base_"):
        return max(tensor.nbytes for tensor in call.inputs)  # gloo works in a copy.
    if call.name.endswith("for_cpu_backward") and not hardware.has_bf16(hardware.CPU):
        narrow = [t for t in (*call.inputs, *call.outputs) if t.itemsize == 2]
        return sum(4 * tensor.numel() // len(tensor) for tensor in narrow)  # One row, widened.
    converts = torch.Tag.pointwise in call.tags or call.name in ("sum", "linalg_vector_norm")
    if not converts or not isinstance(out := call.out, Tensor) or not out.is_floating_point():
        return 0
    # An input of another type is first converted, whole.
    others = (t for t in call.inputs if t.is_floating_point() and t.dtype != out.dtype)
    return sum(tensor.numel() * out.itemsize for tensor in others)


class MemoryTracker:
    def __init__(self, *, on_cpu: bool, compiled: bool) -> None:
        self.kind = BUFFERS
        """New tensors are of this kind until they are labelled."""
        self._on_cpu, self._compiled = on_cpu, compiled
        self._allocations: dict[int, _Allocation] = {}
        self._resizable = dict[_Allocation, weakref.ref[UntypedStorage]]()
        self._events: list[tuple[_Allocation, int] | str] = []
        self._sum: tuple[_Allocation | None, int] = (None, 0)

    def mark(self, span: str) -> None:
        """Begins a span, which gets a peak of its own."""
        self._find_resized()
        self._events.append(span)

    def label(self, tensors: Iterable[Tensor | None], kind: str) -> None:
        for tensor in tensors:
            local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
            if local is not None and (allocation := self._allocations.get(storage_id(local))):
                allocation.kind = kind

    def peaks(self, counted: Container[str]) -> dict[str, Usage]:
        """Returns each span's usage at the moment when the counted ones are highest."""
        now, total, span = Usage(), 0, ""
        peaks: dict[str, Usage] = {}
        highest: dict[str, int] = {}
        for event in self._events:
            if isinstance(event, str):
                span = event
            else:
                allocation, size = event
                now[allocation.kind] += size
                if allocation.kind in counted:
                    total += size
            if total > highest.get(span, -1):
                peaks[span], highest[span] = now.copy(), total
        return peaks

    def __call__(self, call: Call) -> None:
        self._find_resized()
        if call.name == "add" and autograd_node():
            self._sum = (self._allocations.get(storage_id(call.inputs[0])), len(self._events))
        for tensor in call.fresh:
            if tensor.device.type != "meta" and (self._on_cpu or not call.cost.pinned):
                self._open(tensor.untyped_storage(), call)
        if call.is_collective:
            self.label(call.inputs, BUFFERS)
        if size := call.cost.scratch + (_cpu_scratch(call) if self._on_cpu else 0):
            scratch = _Allocation(BUFFERS if call.is_collective else self.kind)
            self._events += [(scratch, size), (scratch, -size)]

    def _open(self, storage: UntypedStorage, call: Call) -> None:
        if id(storage) in self._allocations:
            return
        allocation = self._allocations[id(storage)] = _Allocation(self.kind)
        # The compiler computes a gate's activation again, rather than keep it.
        self._resize(allocation, 0 if self._compiled and call.name == "silu" else storage.nbytes())
        weakref.finalize(storage, self._close, id(storage)).atexit = False
        if call.name == "empty":
            self._resizable[allocation] = weakref.ref(storage)

    def _find_resized(self) -> None:
        """Sharding frees and refills gathered weights by resizing them, which is no operator."""
        changed = [
            (allocation, storage.nbytes())
            for allocation, held in self._resizable.copy().items()
            if (storage := held()) is not None and storage.nbytes() != allocation.size
        ]
        for allocation, size in sorted(changed, key=lambda pair: pair[1] > 0):
            allocation.kind = BUFFERS
            self._resize(allocation, size)

    def _resize(self, allocation: _Allocation, size: int) -> None:
        self._events.append((allocation, size - allocation.size))
        allocation.size = size

    def _close(self, key: int) -> None:
        allocation = self._allocations.pop(key)
        self._resizable.pop(allocation, None)
        self._resize(allocation, 0)
        addend, at = self._sum
        if allocation is addend and len(self._events) - at <= 3:
            # Autograd sums a weight's two gradients in place, except while it is being traced.
            self._events.insert(at, self._events.pop())
