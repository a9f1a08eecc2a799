"""Says how much host memory this job may use: the machine's, cut down by every cgroup above it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

PROC = Path("/proc/self")
_NO_LIMIT = 1 << 63


class Memory(NamedTuple):
    total: int
    available: int
    with_swap: int


def _cgroups() -> Iterator[Path]:
    """Yields the folders of this process's memory cgroup, and of the ancestors that it can see."""
    if not (PROC / "cgroup").exists():
        return
    own: dict[str, Path] = {}
    for line in (PROC / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), Path(path))  # Version 2 names no controller.
    for line in (PROC / "mountinfo").read_text(errors="replace").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2":
            group = own.get("")
        elif kind == "cgroup" and "memory" in options.split(","):
            group = own.get("memory")
        else:
            continue
        # A container may have only its own part of the tree mounted.
        if group is not None and group.is_relative_to(root):
            inner = group.relative_to(root)
            yield from (mount / one for one in (inner, *inner.parents))


def _number(path: Path) -> int:
    text = path.read_text().strip() if path.exists() else "max"
    return _NO_LIMIT if text == "max" else int(text)


def _allowed_by(folder: Path, swap: int) -> Memory:
    lines = (folder / "memory.stat").read_text().splitlines()
    stat = {name: int(count) for name, count in map(str.split, lines)}
    if (folder / "memory.limit_in_bytes").exists():
        # These count ancestors too, even those that a container hides.
        limit = stat["hierarchical_memory_limit"]
        with_swap = stat.get("hierarchical_memsw_limit", _NO_LIMIT)
        charged = _number(folder / "memory.usage_in_bytes")
        cache = stat["total_active_file"] + stat["total_inactive_file"]
    else:
        limit = _number(folder / "memory.max")
        with_swap = limit + _number(folder / "memory.swap.max")
        charged = int((folder / "memory.current").read_text())
        cache = stat["active_file"] + stat["inactive_file"]
    # The kernel drops cached files before it kills anything. Shared memory is on neither list.
    return Memory(limit, max(limit - charged + cache, 0), min(with_swap, limit + swap))


def job_memory() -> Memory:
    machine, swap = psutil.virtual_memory(), psutil.swap_memory().total
    limits = [Memory(machine.total, machine.available, machine.total + swap)]
    for folder in _cgroups():
        # The root has no limit, and a sandbox may show a cgroup without its statistics.
        with suppress(OSError, KeyError):
            limits.append(_allowed_by(folder, swap))
    return Memory(*map(min, zip(*limits, strict=True)))
