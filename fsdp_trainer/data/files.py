"""Bytes from local and remote files: opening, retrying and recognising them again."""

from __future__ import annotations

import bz2
import errno
import gzip
import hashlib
import itertools
import logging
import lzma
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar

from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)
T = TypeVar("T")

PYDOC = "pydoc"
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
RETRY_SECONDS: Sequence[float] = (0.1, 1, 2, 4, 8, 15, 30, 60, 60)

_PASSING = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENETDOWN, errno.EHOSTUNREACH}
_UNREADABLE = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError)
_DIGEST_BYTES = 4 << 20


def is_remote(path: str) -> bool:
    return "://" in path


def suffix(path: str) -> str:
    """In lower case, and without the compression's."""
    stem, last = os.path.splitext(path.partition("?")[0].lower() if is_remote(path) else path)
    return (os.path.splitext(stem)[1] if last.lower() in COMPRESSED else last).lower()


def open_raw(path: str) -> BinaryIO:
    if not is_remote(path):
        return open(path, "rb")
    import fsspec

    system, inner = fsspec.core.url_to_fs(path)
    return system.open(inner, "rb")


def _arrow_codec(name: str) -> Callable[[BinaryIO], Any]:
    # Unlike the zstandard package's reader, this one notices a file that was cut short.
    def decompress(raw: BinaryIO) -> Any:
        import pyarrow

        return pyarrow.CompressedInputStream(raw, name)

    return decompress


def decompressor(head: bytes) -> Callable[[BinaryIO], Any] | None:
    """Chosen by a file's first bytes, since downloads are often unpacked but not renamed."""
    if head.startswith(b"\x1f\x8b"):
        return gzip.open
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        return bz2.open
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return _arrow_codec("zstd")
    return _arrow_codec("lz4") if head.startswith(b"\x04\x22\x4d\x18") else None


@contextmanager
def open_bytes(path: str, offset: int = 0) -> Iterator[BinaryIO]:
    """The decompressed content, from `offset` on."""
    with open_raw(path) as raw:
        decompress = decompressor(raw.read(10))
        raw.seek(0 if decompress else offset)
        if decompress is None:
            yield raw
            return
        with decompress(raw) as file:
            while offset and (skipped := len(file.read(min(offset, 1 << 20)))):
                offset -= skipped
            yield file


def _may_pass(path: str, error: Exception) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if not is_remote(path):
        return getattr(error, "errno", None) in _PASSING
    # Each remote file system has exceptions of its own, so name those that will not pass.
    status = getattr(getattr(error, "response", None), "status_code", None)
    lasting = FileNotFoundError | PermissionError | ValueError | ImportError | gzip.BadGzipFile
    return not isinstance(error, lasting) and status not in (401, 403, 404)


def wait_or_give_up(path: str, error: Exception, failures: int) -> None:
    """Return when it is time for another try at a read that has failed `failures` times before."""
    if isinstance(error, UserError) or not (is_remote(path) or isinstance(error, _UNREADABLE)):
        raise error
    cause = (getattr(error, "strerror", None) or str(error) or repr(error)).strip().rstrip(".")
    if not _may_pass(path, error):
        raise UserError(
            f"{path}: cannot be read: {cause}.\nCheck that the file is whole and readable."
        ) from error
    if failures >= len(RETRY_SECONDS):
        raise UserError(
            f"{path}: still cannot be read after {failures + 1} tries: {cause}.\n"
            "Check the disk or the connection, then resume."
        ) from error
    logger.warning("%s: %s. Trying again in %g s.", path, cause, RETRY_SECONDS[failures])
    time.sleep(RETRY_SECONDS[failures])


def retrying(path: str, read: Callable[..., T], *args: Any) -> T:
    for failures in itertools.count():
        try:
            return read(*args)
        except Exception as error:
            wait_or_give_up(path, error, failures)
    raise AssertionError


def read_range(path: str, offset: int, size: int) -> bytes:
    """Opens the file each time: any number of shards then needs one descriptor and no map."""

    def read() -> bytes:
        with open_raw(path) as file:
            file.seek(offset)
            return file.read(size)

    return retrying(path, read)


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    """At most `most` of them, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


def digest(paths: Sequence[str]) -> str:
    """Of every file's size and a bounded sample of content, which for a small corpus is all."""
    state = hashlib.sha256()
    local = [path for path in paths if not is_remote(path)]
    remote = [path for path in paths if is_remote(path)]
    sizes = {path: retrying(path, os.path.getsize, path) for path in local}
    state.update(repr([sizes[path] for path in local]).encode())
    sample = local if sum(sizes.values()) <= _DIGEST_BYTES else spread(local, 64)
    for path in sample:
        size = sizes[path]
        share = size if sample is local and len(local) > 64 else _DIGEST_BYTES // len(sample)
        if size <= share:
            state.update(read_range(path, 0, size))
            continue
        for offset in spread(range(size - share // 16 + 1), 16):
            state.update(read_range(path, offset, share // 16))
    # Asking for each remote file's size would cost a request, so names stand in for it.
    state.update(repr([path.partition("?")[0].rpartition("/")[2] for path in remote]).encode())
    for path in spread(remote, 2):
        state.update(read_range(path, 0, 1 << 16))
    return state.hexdigest()[:16]
