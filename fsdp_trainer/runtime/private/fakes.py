"""Computes each operator on fake tensors only once for arguments of the same shapes.

torch has such a cache too, but a hit in it costs several times as much as the model's own code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

Replay = Callable[[Sequence[Tensor]], Any]
"""Makes a call's result anew, given its tensors."""

_DEVICE, _META = torch.ops.prim.device.default, torch.device("meta")
_PLAIN = {bool, int, float, str, type(None)}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_replays: dict[Hashable, Replay] = {}


class _NotCacheable(Exception):
    """Shapes do not determine this call's result."""


def _describe(values: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """It also appends the tensors that it finds."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            parts += kind, value  # 1 and 1.0 are equal, but give results of different types.
        elif kind is FakeTensor and value.constant is None and value.layout is torch.strided:
            parts += value.shape, value.stride(), value.dtype, value.device
            tensors.append(value)
        elif kind is list or kind is tuple:
            parts.append(_describe(value, tensors))
        else:
            raise _NotCacheable
    return tuple(parts)


def _tensor_replay(out: FakeTensor, tensors: Sequence[Tensor], base: int | None) -> Replay:
    """`base` is the place of the argument that it is a view of."""
    shape, stride, dtype, device = _describe([out], [])
    shift = 0 if base is None else out.storage_offset() - tensors[base].storage_offset()
    fields = vars(out).copy()

    def replay(given: Sequence[Tensor]) -> Tensor:
        meta = _empty(shape, stride, dtype)
        if base is not None:
            storage, offset = given[base].untyped_storage(), given[base].storage_offset() + shift
            with torch._C._DisableTorchDispatch():
                meta.set_(storage, offset, shape, stride)
        # FakeTensor's own constructor takes longer than all the rest.
        made = Tensor._make_subclass(
            FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device
        )
        vars(made).update(fields, fake_mode=_fake_mode())
        return made

    if base is None and replay(()).untyped_storage().nbytes() != out.untyped_storage().nbytes():
        raise _NotCacheable
    return replay


def _empty(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    with torch._C._DisableTorchDispatch():
        return torch.empty_strided(shape, stride, dtype=dtype, device=_META)


def _fake_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def _replay(out: Any, tensors: Sequence[Tensor]) -> Replay:
    if out is None:
        return lambda _: None
    if type(out) in (list, tuple):
        kind, items = type(out), [_replay(item, tensors) for item in out]
        return lambda given: kind([item(given) for item in items])
    if type(out) is not FakeTensor or out.is_complex():  # A view may conjugate it.
        raise _NotCacheable
    storage = out.untyped_storage()
    bases = [at for at, tensor in enumerate(tensors) if tensor.untyped_storage() is storage]
    if len(bases) > 1:
        raise _NotCacheable
    if bases and tensors[bases[0]] is out:
        return lambda given: given[bases[0]]
    return _tensor_replay(out, tensors, bases[0] if bases else None)


def call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns `func(*args, **kwargs)`, for a dispatch mode that lies over the fake one."""
    arguments, tensors = (*args, *kwargs, *kwargs.values()), list[Tensor]()
    try:
        described = _describe(arguments, tensors)
    except _NotCacheable:
        return func(*args, **kwargs)
    key = func, described, tensors[0].storage_offset() if func.is_view else None
    if replay := _replays.get(key):
        return replay(tensors)
    mode = _fake_mode()
    caches, mode.cache_enabled = mode.cache_enabled, False
    try:
        out = func(*args, **kwargs)
    finally:
        mode.cache_enabled = caches
    with suppress(_NotCacheable):
        # One that changes an argument's shape has to run every time.
        if torch.Tag.inplace_view not in func.tags and _describe(arguments, []) == described:
            _replays[key] = _replay(out, tensors)
    return out


class FakeDispatchMode(TorchDispatchMode):
    """Lies over fake tensors, and spares `dispatch` the questions about their device."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled under it, and the guard would cost time in every call.

    def dispatch(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and type(args[0]) is FakeTensor:
            return args[0].device
        return self.dispatch(func, types, args, kwargs or {})
