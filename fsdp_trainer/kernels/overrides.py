"""Takes the place of torch's own operators, so that other libraries' models are served too."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from fsdp_trainer.runtime.private.torch import scoped_library

_replaced: set[tuple[str, str]] = set()


def torch_kernel(name: str, device: torch.device) -> Callable[..., Any]:
    """Returns the kernel that is registered now, which later ones do not hide."""
    key = device.type.upper()
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    return partial(torch.library.get_kernel(f"aten::{name}", key).call_boxed, keys)


@contextmanager
def overriding(device: torch.device, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Holds for the whole process. A kernel gets torch's own one, and then the arguments."""
    key = device.type.upper()
    new = {(name, key) for name in kernels} - _replaced
    _replaced.update(new)
    try:
        with scoped_library("aten", "IMPL") as library:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for name, _ in new:
                    library.impl(name, partial(kernels[name], torch_kernel(name, device)), key)
            yield
    finally:
        _replaced.difference_update(new)
