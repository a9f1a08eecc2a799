"""Stops a chat template that loops. Jinja's sandbox limits one `range`, but not loops in loops.

Signals reach only the main thread, and tracing would slow every conversation. So a watching thread
raises an exception in the thread that renders.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from fsdp_trainer.errors import UserError

TICK = 0.25
_ticks_left: dict[int, Iterator[int]] = {}


class TemplateLoops(UserError):
    def __init__(self) -> None:
        super().__init__(
            "data.chat_template: the template was stopped after running for seconds on one "
            "conversation.\nLook for a loop in it that does not end, or give another template."
        )


def _watch() -> None:
    """A tick is time that the process ran, so a busy machine or a suspended job uses none up."""
    while True:
        start = time.process_time()
        time.sleep(TICK)
        while _ticks_left and time.process_time() - start < TICK:
            time.sleep(TICK / 4)
        for thread, ticks in _ticks_left.copy().items():
            if next(ticks, None) is None and _ticks_left.pop(thread, None) is not None:
                error = ctypes.py_object(TemplateLoops)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error)


@cache
def _start_watching(process: int) -> None:
    threading.Thread(target=_watch, name=f"template-watch-{process}", daemon=True).start()


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    _start_watching(os.getpid())
    thread = threading.get_ident()
    _ticks_left[thread] = iter(range(round(seconds / TICK)))
    try:
        yield
    finally:
        _ticks_left.pop(thread, None)
