"""Measures where time goes. Laps follow each other with no gap, on the device's own clock."""

from __future__ import annotations

from collections import defaultdict, deque
from time import thread_time

from fsdp_trainer.distributed.world import World
from fsdp_trainer.runtime import hardware

DATA, COMPUTE, COMMUNICATION = "data", "compute", "communication"
OPTIMIZER, SAVING, EVALUATION, OTHER = "optimizer", "saving", "evaluation", "other"
_MOST_PENDING = 1024


class Laps:
    def __init__(self, world: World) -> None:
        self._device = world.device
        # A CPU's training thread sleeps only for other ranks. A GPU's waits lie between kernels.
        self._sees_waits = world.device == hardware.CPU and world.size > 1
        self._marks = deque([(OTHER, hardware.mark_time(world.device))])
        self._worked_until = thread_time()
        self._seconds: dict[str, float] = defaultdict(float)
        self._worked: dict[str, float] = defaultdict(float)

    def lap(self, name: str) -> None:
        """The time since the last lap was spent on `name`. The host does not wait."""
        self._marks.append((name, hardware.mark_time(self._device)))
        then, self._worked_until = self._worked_until, thread_time()
        self._worked[name] += self._worked_until - then
        while len(self._marks) > _MOST_PENDING and self._marks[1][1].query():
            self._settle_oldest()

    def _settle_oldest(self) -> None:
        (_, start), (name, end) = self._marks.popleft(), self._marks[0]
        self._seconds[name] += start.elapsed_time(end) / 1000

    def take(self, steps: int) -> dict[str, float]:
        """Returns the seconds per step since the last call. The device must have caught up."""
        while len(self._marks) > 1:
            self._settle_oldest()
        seconds = {name: self._seconds[name] for name in (DATA, COMPUTE, OPTIMIZER)}
        if self._sees_waits:
            waits = {n: max(0.0, seconds[n] - self._worked[n]) for n in (COMPUTE, OPTIMIZER)}
            seconds |= {name: seconds[name] - wait for name, wait in waits.items()}
            seconds[COMMUNICATION] = sum(waits.values())
        seconds |= {name: self._seconds[name] for name in (SAVING, EVALUATION, OTHER)}
        self._seconds.clear()
        self._worked.clear()
        return {f"time/{name}": value / steps for name, value in seconds.items()}
