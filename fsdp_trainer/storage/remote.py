"""Makes every request to object storage, and keeps local copies of what is read from `s3://`.

Keys and the endpoint come from the AWS library's own settings, so they never pass through a config.
"""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar

from fsdp_trainer.config.credentials import scrub_text
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_SECONDS: tuple[float, ...] = (0.1, 1, 2, 4, 8, 15, 30, 60, 60)
_ANNOUNCED_BYTES = 100 << 20
_FILES_AT_ONCE = 4

Info = dict[str, Any]


class Missing(UserError):
    """The server says that there is no such object. An outage is never this."""


@dataclass(frozen=True)
class Url:
    """Names an object or a prefix.

    It has the part of `Path`'s interface that finding a run needs.
    """

    path: PurePosixPath  # The bucket, then the key.

    def __post_init__(self) -> None:
        if re.search(":.*@", self.path.as_posix()) and ":" in self.path.parts[0]:
            raise UserError(
                "An s3:// path must not hold credentials. Put them in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY."
            )
        # A local copy goes by the same name, and must stay inside the cache.
        if not self.path.parts or self.path.is_absolute() or ".." in self.path.parts:
            raise UserError(f"{self}: is not of the form s3://BUCKET/KEY, with no `..` in it.")

    @classmethod
    def parse(cls, name: str | Path) -> Url:
        return cls(PurePosixPath(str(name).removeprefix("s3:").lstrip("/")))

    def __str__(self) -> str:
        return f"s3://{self.path}"

    def __truediv__(self, name: str) -> Url:
        return Url(self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Url:
        return Url(self.path.parent) if len(self.path.parts) > 1 else self

    def resolve(self) -> Url:
        return self

    def exists(self) -> bool:
        return bool(_info(self))

    def is_file(self) -> bool:
        return _info(self).get("type") == "file"

    def is_dir(self) -> bool:
        return _info(self).get("type") == "directory"


Place = Path | Url


def is_url(name: object) -> bool:
    return str(name).startswith("s3:/")  # A `Path` keeps only one of the slashes.


def place(name: str | Path) -> Place:
    return Url.parse(name) if is_url(name) else Path(name).expanduser()


def destination(name: str, key: str) -> Place:
    """Returns a place to write to. Any other URL would silently become a local folder."""
    if not is_url(name) and (scheme := re.match(r"\w+://", name)):
        raise UserError(f"{key}: {scheme[0]} cannot be written to. Give a local or an s3:// path.")
    return place(name)


def require_local(name: str | Path, key: str) -> None:
    if isinstance(destination(str(name), key), Url):
        raise UserError(f"{key}: must be a local path here. Copy the result to the bucket after.")


# Requests


def with_retries(call: Callable[[], T], transient: Callable[[Exception], str | None]) -> T:
    """Calls again after longer and longer pauses, and raises the last error if all fail.

    `transient` describes an error that is worth another try, and returns None for any other.
    """
    for pause in RETRY_SECONDS:
        try:
            return call()
        except Exception as error:
            if (problem := transient(error)) is None:
                raise
        logger.warning("%s Trying again in %g s.", problem, pause)
        time.sleep(pause)
    return call()


@cache
def _client(process: int) -> Any:
    """Returns one client for each process, since connections do not survive a fork."""
    try:
        from s3fs import S3FileSystem
    except ImportError as error:
        raise UserError(
            's3:// paths need the extra `s3`. In the checkout, run: pip install ".[s3]"'
        ) from error
    return S3FileSystem(
        skip_instance_cache=True,
        use_listings_cache=False,  # Other machines change the bucket.
        default_block_size=8 << 20,
        max_concurrency=4,  # Each holds a part of 50 MiB in memory.
        config_kwargs={"retries": {"max_attempts": 0}},  # `_request` retries, and says so.
    )


def is_transient(error: BaseException | None) -> bool:
    import aiohttp
    from botocore import exceptions

    lost = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
    while error is not None:
        if isinstance(error, exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            timed_out = error.response.get("Error", {}).get("Code") == "RequestTimeout"
            return timed_out or status in (408, 429) or status >= 500
        if isinstance(error, (*lost, aiohttp.ClientError, ConnectionError, TimeoutError)):
            return True
        error = error.__cause__
    return False


def _request(url: Url, done: str, call: Callable[[Any], Any], patient: bool = True) -> Any:
    def problem(error: Exception) -> str:
        said = getattr(error, "strerror", None) or str(error) or repr(error)
        return scrub_text(f"{url}: cannot be {done}: {' '.join(said.split()).rstrip('.')}.")

    def transient(error: Exception) -> str | None:
        missing = isinstance(error, FileNotFoundError)
        return problem(error) if patient and not missing and is_transient(error) else None

    client = _client(os.getpid())
    try:
        return with_retries(lambda: call(client), transient)
    except FileNotFoundError as error:
        raise Missing(f"{url}: cannot be {done}: no such object or bucket.") from error
    except Exception as error:
        raise UserError(
            f"{problem(error)}\nCheck the connection, AWS_ENDPOINT_URL and the AWS credentials."
        ) from error


def _info(url: Url) -> Info:
    try:
        return dict(_request(url, "read", lambda s3: s3.info(str(url))))
    except Missing:
        return {}


def objects(url: Url) -> dict[str, Info]:
    """Lists the objects under a prefix, by the rest of their keys."""
    found, prefix = (
        _request(url, "listed", lambda s3: s3.find(str(url), detail=True)),
        f"{url.path}/",
    )
    return {
        key.removeprefix(prefix): info
        for key, info in found.items()
        if key.startswith(prefix) and not key.endswith("/")  # Consoles make those as folders.
    }


def glob(pattern: Url) -> list[str]:
    found = _request(pattern, "listed", lambda s3: s3.glob(str(pattern), detail=True))
    return [f"s3://{key}" for key, info in found.items() if info["type"] == "file"]


def open_object(name: str) -> BinaryIO:
    """Opens an object for a reader that does its own retrying."""
    return _client(os.getpid()).open(name, "rb")


def read(url: Url, retry: bool = True) -> bytes:
    return _request(url, "read", lambda s3: s3.cat_file(str(url)), retry)


def write(url: Url, contents: bytes) -> None:
    _request(url, "written", lambda s3: s3.pipe_file(str(url), contents))


def upload(path: Path, url: Url, retry: bool = True) -> None:
    _request(url, "written", lambda s3: s3.put_file(str(path), str(url)), retry)


def download(url: Url, path: Path) -> None:
    _request(url, f"copied to {path.parent}", lambda s3: s3.get_file(str(url), str(path)))


def copy(source: Url, target: Url) -> None:
    _request(target, "written", lambda s3: s3.cp_file(str(source), str(target)))


def remove(url: Url) -> None:
    _request(url, "deleted", lambda s3: s3.rm_file(str(url)))


# Local copies


def cache_folder() -> Path:
    folder = os.environ.get("FSDP_TRAINER_CACHE") or "~/.cache/fsdp-trainer"
    return Path(folder).expanduser().absolute()


@contextmanager
def caching() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{cache_folder()}: cannot be written: {error.strerror}. Free disk space, or set "
            "FSDP_TRAINER_CACHE to another folder."
        ) from error


def working_folder(where: Place) -> Path:
    """Returns where a run writes its files: its folder itself, or a staging folder for it."""
    return cache_folder() / "staging" / where.path if isinstance(where, Url) else where


def copy_of(where: Place) -> Path:
    """Returns where `local` puts it."""
    return cache_folder() / "copies" / where.path if isinstance(where, Url) else where


def origin(name: str) -> str:
    """Returns the URL of a local copy, which is what another machine needs.

    Other names are unchanged.
    """
    path, copies = Path(name), cache_folder() / "copies"
    return str(Url.parse(path.relative_to(copies))) if path.is_relative_to(copies) else name


def _refresh(url: Url, info: Info) -> None:
    """Downloads unless the copy is current. Of a node's ranks, one does and the others wait."""
    path = copy_of(url)
    record = cache_folder() / "downloads" / hashlib.sha256(str(url).encode()).hexdigest()

    def state() -> str:
        stat = path.stat() if path.is_file() else None
        return repr((1, info.get("ETag"), info["size"], stat and (stat.st_size, stat.st_mtime_ns)))

    with caching():
        record.parent.mkdir(parents=True, exist_ok=True)
        with record.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if file.read() == state():
                return
            if info["size"] >= _ANNOUNCED_BYTES:
                logger.info("Downloading %s (%s MiB).", url, f"{info['size'] >> 20:,}")
            download(url, draft := record.with_suffix(".part"))
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)
            file.truncate(0)
            file.write(state())


def local(where: Place, wanted: Callable[[str], object] = lambda name: True) -> Path:
    """Returns a path as it is, or a current copy of the object or of a prefix's wanted ones."""
    if isinstance(where, Path):
        return where
    path, info = copy_of(where), _info(where)
    if info.get("type") == "file":
        _refresh(where, info)
        return path
    found = objects(where) if info else {}
    with caching():
        if not found:
            shutil.rmtree(path, ignore_errors=True)
            path.unlink(missing_ok=True)
            raise Missing(f"{where}: does not exist. Check the path.")
        path.mkdir(parents=True, exist_ok=True)
        for old in list(path.rglob("*")):
            if old.is_file() and old.relative_to(path).as_posix() not in found:
                old.unlink(missing_ok=True)
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(lambda name: _refresh(where / name, found[name]), filter(wanted, found)))
    return path


def local_if_there(where: Place) -> Path:
    """Acts as `local`, but what is not in the bucket is merely not at the path either."""
    try:
        return local(where)
    except Missing:
        return copy_of(where)
