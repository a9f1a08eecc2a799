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

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 1 << 20
_POLL_SECONDS = 0.01

_replaced = threading.Event()


def configure(cache_mib: int) -> None:
    """For the whole process, until the next call."""
    global _replaced
    _replaced.set()
    # Huge pages make fresh memory cheaper to touch.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, (32 if cache_mib else 1) * _MIB)
    # With less, each small tensor would move the heap's end. The value is a C int.
    libc.mallopt(_M_TRIM_THRESHOLD, min(max(32, cache_mib), 2047) * _MIB)
    if cache_mib:
        _replaced = threading.Event()
        arguments = (libc, cache_mib * _MIB, _replaced)
        threading.Thread(target=_bound_cache, args=arguments, name="cache", daemon=True).start()


def _bound_cache(libc: ctypes.CDLL, size: int, replaced: threading.Event) -> None:
    process, needed = psutil.Process(), 0
    while not replaced.wait(_POLL_SECONDS):
        if process.memory_info().rss > needed + size:
            libc.malloc_trim(0)
            needed = max(needed, process.memory_info().rss)
