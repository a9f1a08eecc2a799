"""Maps frozen weights from files, so that the system may drop their pages and read them again."""

from __future__ import annotations

import math
import mmap
import os
import time
import warnings
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fsdp_trainer.contracts import Shape
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.job_memory import job_memory
from fsdp_trainer.tensors import Extent


def file_identity(path: Path) -> list[str | int]:
    """Returns what any later change to the file alters. No program can set a `ctime` back."""
    found = path.stat()
    # A write within the same tick of the file system's clock would leave the times as they are.
    tick = 0.02 if found.st_ctime_ns % 10**9 else 2.0
    if abs(time.time() - found.st_ctime) < tick:
        time.sleep(tick)
    return [str(path.resolve()), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def page_in(tensors: Collection[Tensor]) -> None:
    """Reads mapped tensors in order, if they fit, so that no step waits for scattered pages."""
    if tensors and sum(tensor.nbytes for tensor in tensors) < job_memory().available:
        for tensor in tensors:
            tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].sum()


class _File:
    """Stays readable if its name is deleted or given to another file."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.opened_as = self.stamp()
        # Pages that could be written would count against the limit of committed memory.
        self.pages = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

    def stamp(self) -> tuple[int, int]:
        found = os.fstat(self.descriptor)
        return found.st_size, found.st_mtime_ns


class MappedTensors:
    """A source whose tensors a backend may keep where they lie."""

    def __init__(
        self, extents: Mapping[str, Extent] = {}, shapes: Mapping[str, Shape] = {}
    ) -> None:
        self.shapes = {name: shapes[name] for name in extents}
        self._extents = extents
        self._files = {path: _File(path) for path in {each.path for each in extents.values()}}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Returns a copy, since pages that were read through the map would stay resident."""
        path, offset, dtype = self._extents[name]
        out = torch.empty(stop - start, dtype=dtype)
        left, at = out.view(torch.uint8).numpy().data, offset + start * dtype.itemsize
        while left:
            if not (count := os.preadv(self._files[path].descriptor, [left], at)):
                raise UserError(f"{path}: was truncated while it was being read.")
            left, at = left[count:], at + count
        return out

    def mapped(self, name: str) -> Tensor:
        """Returns the whole tensor. A write to it would end the process."""
        path, offset, dtype = self._extents[name]
        pages, count = self._files[path].pages, math.prod(self.shapes[name])
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # It is read-only.
            flat = torch.frombuffer(pages, dtype=dtype, count=count, offset=offset)
        return flat.view(self.shapes[name])

    def require_unchanged(self) -> None:
        for file in self._files.values():
            if file.stamp() != file.opened_as:
                raise UserError(
                    f"{file.path}: was changed during the run, whose frozen weights are read from "
                    "it. Restore it, then continue from the last checkpoint with --resume."
                )
