"""Reads bytes from local and remote files, with retries, and recognises them by a digest."""

from __future__ import annotations

import bz2
import errno
import gzip
import hashlib
import logging
import lzma
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar

import filetype
import fsspec
import pyarrow as pa
from fsspec.spec import AbstractBufferedFile

from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote as s3

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Six minutes in all, because the Hub counts requests in windows of five.
RETRY_SECONDS: tuple[float, ...] = (0.1, 1, 2, 4, 8, 15, 30, 60, 60, 60, 60, 60)
_LONGEST_PAUSE = 300

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")

# Unlike the zstandard package's reader, Arrow's notices a file that was cut short.
DECOMPRESSORS: dict[str | None, Callable[[BinaryIO], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda raw: pa.CompressedInputStream(raw, "zstd"),
    "lz4": lambda raw: pa.CompressedInputStream(raw, "lz4"),
}
_TRANSIENT = (
    errno.EIO,
    errno.ESTALE,
    errno.EAGAIN,
    errno.EBUSY,
    errno.ENETDOWN,
    errno.EHOSTUNREACH,
)
_PERMANENT = (FileNotFoundError, PermissionError, ValueError, ImportError, gzip.BadGzipFile)
_UNREADABLE = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError)
_SAMPLE_BYTES = 4 << 20
_READ_AHEAD_BYTES = 8 << 20


def is_remote(path: str) -> bool:
    return "://" in path


def name_of(path: str) -> str:
    """Returns a path's last part, without a URL's query, which may be a credential."""
    return os.path.basename(os.path.normpath(path.partition("?")[0] if is_remote(path) else path))


def suffix(path: str) -> str:
    """Returns the suffix in lower case, and without the compression's."""
    stem, last = os.path.splitext(path.partition("?")[0].lower() if is_remote(path) else path)
    return (os.path.splitext(stem)[1] if last.lower() in COMPRESSED else last).lower()


def file_type(head: bytes) -> str | None:
    """Returns `gz`, `zip`, `png`, ... by content: downloads are often unpacked but not renamed."""
    return filetype.guess_extension(head)


class _S3Object(AbstractBufferedFile):
    def __init__(self, url: s3.Url) -> None:
        if not (info := s3.head(url)):
            raise s3.Missing(f"{url}: cannot be read: no such object or bucket.")
        self._url, self._etag = url, info["ETag"]
        super().__init__(None, str(url), block_size=_READ_AHEAD_BYTES, size=info["Size"])

    def _fetch_range(self, start: int, end: int) -> bytes:
        return s3.read_range(self._url, self._etag, start, end) if start < end else b""


def open_raw(path: str) -> BinaryIO:
    if not is_remote(path):
        return open(path, "rb")
    if s3.is_url(path):
        return _S3Object(s3.Url.parse(path))
    system, inner = fsspec.core.url_to_fs(path)
    return system.open(inner, "rb")


@contextmanager
def _decompressed(raw: BinaryIO, offset: int) -> Iterator[BinaryIO]:
    decompress = DECOMPRESSORS.get(file_type(raw.read(64)))
    raw.seek(0 if decompress else offset)
    if decompress is None:
        yield raw
        return
    with decompress(raw) as file:
        while offset and (skipped := len(file.read(min(offset, 1 << 20)))):
            offset -= skipped
        yield file


@contextmanager
def open_bytes(path: str, offset: int = 0) -> Iterator[BinaryIO]:
    """Opens the decompressed content, from `offset` on."""
    with open_raw(path) as raw, _decompressed(raw, offset) as file:
        yield file


def stored_size(path: str) -> int:
    with open_raw(path) as raw:
        return raw.seek(0, os.SEEK_END)


