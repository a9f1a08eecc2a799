"""Finds this rank's launcher. Import this early, since a dead parent cannot be identified."""

import os
import re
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


def _is_elastic() -> bool:
    """Reads torchrun's command line, since it does not tell its ranks that --nnodes is a range."""
    with suppress(psutil.Error):
        if _LAUNCHERS and "TORCHELASTIC_RUN_ID" in os.environ:
            given = re.search(r"\0--nnodes[=\0]([\d:]+)", "\0".join(_LAUNCHERS[0].cmdline()))
            return (
                len(set((given[1] if given else os.environ.get("PET_NNODES", "")).split(":"))) > 1
            )
    return False


ELASTIC = _is_elastic()
"""Says whether nodes may come and go."""


def has_died() -> bool:
    try:
        return any(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in _LAUNCHERS)
    except psutil.NoSuchProcess:
        return True
