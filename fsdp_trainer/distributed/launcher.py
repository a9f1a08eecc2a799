"""The launcher that started this rank. Import this early: a dead parent cannot be identified."""

import os
from contextlib import suppress

import psutil


def _find() -> list[psutil.Process]:
    if "RANK" not in os.environ:
        return []
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        # `deepspeed` starts the ranks through an inner process, which outlives it.
        if "deepspeed.launcher.launch" in parent.cmdline():
            return [parent, psutil.Process(parent.ppid())]
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return [parent]
    return []


_LAUNCHERS = _find()


def exists() -> bool:
    return bool(_LAUNCHERS)


def has_died() -> bool:
    try:
        return any(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in _LAUNCHERS)
    except psutil.NoSuchProcess:
        return True
