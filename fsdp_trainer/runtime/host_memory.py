"""Keeps a process's resident memory close to what its tensors need.

Left alone, glibc serves tensors of up to 32 MiB from its heap, where freed ones leave holes that
stay resident: a fifth more memory or worse, which no plan can predict. Giving each tensor pages of
its own avoids that, but every one is then faulted in anew. A cache is the middle way: the heap is
used, and its holes are given back whenever they would raise the peak by more than the cache's size.
"""

from __future__ import annotations

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MIB = 1 << 20
_POLL_SECONDS = 0.01
_AUTO_SHARE, _AUTO_LEAST = 0.1, 128 * _MIB
"""A small run's holes are a larger share of it, and giving them back would halve its speed."""

CacheSize = int | Literal["auto"]


def cache_bytes(size: CacheSize, needed: int, on_gpu: bool) -> int:
    """Returns the most that a cache adds to a run whose host memory would peak at `needed`."""
    if size != "auto":
        return size * _MIB
    return 0 if on_gpu else int(max(needed * _AUTO_SHARE, min(needed, _AUTO_LEAST)))


def _glibc() -> ctypes.CDLL | None:
    """Returns None if there is none to tune, or the user has tuned it."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        return None
    return ctypes.CDLL(None)


def configure() -> None:
    """From now on, a freed tensor of 1 MiB or more goes straight back to the system."""
    # Huge pages make fresh memory cheaper to touch.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 1 << 16)
        libc.mallopt(_M_MMAP_THRESHOLD, _MIB)
        # With less, each small tensor would move the heap's end.
        libc.mallopt(_M_TRIM_THRESHOLD, 32 * _MIB)


@contextmanager
def cache(size: CacheSize, on_gpu: bool) -> Iterator[None]:
    """Reuses freed memory in the whole process. It is given back when the block ends."""
    libc = _glibc()
    if libc is None or size == 0 or (size == "auto" and on_gpu):
        yield
        return
    process, ended = psutil.Process(), threading.Event()

    def held() -> int:
        """Leaves out the pages of files, such as mapped weights."""
        found = process.memory_info()
        return int(found.rss - found.shared)

    idle = held()

    def bound() -> None:
        needed = 0
        while not ended.wait(_POLL_SECONDS):
            if held() - idle > needed + cache_bytes(size, needed, on_gpu):
                libc.malloc_trim(0)
                needed = max(needed, held() - idle)

    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    watcher = threading.Thread(target=bound, name="host cache", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        configure()
        libc.malloc_trim(0)
