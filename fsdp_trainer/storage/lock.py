"""Keeps a second process from writing to a run's folder, or to one of prepared data."""

from __future__ import annotations

import fcntl
import logging
import time
from pathlib import Path
from typing import TextIO

from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

LOCK = ".lock"


def lock_folder(folder: Path, refusal: str, patience: float = 0) -> TextIO:
    """Creates and locks the folder until the returned file is closed.

    If another process still holds it after `patience` seconds, `refusal` is raised. The kernel
    releases the lock when its holder dies, so there is never a stale one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    file, deadline = (folder / LOCK).open("a"), time.monotonic() + patience
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            if time.monotonic() < deadline:
                time.sleep(0.1)
                continue
            file.close()
            raise UserError(refusal) from None
        except OSError:
            logger.warning("%s has no file locks; never start two runs in it.", folder)
        return file
