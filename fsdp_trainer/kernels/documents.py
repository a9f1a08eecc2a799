"""What each token may attend to: as a mask, and as the bounds of documents.

torch's variable-length attention needs the number of documents on the host. So a `lookback` that
comes from the host is remembered there, and reading it back makes nobody wait.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import hardware


class Layout(NamedTuple):
    """The documents of all rows, laid end to end."""

    bounds: Tensor
    """Where each begins, and where the last one ends, in int32 on the device."""
    longest: int
    window: int
    """The most earlier tokens that any token sees."""


@dataclass
class _OnHost:
    lookback: Tensor
    layouts: dict[int, Layout] = field(default_factory=dict)


# By storage, which stays the same object when autograd saves a tensor.
_remembered = WeakIdKeyDictionary()


def visible(lookback: Tensor, first: int = 0) -> Tensor:
    """Returns [rows, 1, queries, keys], for the queries from `first` on and keys up to the last."""
    keys = torch.arange(first + lookback.shape[1], device=lookback.device)
    distance = keys[first:, None] - keys
    return ((distance >= 0) & (distance <= lookback[..., None])).unsqueeze(1)


def _remember(lookback: Tensor, host: Tensor) -> Tensor:
    if not lookback.is_cpu:
        _remembered[lookback.untyped_storage()] = _OnHost(host)
    return lookback


def _on_host(lookback: Tensor) -> _OnHost | None:
    if lookback.is_cpu:
        return _OnHost(lookback)
    found: _OnHost | None = _remembered.get(lookback.untyped_storage())
    # A view of some rows has the same storage.
    return (
        found
        if found and found.lookback.shape == lookback.shape and lookback.is_contiguous()
        else None
    )


def is_known(lookback: Tensor) -> bool:
    return _on_host(lookback) is not None


def to_device(lookback: Tensor, device: torch.device) -> Tensor:
    return _remember(lookback.to(device, non_blocking=True), lookback)


def within(lookback: Tensor, window: int) -> Tensor:
    """Limits each token to a window of that many, itself included. The result is int32."""
    limited = lookback.to(torch.int32, copy=True).clamp_(max=window - 1)
    known = None if lookback.is_cpu else _on_host(lookback)
    return _remember(limited, known.lookback.clamp(max=window - 1)) if known else limited


def padded(lookback: Tensor, count: int) -> Tensor:
    """Adds that many tokens to each row, which see only themselves."""
    longer = F.pad(lookback, (0, count))
    known = None if lookback.is_cpu else _on_host(lookback)
    return _remember(longer, F.pad(known.lookback, (0, count))) if known else longer


def layout(lookback: Tensor, rows: int) -> Layout:
    """Takes a `lookback` of [rows or 1, length], and waits for the GPU if the host has no copy."""
    known = _on_host(lookback) or _OnHost(lookback.cpu())
    if rows not in known.layouts:
        columns = torch.arange(lookback.shape[1], device=hardware.CPU)
        seen = torch.minimum(known.lookback.expand(rows, -1), columns).flatten()
        places, window = torch.arange(len(seen), device=hardware.CPU), int(seen.max())
        begins = torch.where(seen == 0, places, 0).cummax(0).values
        if not torch.equal(seen, (places - begins).clamp(max=window)):
            raise UserError("A row's positions must count up by one from 0 in each document.")
        bounds = torch.cat([places[seen == 0], places[-1:] + 1]).int()
        on_device = hardware.pin(bounds, lookback.device).to(lookback.device, non_blocking=True)
        known.layouts[rows] = Layout(on_device, int(bounds.diff().max()), window)
    return known.layouts[rows]
