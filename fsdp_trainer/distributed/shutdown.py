"""Ends a run early: on a signal, on the launcher's death, or on another rank's failure.

A failure travels through the rendezvous store, not through a collective, because the other ranks
may be waiting in any collective at all. The first rank to post one is the one that shows it.
"""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from fsdp_trainer.config.credentials import scrub_text
from fsdp_trainer.distributed import launcher
from fsdp_trainer.errors import UserError

if TYPE_CHECKING:
    from torch.distributed import Store

POLL_SECONDS = 0.25
ORPHAN_SECONDS = 600.0
"""Ranks may take this long to save once their launcher is gone."""
CLOSING_SECONDS = 60.0
"""And this long after that, since a run ends with collectives and has files to close."""
STORE_SECONDS = 5.0
_FAILURE = "failure"

_store: Store | None = None
_ending = threading.Lock()
_requests: list[StopRequest] = []
_closing_until = 0.0


def _discard_lost_output() -> None:
    """After a hang-up, a write to the terminal, or to a pipe whose reader it ended, would raise."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, select.POLLERR | select.POLLHUP)
    with open(os.devnull, "wb") as nowhere:
        for descriptor, _ in streams.poll(0):
            os.dup2(nowhere.fileno(), descriptor)


class StopRequest:
    """While this is entered, a signal asks the loop to stop instead of ending the process."""

    SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)

    def __init__(self) -> None:
        self.made = False
        self.evicted = False
        """Says whether the request means that this node is going away."""
        self._hung_up = False
        self._interrupted_at: float | None = None

    def is_made(self) -> bool:
        return self.made

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.made = True
        self.evicted |= number in (signal.SIGTERM, signal.SIGHUP)
        if number == signal.SIGHUP:
            self._hung_up = True
            _discard_lost_output()
        if number == signal.SIGINT:
            # A launcher repeats the terminal's Ctrl-C at once; a later one is the user's own.
            if self._interrupted_at is not None and time.monotonic() > self._interrupted_at + 2:
                raise KeyboardInterrupt
            self._interrupted_at = self._interrupted_at or time.monotonic()

    def __enter__(self) -> StopRequest:
        signals = self.SIGNALS if threading.current_thread() is threading.main_thread() else ()
        nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._before = {
            number: signal.signal(number, self._handle)
            for number in signals
            if not (nohup and number == signal.SIGHUP)
        }
        _requests.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        global _closing_until
        _closing_until = time.monotonic() + CLOSING_SECONDS
        _requests.remove(self)
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self._hung_up:
            _discard_lost_output()


def shared_store() -> Store | None:
    """Returns None unless we have created a process group of several ranks."""
    return _store


def share_failures(store: Store) -> None:
    global _store
    _store = store
    watch()


def watch() -> None:
    if _store is not None or launcher.exists():
        _start_watching()


@cache
def _start_watching() -> None:
    threading.Thread(target=_keep_watch, name="watch", daemon=True).start()


def _keep_watch() -> None:
    orphaned_at = None
    reachable = True
    while threading.main_thread().is_alive():
        if launcher.has_died():
            orphaned_at = orphaned_at or time.monotonic()
            is_busy = _requests or time.monotonic() < _closing_until
            if not is_busy or time.monotonic() > orphaned_at + ORPHAN_SECONDS:
                _exit(0 if any(r.made for r in _requests) else 1)
            for request in _requests:
                request.made = request.evicted = True
        elif _store is not None and reachable:
            try:
                if _store.check([_FAILURE]):
                    with _ending:
                        _follow(_store.get(_FAILURE))
            except RuntimeError:
                reachable = False
        time.sleep(POLL_SECONDS)


def _exit(status: int, message: str | None = None) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        if message is not None:
            print(message, file=sys.stderr, flush=True)
    os._exit(status)


def node_name() -> str:
    return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"


def _follow(posted: bytes) -> NoReturn:
    """Exits after another rank's failure. Its message is printed once on each other node."""
    failure = json.loads(posted)
    unseen = failure["node"] != node_name() and os.environ.get("LOCAL_RANK") == "0"
    time.sleep(POLL_SECONDS)  # Let the cause be printed before the launcher reports this exit.
    _exit(failure["status"], failure["message"] if unseen else None)


def fail(status: int, message: str) -> NoReturn:
    """Ends every rank, from any thread."""
    assert _store is not None
    message = scrub_text(message)
    failure = {"rank": os.environ["RANK"], "node": node_name(), "status": status}
    mine = json.dumps(failure | {"message": message})
    with _ending:
        # A store on a frozen node would block this thread for good.
        deadline = threading.Timer(STORE_SECONDS, _exit, (status, message))
        deadline.start()
        with suppress(RuntimeError):
            first = _store.compare_set(_FAILURE, "", mine)
            if first != mine.encode():
                _follow(first)
        deadline.cancel()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: os._exit(status))
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)
        # Exiting at once would break the others' collectives, and the store if it runs here.
        time.sleep(6 * POLL_SECONDS)
        _exit(status)


@contextmanager
def failing_together() -> Iterator[None]:
    """In a process group that we created, an error ends every rank. Otherwise it is raised."""
    try:
        yield
    except Exception as error:
        if _store is None:
            raise
        if isinstance(error, UserError):
            fail(2, f"error: {error}")
        fail(1, f"error on rank {os.environ['RANK']}:\n{traceback.format_exc()}")
