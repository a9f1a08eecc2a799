"""What each token may attend to: as a mask, and as the bounds of documents.

torch's variable-length attention needs the number of documents on the host. So a `reach` that
comes from the host is remembered there, and reading it back makes nobody wait.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_trainer import hardware
from fsdp_trainer.errors import UserError


class Layout(NamedTuple):
    """The documents of all rows, laid end to end."""

    bounds: Tensor
    """Where each begins, and where the last one ends, in int32 on the device."""
    longest: int
    window: int
    """The most earlier tokens that any token sees."""


@dataclass
class _OnHost:
    reach: Tensor
    layouts: dict[int, Layout] = field(default_factory=dict)


# By storage, which stays the same object when autograd saves a tensor.
_remembered = WeakIdKeyDictionary()


def visible(reach: Tensor, first: int = 0) -> Tensor:
    """Returns [rows, 1, queries, keys], for the queries from `first` on and keys up to the last."""
    keys = torch.arange(first + reach.shape[1], device=reach.device)
    distance = keys[first:, None] - keys
    return ((distance >= 0) & (distance <= reach[..., None])).unsqueeze(1)


def _remember(reach: Tensor, host: Tensor) -> Tensor:
    if not reach.is_cpu:
        _remembered[reach.untyped_storage()] = _OnHost(host)
    return reach


def _on_host(reach: Tensor) -> _OnHost | None:
    if reach.is_cpu:
        return _OnHost(reach)
    found: _OnHost | None = _remembered.get(reach.untyped_storage())
    # A view of some rows has the same storage.
    return found if found and found.reach.shape == reach.shape and reach.is_contiguous() else None


def is_known(reach: Tensor) -> bool:
    return _on_host(reach) is not None


def to_device(reach: Tensor, device: torch.device) -> Tensor:
    return _remember(reach.to(device, non_blocking=True), reach)


def within(reach: Tensor, window: int) -> Tensor:
    """Limits each token to a window of that many, itself included. The result is int32."""
    limited = reach.to(torch.int32, copy=True).clamp_(max=window - 1)
    known = None if reach.is_cpu else _on_host(reach)
    return _remember(limited, known.reach.clamp(max=window - 1)) if known else limited


def layout(reach: Tensor, rows: int) -> Layout:
    """For a `reach` of [rows or 1, length]. It waits for the GPU if the host has no copy."""
    known = _on_host(reach) or _OnHost(reach.cpu())
    if rows not in known.layouts:
        columns = torch.arange(reach.shape[1], device=hardware.CPU)
        seen = torch.minimum(known.reach.expand(rows, -1), columns).flatten()
        places, window = torch.arange(len(seen), device=hardware.CPU), int(seen.max())
        begins = torch.where(seen == 0, places, 0).cummax(0).values
        if not torch.equal(seen, (places - begins).clamp(max=window)):
            raise UserError("A row's positions must count up by one from 0 in each document.")
        bounds = torch.cat([places[seen == 0], places[-1:] + 1]).int()
        on_device = hardware.pin(bounds, reach.device).to(reach.device, non_blocking=True)
        known.layouts[rows] = Layout(on_device, int(bounds.diff().max()), window)
    return known.layouts[rows]
