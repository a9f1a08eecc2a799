"""Books every allocation of a run on fake tensors, and reads the peaks off afterwards.

A tensor's kind is often known only later (a product turns out to be a gradient), so the ledger
keeps events and sums them at the end. It also books what real kernels allocate and fake ones do
not, and undoes the one allocation that tracing itself causes.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_trainer.kernels.base import COSTS
from fsdp_trainer.planner.usage import ACTIVATIONS, BUFFERS, Usage

aten = torch.ops.aten
_WIDENING = (aten.sum, aten.linalg_vector_norm)
# gloo works in a copy of the whole tensor, which is this argument.
_GLOO_COPIES = {"c10d::_allgather_base_": 0, "c10d::_reduce_scatter_base_": 1}
_ENGINE_FRAMES = 12


@dataclass(eq=False)
class _Account:
    kind: str
    size: int = 0


def _called_by_fsdp() -> bool:
    frame: Any = sys._getframe(2)
    for _ in range(_ENGINE_FRAMES):
        if frame is None or "_fully_shard" in frame.f_code.co_filename:
            return frame is not None
        if frame.f_code.co_name in ("_call_impl", "_engine_run_backward"):
            break
        frame = frame.f_back
    return False


class Ledger(TorchDispatchMode):
    def __init__(self, *, on_cpu: bool, compiled: bool) -> None:
        super().__init__()
        self.on_cpu, self._compiled = on_cpu, compiled
        self._accounts: dict[int, _Account] = {}
        self._events: list[tuple[_Account, int] | str] = []
        self._sum: tuple[_Account | None, int] = (None, 0)

    def mark(self, span: str) -> None:
        """Begin a span, which gets a peak of its own."""
        self._events.append(span)

    def label(self, tensors: Iterable[Tensor | None], kind: str) -> None:
        for tensor in tensors:
            if account := self._account(getattr(tensor, "_local_tensor", tensor)):
                account.kind = kind

    def scratch(self, size: int, kind: str = BUFFERS) -> None:
        """Memory that is taken and given back at once."""
        account = _Account(kind)
        self._events += [(account, size), (account, -size)]

    def peaks(self, counted: Container[str]) -> dict[str, Usage]:
        """For each span, all kinds at the moment when the counted ones are highest."""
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

    @contextmanager
    def recording(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def resized(storage: torch.UntypedStorage, size: int) -> Any:
            # How FSDP2 frees and refills gathered weights. It is not an operator.
            if account := self._accounts.get(storage._cdata):
                self._resize(account, size)
            return resize(storage, size)

        with patch.object(torch.UntypedStorage, "resize_", resized), self:
            yield

    def _account(self, tensor: Tensor | None) -> _Account | None:
        if not isinstance(tensor, FakeTensor):
            return None
        return self._accounts.get(tensor.untyped_storage()._cdata)

    def _resize(self, account: _Account, size: int) -> None:
        self._events.append((account, size - account.size))
        account.size = size

    def _close(self, key: int) -> None:
        account = self._accounts.pop(key)
        self._resize(account, 0)
        addend, at = self._sum
        if account is addend and len(self._events) - at <= 3:
            # Autograd sums a weight's two gradients in place, except while it is being traced.
            self._events.insert(at, self._events.pop())

    def _open(self, tensor: Tensor, fused: bool) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._accounts and tensor.device.type != "meta":
            account = _Account(BUFFERS if _called_by_fsdp() else ACTIVATIONS)
            self._accounts[storage._cdata] = account
            self._resize(account, 0 if fused else storage.nbytes())
            weakref.finalize(storage, self._close, storage._cdata).atexit = False

    def _cpu_scratch(self, func: Any, args: tuple[Any, ...], kwargs: Any, out: Any) -> int:
        """A CPU kernel first converts any input of another type, whole."""
        if (at := _GLOO_COPIES.get(func._schema.name)) is not None:
            return int(args[at].nbytes)
        converts = torch.Tag.pointwise in func.tags or func.overloadpacket in _WIDENING
        if not converts or not isinstance(out, Tensor) or not out.is_floating_point():
            return 0
        others = (t for t in args if isinstance(t, Tensor) and t.is_floating_point())
        return sum(t.numel() * out.itemsize for t in others if t.dtype != out.dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor and kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as an operator on the local tensors.
        out = func(*args, **(kwargs or {}))
        if func.is_view or func.namespace == "prim":
            return out
        if func is aten.add.Tensor and torch._C._current_autograd_node() is not None:
            self._sum = (self._account(args[0]), len(self._events))
        # The compiler computes a gate's activation again, rather than keep it.
        fused = self._compiled and func is aten.silu.default
        for tensor in out if isinstance(out, list | tuple) else (out,):
            if isinstance(tensor, FakeTensor):
                self._open(tensor, fused)
        if cost := COSTS.get(func._schema.name):
            self.scratch(cost(*args, **(kwargs or {})).scratch)
        if func._schema.name == "fsdp_trainer::grouped_product" and args[0].dtype != args[1].dtype:
            self.scratch(args[1].numel() * args[0].itemsize)  # It casts the stack for the call.
        if self.on_cpu and (size := self._cpu_scratch(func, args, kwargs, out)):
            self.scratch(size, BUFFERS if func.namespace == "c10d" else ACTIVATIONS)
        return out
