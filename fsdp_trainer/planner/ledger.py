"""Records every allocation of a run on fake tensors, and reads the peaks off afterwards.

A tensor's kind is often known only later (a product turns out to be a gradient), so the ledger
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
class _Account:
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


class Ledger:
    def __init__(self, *, on_cpu: bool, compiled: bool) -> None:
        self.kind = BUFFERS
        """New tensors are of this kind until they are labelled."""
        self._on_cpu, self._compiled = on_cpu, compiled
        self._accounts: dict[int, _Account] = {}
        self._resizable = dict[_Account, weakref.ref[UntypedStorage]]()
        self._events: list[tuple[_Account, int] | str] = []
        self._sum: tuple[_Account | None, int] = (None, 0)

    def mark(self, span: str) -> None:
        """Begins a span, which gets a peak of its own."""
        self._find_resized()
        self._events.append(span)

    def label(self, tensors: Iterable[Tensor | None], kind: str) -> None:
        for tensor in tensors:
            local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
            if local is not None and (account := self._accounts.get(storage_id(local))):
                account.kind = kind

    def peaks(self, counted: Container[str]) -> dict[str, Usage]:
        """Returns each span's usage at the moment when the counted ones are highest."""
        now, total, span = Usage(), 0, ""
        peaks: dict[str, Usage] = {}
        highest: dict[str, int] = {}
        for event in self._events:
            if isinstance(event, str):
                span = event
            else:
                now[event[0].kind] += event[1]
                total += event[1] * (event[0].kind in counted)
            if total > highest.get(span, -1):
                peaks[span], highest[span] = now.copy(), total
        return peaks

    def __call__(self, call: Call) -> None:
        self._find_resized()
        if call.name == "add" and autograd_node():
            self._sum = (self._accounts.get(storage_id(call.inputs[0])), len(self._events))
        for tensor in call.fresh:
            if tensor.device.type != "meta" and (self._on_cpu or not call.cost.pinned):
                self._open(tensor.untyped_storage(), call)
        if call.is_collective:
            self.label(call.inputs, BUFFERS)
        if size := call.cost.scratch + (_cpu_scratch(call) if self._on_cpu else 0):
            scratch = _Account(BUFFERS if call.is_collective else self.kind)
            self._events += [(scratch, size), (scratch, -size)]

    def _open(self, storage: UntypedStorage, call: Call) -> None:
        if id(storage) in self._accounts:
            return
        account = self._accounts[id(storage)] = _Account(self.kind)
        # The compiler computes a gate's activation again, rather than keep it.
        self._resize(account, 0 if self._compiled and call.name == "silu" else storage.nbytes())
        weakref.finalize(storage, self._close, id(storage)).atexit = False
        if call.name == "empty":
            self._resizable[account] = weakref.ref(storage)

    def _find_resized(self) -> None:
        """Sharding frees and refills gathered weights by resizing them, which is no operator."""
        changed = [
            (account, storage.nbytes())
            for account, held in self._resizable.copy().items()
            if (storage := held()) is not None and storage.nbytes() != account.size
        ]
        for account, size in sorted(changed, key=lambda pair: pair[1] > 0):
            account.kind = BUFFERS
            self._resize(account, size)

    def _resize(self, account: _Account, size: int) -> None:
        self._events.append((account, size - account.size))
        account.size = size

    def _close(self, key: int) -> None:
        account = self._accounts.pop(key)
        self._resizable.pop(account, None)
        self._resize(account, 0)
        addend, at = self._sum
        if account is addend and len(self._events) - at <= 3:
            # Autograd sums a weight's two gradients in place, except while it is being traced.
            self._events.insert(at, self._events.pop())
