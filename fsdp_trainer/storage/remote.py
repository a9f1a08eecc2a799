"""Makes every request to object storage, and keeps local copies of what is read from `s3://`."""

from __future__ import annotations

import fcntl
import hashlib
import io
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from fsdp_trainer.config.credentials import scrub_text
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import s3

logger = logging.getLogger(__name__)

_ANNOUNCED_BYTES = 100 << 20
_FILES_AT_ONCE = 4

Info = dict[str, Any]
"""Holds an object's `ETag` and `Size`."""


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
    def bucket(self) -> str:
        return self.path.parts[0]

    @property
    def key(self) -> str:
        return "/".join(self.path.parts[1:])

    @property
    def prefix(self) -> str:
        """Returns what the keys under it begin with."""
        return f"{self.key}/" if self.key else ""

    @property
    def parent(self) -> Url:
        return Url(self.path.parent) if len(self.path.parts) > 1 else self

    def resolve(self) -> Url:
        return self

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return bool(head(self))

    def is_dir(self) -> bool:
        with suppress(Missing), _requests(self, "listed") as client:
            found = client.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix, MaxKeys=1)
            return bool(found.get("Contents")) or not self.key
        return False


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


@contextmanager
def _requests(url: Url, done: str, retry: bool = True) -> Iterator[Any]:
    """Gives the client, and turns what fails even after its retries into a message."""
    try:
        yield s3.client(retry)
    except UserError:
        raise
    except Exception as error:  # botocore, boto3 and s3transfer each have types of their own.
        code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
        if code in ("404", "NoSuchKey", "NoSuchBucket"):
            raise Missing(f"{url}: cannot be {done}: no such object or bucket.") from error
        said = " ".join((getattr(error, "strerror", None) or str(error) or repr(error)).split())
        raise UserError(
            scrub_text(f"{url}: cannot be {done}: {said.rstrip('.')}.")
            + "\nCheck the connection, AWS_ENDPOINT_URL and the AWS credentials."
        ) from error


def head(url: Url) -> Info:
    """Returns nothing unless it is an object."""
    if url.key:
        with suppress(Missing), _requests(url, "read") as client:
            found = client.head_object(Bucket=url.bucket, Key=url.key)
            return {"ETag": found["ETag"], "Size": found["ContentLength"]}
    return {}


def _listed(url: Url, prefix: str) -> dict[str, Info]:
    with _requests(url, "listed") as client:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=url.bucket, Prefix=prefix)
        found = [info for page in pages for info in page.get("Contents", ())]
    # Consoles make keys that end in a slash, as folders.
    return {info["Key"]: info for info in found if not info["Key"].endswith("/")}


def objects(url: Url) -> dict[str, Info]:
    """Lists the objects under a prefix, by the rest of their keys."""
    return {key.removeprefix(url.prefix): info for key, info in _listed(url, url.prefix).items()}


def glob(pattern: Url) -> list[str]:
    from fsspec.utils import glob_translate

    keys = _listed(pattern, re.split(r"[*?[]", pattern.key)[0])
    matches = re.compile(glob_translate(pattern.key)).match
    return [f"s3://{pattern.bucket}/{key}" for key in keys if matches(key)]


def read_range(url: Url, etag: str, start: int, end: int) -> bytes:
    """Reads from that version of the object. A reply that breaks off is a `ConnectionError`."""
    from botocore.exceptions import BotoCoreError
    from urllib3.exceptions import SSLError

    with _requests(url, "read") as client:
        reply = client.get_object(
            Bucket=url.bucket, Key=url.key, Range=f"bytes={start}-{end - 1}", IfMatch=etag
        )
    try:
        return reply["Body"].read()
    except (BotoCoreError, SSLError) as error:  # botocore wraps urllib3's other errors.
        raise ConnectionError("the reply broke off") from error


def read(url: Url, retry: bool = True) -> bytes:
    with _requests(url, "read", retry) as client, io.BytesIO() as file:
        client.download_fileobj(url.bucket, url.key, file, Config=s3.in_parts())
        return file.getvalue()


def download(url: Url, path: Path) -> None:
    with _requests(url, f"copied to {path.parent}") as client, path.open("wb") as file:
        client.download_fileobj(url.bucket, url.key, file, Config=s3.in_parts())


def write(url: Url, contents: bytes) -> None:
    with _requests(url, "written") as client:
        client.put_object(Bucket=url.bucket, Key=url.key, Body=contents)


@contextmanager
def _marked(client: Any, url: Url) -> Iterator[dict[str, Any]]:
    """Gives the arguments that mark a write, by which it is recognised if its last reply is lost.

    The store has then joined the parts, and tells the repeated request that there is no upload.
    """
    mark = secrets.token_hex(16)
    try:
        yield {"Metadata": {"upload": mark}}
    except client.exceptions.ClientError as error:
        if error.operation_name == "CompleteMultipartUpload":
            with suppress(client.exceptions.ClientError):
                if mark in client.head_object(Bucket=url.bucket, Key=url.key)["Metadata"].values():
                    return
        raise


def upload(path: Path, url: Url, retry: bool = True) -> None:
    with (
        _requests(url, "written", retry) as client,
        _marked(client, url) as mark,
        path.open("rb") as file,
    ):
        client.upload_fileobj(file, url.bucket, url.key, mark, Config=s3.in_parts())


def copy(source: Url, target: Url) -> None:
    origin = {"Bucket": source.bucket, "Key": source.key}
    with _requests(target, "written") as client, _marked(client, target) as mark:
        mark["MetadataDirective"] = "REPLACE"
        client.copy(origin, target.bucket, target.key, mark, Config=s3.in_parts())


def remove(url: Url) -> None:
    with _requests(url, "deleted") as client:
        client.delete_object(Bucket=url.bucket, Key=url.key)


# Local copies


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("FSDP_TRAINER_CACHE") or f"{caches}/fsdp-trainer"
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
        return repr((1, info.get("ETag"), info["Size"], stat and (stat.st_size, stat.st_mtime_ns)))

    with caching():
        record.parent.mkdir(parents=True, exist_ok=True)
        with record.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if file.read() == state():
                return
            if info["Size"] >= _ANNOUNCED_BYTES:
                logger.info("Downloading %s (%s MiB).", url, f"{info['Size'] >> 20:,}")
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
    path, info = copy_of(where), head(where)
    if info:
        _refresh(where, info)
        return path
    found = objects(where) if where.is_dir() else {}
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
