"""How many threads a rank takes, whether or not its launcher has pinned it to cores."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction

from fsdp_trainer.runtime import hardware


def own_cores() -> Collection[int]:
    pinnable = hasattr(os, "sched_getaffinity")
    return os.sched_getaffinity(0) if pinnable else range(hardware.count_cores())


def share(own: Collection[int], on_node: Sequence[Collection[int]]) -> int:
    """Each core is divided among the node's ranks that may run on it."""
    sharers = Counter(core for cores in on_node for core in cores)
    return max(1, int(sum(Fraction(1, sharers[core]) for core in own)))
