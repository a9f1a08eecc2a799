"""Finds a rank that hangs, and ends the run with its name.

A rank that has begun no collective for a while polls the others through the store. Each rank's
background thread answers with how many collectives it has begun in each group. A rank hangs if it
gives no answer, or if it is behind in some group and ahead in none: it is waited for, and waits for
nobody. Ranks that are all busy for long, as when they compile, are level, and are left alone.
"""

from __future__ import annotations

import json
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from fsdp_trainer.contracts import Json
from fsdp_trainer.distributed import rendezvous, shutdown
from fsdp_trainer.runtime.private.torch import collectives_begun, process_groups

PATIENT_MINUTES = 25.0
"""This is the least limit while a rank starts or saves, when it may move files for the others."""
ANSWER_SECONDS = 20.0
_TICK_SECONDS = 1.0
_NCCL_MINUTES = 10.0

_patient = False


@contextmanager
def patient() -> Iterator[None]:
    global _patient
    before, _patient = _patient, True
    try:
        yield
    finally:
        _patient = before


def _counts() -> dict[str, int]:
    return {group.group_name: collectives_begun(group) for group in process_groups()}


def awaited(counts: Mapping[int, Mapping[str, int]]) -> tuple[list[int], list[int]]:
    """Returns the ranks that wait for another, and those that are waited for and do not wait."""
    groups: dict[str, dict[int, int]] = {}
    for rank, own in counts.items():
        for name, count in own.items():
            groups.setdefault(name, {})[rank] = count
    ahead: set[int] = set()
    behind: set[int] = set()
    for members in groups.values():
        least, most = min(members.values()), max(members.values())
        ahead |= {rank for rank, count in members.items() if count > least}
        behind |= {rank for rank, count in members.items() if count < most}
    # If all of them wait, each for another, none is more to blame.
    return sorted(ahead), sorted(behind - ahead or behind)


class _Watchdog:
    def __init__(self, minutes: float) -> None:
        self._minutes, self._trainer = minutes, threading.get_ident()
        self._answer_seconds = min(ANSWER_SECONDS, max(60 * minutes, 3 * _TICK_SECONDS))
        self._extended: set[str] = set()
        self.ended = threading.Event()

    def _limit(self) -> float:
        return 60 * max(self._minutes, PATIENT_MINUTES if _patient else 0.0)

    def _stores(self) -> Iterator[dist.Store]:
        """Yields the store at every tick, once the ranks have met."""
        while not self.ended.wait(_TICK_SECONDS):
            if (store := shutdown.shared_store()) is not None:
                yield store

    def answer(self) -> None:
        answered = 0
        with suppress(RuntimeError):  # The store is gone, which `watch` reports if it matters.
            for store in self._stores():
                if (poll := store.add("poll", 0)) > answered and dist.is_initialized():
                    stack = traceback.format_stack(sys._current_frames()[self._trainer], 6)
                    state = {"counts": _counts(), "limit": self._limit(), "stack": "".join(stack)}
                    state |= {"poll": poll, "host": socket.gethostname()}
                    store.set(f"answer/{dist.get_rank()}", json.dumps(state))
                    answered = poll

    def _extend_timeouts(self) -> None:
        """Raises each group's timeout, or the collectives would give up first and name nobody."""
        for group in process_groups():
            if group.group_name not in self._extended:
                self._extended.add(group.group_name)
                least = PATIENT_MINUTES if dist.get_backend(group) == "gloo" else _NCCL_MINUTES
                with suppress(RuntimeError):  # A backend such as MPI has no timeout to set.
                    group.set_timeout(timedelta(minutes=max(self._minutes, least) + 5))

    def watch(self) -> None:
        counts: dict[str, int] = {}
        waited, called, then = 0.0, 0.0, time.monotonic()
        for store in self._stores():
            self._extend_timeouts()
            now = time.monotonic()
            # Time in which the whole job was suspended is no wait.
            waited, then = waited + min(now - then, 2 * ANSWER_SECONDS), now
            if counts != (counts := _counts()) or not counts:
                waited = 0.0
            if waited >= 60 * self._minutes and now - called >= self._answer_seconds:
                called, message = now, self._judge(self._poll(store), waited)
                if message and counts == _counts() and not self.ended.is_set():
                    shutdown.fail(1, f"error: {message}")

    def _poll(self, store: dist.Store) -> dict[int, Json]:
        """Polls in its own thread, since a store on a frozen node blocks its caller for good."""
        answers: dict[int, Json] = {}
        size, deadline = dist.get_world_size(), time.monotonic() + self._answer_seconds

        def collect() -> None:
            with suppress(RuntimeError):
                poll = store.add("poll", 1)
                while len(answers) < size and time.monotonic() < deadline:
                    time.sleep(_TICK_SECONDS / 4)
                    for rank in set(range(size)) - answers.keys():
                        key = f"answer/{rank}"
                        if (
                            store.check([key])
                            and (got := json.loads(store.get(key)))["poll"] >= poll
                        ):
                            answers[rank] = got

        thread = threading.Thread(target=collect, name="poll", daemon=True)
        thread.start()
        thread.join(self._answer_seconds + _TICK_SECONDS)
        return dict(answers)

    def _judge(self, answers: Mapping[int, Json], waited: float) -> str | None:
        me = dist.get_rank()
        silent = [rank for rank in range(dist.get_world_size()) if rank not in answers]
        waiting, hung = awaited({rank: answer["counts"] for rank, answer in answers.items()})
        stack = ""
        if silent and waited < self._limit():
            return None
        if me in silent:
            holder = "the first node's torchrun" if rendezvous.in_launchers_store() else "rank 0"
            cause = f"{holder}, at {rendezvous.address()}, does not answer: it is frozen or cut off"
        elif silent:
            cause = f"no answer comes from {rendezvous.ranks_named(silent)}: frozen or cut off"
        elif me in waiting and all(waited >= answers[rank]["limit"] for rank in hung):
            hosts = ", ".join(dict.fromkeys(answers[rank]["host"] for rank in hung[:8]))
            cause = f"the others wait for {rendezvous.ranks_named(hung)}, on {hosts}"
            stack = f"Rank {hung[0]} is at:\n{answers[hung[0]]['stack']}"
        else:
            return None
        return (
            f"The run hangs: {cause}. Rank {me} has waited {waited / 60:.3g} minutes.\n{stack}"
            "--resume carries on from the last checkpoint, if there is one. If such a wait is "
            "normal, raise train.hang_minutes."
        )


@contextmanager
def watching(minutes: float) -> Iterator[None]:
    """Watches ranks whose process group we created, before this is entered or inside it."""
    watchdog = _Watchdog(minutes)
    jobs = (watchdog.answer, watchdog.watch) if minutes else ()
    threads = [threading.Thread(target=job, name="hangs", daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        watchdog.ended.set()
        for thread in threads:
            thread.join(_TICK_SECONDS)
