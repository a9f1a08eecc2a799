"""Finds data in object storage.

Text is streamed. Token files are read at random, so they are copied.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fsdp_trainer.data import manifest
from fsdp_trainer.data.files import suffix
from fsdp_trainer.data.formats.token_headers import TOKEN_SUFFIXES
from fsdp_trainer.data.selection import HIDDEN_FOLDER, Selection, select
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.remote import Url


def _is_hidden(name: str) -> bool:
    *folders, file = name.split("/")
    return file.startswith(".") or any(map(HIDDEN_FOLDER.fullmatch, folders))


def selection(spec: str, key: str, text_only: bool = False) -> Selection:
    """Selects among the URLs that an object, a prefix or a glob stands for."""
    url, hidden = Url.parse(spec), []
    stem = str(url).removesuffix(".idx")
    if "*" in spec:
        paths = remote.glob(url)
    elif names := remote.objects(url):
        paths = [f"{url}/{name}" for name in names if not _is_hidden(name)]
        hidden = [f"{url}/{name}" for name in names if _is_hidden(name)]
    elif Url.parse(f"{stem}.idx").is_file():  # Megatron names a pair of files by what they share.
        return Selection([f"{stem}.bin"])
    elif url.is_file():
        return Selection([str(url)])
    else:
        raise UserError(f"{key}: {spec} does not exist. Check the path.")
    found = select(paths, hidden, spec=spec, text_only=text_only)
    if not found.train:
        raise UserError(f"{key}: {spec} holds no data files. Check the path.")
    return found


def _holds_tokens(found: Selection) -> bool:
    return suffix(found.train[0]) in TOKEN_SUFFIXES


def _beside(urls: list[Url]) -> Iterator[Url]:
    """Yields what token files are read with, if it exists."""
    yield from {url.parent / manifest.NAME for url in urls}
    yield from (Url(url.path.with_suffix(".idx")) for url in urls if url.path.suffix == ".bin")


def with_tokens_copied(spec: str, found: Selection) -> Selection:
    if not _holds_tokens(found):
        return found
    source, urls = Url.parse(spec), list(map(Url.parse, found.train + found.val))
    if source.is_dir():
        wanted = {*urls, *_beside(urls)}
        remote.local(source, lambda name: source / name in wanted)
    else:
        for url in urls:
            remote.local(url)
        for url in _beside(urls):
            remote.local_if_there(url)
    copies = [str(remote.copy_of(url)) for url in urls]
    return replace(found, train=copies[: len(found.train)], val=copies[len(found.train) :])


def recorded_tokenizer(spec: str, key: str) -> tuple[str, Url] | None:
    """Returns the name that `prepare` recorded, and where it saved that tokenizer.

    No shard is copied.
    """
    if _holds_tokens(found := selection(spec, key)):
        folder = Url.parse(found.train[0]).parent
        if record := manifest.load_manifest(remote.local_if_there(folder / manifest.NAME).parent):
            return record.tokenizer.name, folder / manifest.TOKENIZER_FOLDER
    return None