def content_size(path: str) -> float:
    """Estimates the size after decompression, from the ratio at the file's start."""
    with open_raw(path) as raw, _decompressed(raw, 0) as file:
        return len(file.read(_SAMPLE_BYTES)) / max(raw.tell(), 1) * stored_size(path)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def http_status(error: Exception) -> int | None:
    """Finds the status among an error's causes, since libraries wrap it, often as not found."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if status := getattr(response, "status_code", None) or getattr(cause, "status", None):
            return int(status)
    return None


def is_transient(error: Exception, remote: bool) -> bool:
    if not remote:
        lost = isinstance(error, ConnectionError | TimeoutError)
        return lost or getattr(error, "errno", None) in _TRANSIENT
    from huggingface_hub.errors import OfflineModeIsEnabled

    if (status := http_status(error)) and status >= 400:
        return status in (408, 429) or status >= 500
    # Each remote file system has exceptions of its own, so the permanent ones are named.
    *_, root = _causes(error)
    return not isinstance(root, (*_PERMANENT, OfflineModeIsEnabled))


def describe(error: Exception) -> str:
    if status := http_status(error):
        return f"the server answered {status}"
    text = getattr(error, "strerror", None) or str(error) or repr(error)
    return " ".join(text.split()).rstrip(".")


def _seconds_asked(error: Exception) -> int:
    """Returns how long the Hub says that its rate limit will last."""
    from huggingface_hub.utils import parse_ratelimit_headers

    for cause in _causes(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
            return min(limit.reset_in_seconds, _LONGEST_PAUSE)
    return 0


def with_retries(call: Callable[[], T], transient: Callable[[Exception], str | None]) -> T:
    """Calls again after longer and longer pauses, and raises the last error if all fail.

    `transient` describes an error that is worth another try, and returns None for any other.
    """
    for least in RETRY_SECONDS:
        try:
            return call()
        except Exception as error:
            if (problem := transient(error)) is None:
                raise
            pause = max(least, _seconds_asked(error))
        logger.warning("%s Trying again in %g s.", problem, pause)
        time.sleep(pause)
    return call()


def _may_pass(path: str, error: Exception) -> bool | None:
    """Returns whether a failed read may succeed later, or None for any other kind of error."""
    if isinstance(error, UserError) or not (is_remote(path) or isinstance(error, _UNREADABLE)):
        return None
    # The client of S3 retries its requests, which leaves a reply that broke off, as on a disk.
    return is_transient(error, is_remote(path) and not s3.is_url(path))


def retrying(path: str, read: Callable[..., T], *args: Any) -> T:
    """Returns `read(*args)`. It waits out an outage, and names `path` if the read fails."""

    def transient(error: Exception) -> str | None:
        return f"{path}: {describe(error)}." if _may_pass(path, error) else None

    try:
        return with_retries(lambda: read(*args), transient)
    except Exception as error:
        if (outage := _may_pass(path, error)) is None:
            raise
        if outage:
            raise UserError(
                f"{path}: still cannot be read after {len(RETRY_SECONDS) + 1} tries: "
                f"{describe(error)}.\nCheck the disk or the connection, then resume."
            ) from error
        raise UserError(
            f"{path}: cannot be read: {describe(error)}.\n"
            "Check that the file is whole and readable."
        ) from error


def read_range(path: str, offset: int, size: int) -> bytes:
    """Opens the file each time: any number of shards then needs one descriptor and no map."""

    def read() -> bytes:
        with open_raw(path) as file:
            file.seek(offset)
            return file.read(size)

    return retrying(path, read)


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    """Returns at most `most` of them, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


def digest(paths: Sequence[str]) -> str:
    """Hashes every file's size and a bounded sample of content, which for a small corpus is all."""
    state = hashlib.sha256()
    local = [path for path in paths if not is_remote(path)]
    remote = [path for path in paths if is_remote(path)]
    sizes = {path: retrying(path, os.path.getsize, path) for path in local}
    state.update(repr([sizes[path] for path in local]).encode())
    sample = local if sum(sizes.values()) <= _SAMPLE_BYTES else spread(local, 64)
    for path in sample:
        size = sizes[path]
        share = size if sample is local and len(local) > 64 else _SAMPLE_BYTES // len(sample)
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
