"""Keeps frozen weights as runs hold them, and the digests of models, in the user's cache folder.

A file is named KEY-CHECKSUM.safetensors, so one rename commits both, and each start can check it.
"""

from __future__ import annotations

import errno
import hashlib
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from fsdp_trainer.storage import remote
from fsdp_trainer.storage.lock import lock_folder

logger = logging.getLogger(__name__)

_DRAFT = ".partial"
_SPARE_BYTES = 1 << 30
"""The cache leaves this much of its disk to checkpoints and logs."""


def folder() -> Path:
    return remote.cache_folder() / "weights"


def _own_folder(create: bool = False) -> Path:
    """Another user must neither read a private model here, nor vouch for a changed one."""
    path = folder()
    if create:
        path.mkdir(0o700, parents=True, exist_ok=True)
    found = path.stat()
    if found.st_uid != os.getuid():
        raise PermissionError(errno.EACCES, "It belongs to another user")
    if found.st_mode & 0o077:
        path.chmod(0o700)
    return path


def _sealed(signature: str, digest: str) -> str:
    return f"{digest} {hashlib.sha256(f'{signature} {digest}'.encode()).hexdigest()}"


def remembered(signature: str) -> str | None:
    """Returns the digest that was noted for this source, unless the note is damaged."""
    with suppress(OSError, ValueError):
        note = (_own_folder() / f"{signature}.digest").read_text()
        if note == _sealed(signature, digest := note.partition(" ")[0]):
            return digest
    return None


def remember(signature: str, digest: str) -> None:
    with suppress(OSError):  # It can be computed again.
        (_own_folder(create=True) / f"{signature}.digest").write_text(_sealed(signature, digest))


def find(key: str) -> Path | None:
    """Returns the key's file, after checking every byte. A damaged one is removed."""
    with suppress(OSError):
        for path in _own_folder().glob(f"{key}-*.safetensors"):
            with path.open("rb") as file:
                checksum = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
            if path.stem == f"{key}-{checksum}":
                return path
            logger.warning("%s is damaged, and will be written again.", path)
            path.unlink()
    return None


@contextmanager
def locked() -> Iterator[None]:
    """Waits for any other writer. No draft outlasts the block, not even a killed run's."""
    path = _own_folder(create=True)
    with lock_folder(path, "", patience=math.inf):
        try:
            _remove_drafts(path)
            yield
        finally:
            _remove_drafts(path)


def _remove_drafts(path: Path) -> None:
    for draft in path.glob(f"*{_DRAFT}"):
        draft.unlink(missing_ok=True)


def require_room(size: int) -> None:
    if shutil.disk_usage(folder()).free < size + _SPARE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Draft:
    """A file that is written under `locked`, before its key is known."""

    def __init__(self, pieces: Iterable[bytes | memoryview]) -> None:
        self._checksum = xxhash.xxh3_128()
        with tempfile.NamedTemporaryFile(suffix=_DRAFT, dir=folder(), delete=False) as file:
            for piece in pieces:
                file.write(piece)
                self._checksum.update(piece)
            file.flush()
            os.fsync(file.fileno())
        self._path = Path(file.name)

    def commit(self, key: str) -> Path:
        """A run that maps an earlier file of this name keeps what it has."""
        return self._path.replace(folder() / f"{key}-{self._checksum.hexdigest()}.safetensors")
