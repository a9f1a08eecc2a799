"""Prefetches an iterator's items in a background thread."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.25


def _produce(items: Iterator[T], results: queue.Queue, stop: threading.Event) -> None:
    while not stop.is_set():
        try:
            results.put((next(items), None))
        except BaseException as error:  # StopIteration too: the reader raises it again.
            results.put((None, error))
            return


def _halt(thread: threading.Thread, results: queue.Queue, stop: threading.Event) -> None:
    stop.set()
    with suppress(queue.Empty):
        while True:
            results.get_nowait()
    # Native code that is still running when the interpreter exits can abort the process.
    if thread is not threading.current_thread():
        thread.join(timeout=5)


class Prefetcher(Generic[T]):
    """Keeps `depth` items ready in a thread, which ends when this object is closed or dropped."""

    def __init__(
        self, items: Iterator[T], depth: int, while_waiting: Callable[[], None] = lambda: None
    ) -> None:
        """`while_waiting` is called periodically while no item is ready, and may raise."""
        # Room for two, so that a stopped thread can always put its last item and exit.
        self._results: queue.Queue = queue.Queue(max(depth, 2))
        self._end: BaseException | None = None
        self._while_waiting = while_waiting
        stop = threading.Event()
        thread = threading.Thread(target=_produce, args=(items, self._results, stop), daemon=True)
        thread.start()
        self._halt = weakref.finalize(self, _halt, thread, self._results, stop)

    def close(self) -> None:
        self._halt()

    def __iter__(self) -> Prefetcher[T]:
        return self

    def __next__(self) -> T:
        while self._end is None:
            try:
                item, self._end = self._results.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                self._while_waiting()
            else:
                if self._end is None:
                    return item
        raise self._end
