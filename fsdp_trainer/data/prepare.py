"""Text to token files, on all cores.

The manifest is the record of what is done. It is replaced only after the tokens that it counts
are on disk, so carrying on means cutting the files back to it.
"""

from __future__ import annotations

import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np

from fsdp_trainer.contracts import Tokenizer
from fsdp_trainer.data.chat.fields import holds_conversations
from fsdp_trainer.data.documents import Corpus, Position
from fsdp_trainer.data.fields import TextField
from fsdp_trainer.data.files import suffix
from fsdp_trainer.data.formats import holds_tokens, open_reader
from fsdp_trainer.data.formats.token_headers import TOKEN_SUFFIXES
from fsdp_trainer.data.manifest import (
    NAME,
    TOKENIZER_FOLDER,
    Manifest,
    Split,
    TokenizerRecord,
    load_manifest,
    shard_name,
)
from fsdp_trainer.data.selection import TESTS, Selection, listing, role, roles
from fsdp_trainer.data.sources import Location
from fsdp_trainer.data.tokenizer import choose_bos, identity, load_tokenizer
from fsdp_trainer.data.tokens import IDS, TextStream, TextTokens
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

SHARD_TOKENS = 100_000_000
COMMIT_SECONDS = 5.0
_HEADER = 128  # numpy pads it, so that the count can grow in place.

Progress = Callable[[str, float | None, int], None]
"""Gets the split, the share of it that is done if that is known, and its tokens so far."""


class _ShardWriter:
    """Appends to a split's files, and counts in `split`."""

    def __init__(self, folder: Path, name: str, split: Split, dtype: str, most: int) -> None:
        self._folder, self._name, self._counts = folder, name, split.shards
        self._dtype, self._most = np.dtype(dtype), most
        for index, count in enumerate(self._counts):
            path, size = self._path(index), _HEADER + count * self._dtype.itemsize
            if not path.is_file() or path.stat().st_size < size:
                raise UserError(f"{path}: is missing or cut short. Start again in a new folder.")
            if path.stat().st_size > size:
                os.truncate(path, size)
        counted = {self._path(index) for index in range(len(self._counts))}
        for path in set(folder.glob(f"{name}_{'[0-9]' * 6}.npy")) - counted:
            path.unlink()

    def _path(self, index: int) -> Path:
        return self._folder / shard_name(self._name, index)

    def append(self, ids: np.ndarray) -> None:
        while len(ids):
            if not self._counts or self._counts[-1] == self._most:
                self.sync()
                self._path(len(self._counts)).write_bytes(bytes(_HEADER))
                self._counts.append(0)
            room = self._most - self._counts[-1]
            with self._path(len(self._counts) - 1).open("ab") as file:
                file.write(ids[:room].astype(self._dtype).data)
            self._counts[-1] += len(ids[:room])
            ids = ids[room:]

    def sync(self) -> None:
        if not self._counts:
            return
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._counts[-1],)}
        with self._path(len(self._counts) - 1).open("r+b") as file:
            np.lib.format.write_array_header_1_0(file, header)
            assert file.tell() == _HEADER
            file.flush()
            os.fsync(file.fileno())


def _find_inputs(
    sources: Sequence[Location], split: str | None, val_split: str | None
) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    # A shell has often expanded a glob into these, so names count as they would in a folder.
    names = [os.path.basename(os.path.normpath(source.spec)) for source in sources]
    named = roles(names, sources[0].legacy)
    if "train" not in named:
        named = ["train"] * len(named)
    for source, name in zip(sources, named, strict=True):
        found = source.training(split, val_split)
        if holds_tokens(found.train[0]):
            raise UserError(f"{source.spec}: holds tokens already. Give it as data.train instead.")
        found.announce("INPUT")
        files[name] += found.train
        files["val"] += found.val
    doubtful = [name for name, one in zip(names, named, strict=True) if one != role(name)]
    Selection([], left_out={TESTS: files.pop("test")}, doubtful=doubtful).announce("INPUT")
    if files["val"]:
        logger.info("INPUT: these are validation data: %s", listing(files["val"]))
    return {name: list(dict.fromkeys(paths)) for name, paths in files.items() if paths}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{folder}: another `prepare` is writing here. Wait for it.") from None
        except OSError:
            logger.warning("%s cannot be locked, so run one `prepare` at a time.", folder)
        yield


def _begin(out: Path, fresh: Manifest, tokenizer: Tokenizer) -> Manifest:
    if (earlier := load_manifest(out)) is None:
        for path in out.iterdir():
            if suffix(path.name) in TOKEN_SUFFIXES or path.name == NAME:
                raise UserError(f"{out}: already holds {path.name}. Give --out a new folder.")
        tokenizer.save(str(out / TOKENIZER_FOLDER))
        fresh.save(out)
        return fresh
    before = {"--bos": 0, **earlier.inputs}
    changed = [key for key, value in fresh.inputs.items() if before.get(key) != value]
    if earlier.tokenizer.identity != fresh.tokenizer.identity:
        changed.insert(0, "--tokenizer")
    if changed:
        raise UserError(
            f"{out}: was prepared with another {' and '.join(changed)}.\n"
            "Give --out a new folder, or delete this one."
        )
    logger.info("%s is complete already." if earlier.complete else "Carrying on in %s.", out)
    return earlier


def prepare(
    inputs: Sequence[str],
    tokenizer: str,
    out: str | Path,
    *,
    text_column: str = "text",
    subset: str | None = None,
    split: str | None = None,
    val_split: str | None = None,
    revision: str | None = None,
    holdout: float = 0.0,
    bos: Literal["auto"] | bool = "auto",
    bad_records: int = 0,
    shard_tokens: int = SHARD_TOKENS,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Manifest:
    """The tokens are those that streaming the same text with `data.shuffle=false` gives."""
    out = Path(out).expanduser()
    legacy = (earlier := load_manifest(out)) is not None and earlier.version == 1
    sources = [Location(spec, "INPUT", subset, revision, legacy, str(out)) for spec in inputs]
    files = _find_inputs(sources, split, val_split)
    if holdout and "val" in files:
        raise UserError(f"--holdout: {files['val'][0]} is validation data already. Drop one.")
    if holdout:
        files["val"] = files["train"]
    if holds_conversations(files["train"][0], text_column):
        raise UserError(
            f"{files['train'][0]}: holds conversations, and token files have no place for their "
            "masks.\nGive it to `train` as data.train."
        )
    field, corpora = TextField(text_column), {}
    for name, paths in files.items():
        readers = [open_reader(path, field.columns) for path in paths]
        corpora[name] = Corpus(readers, field, holdout, name == "val", bad_records)
        if corpora[name].is_empty():
            raise UserError(f"{paths[0]}: has no text for `{name}`. Check the input.")
    loaded = load_tokenizer(tokenizer, trust_remote_code)
    bos_id = choose_bos(loaded, False if legacy and bos == "auto" else bos)
    fresh = Manifest(
        tokenizer=TokenizerRecord(
            name=tokenizer,
            identity=identity(loaded),
            vocab_size=loaded.vocab_size,
            eos_id=loaded.eos_id,
        ),
        dtype=np.min_scalar_type(loaded.vocab_size - 1).name,
        inputs={
            "INPUT": "-".join(corpus.digest() for corpus in corpora.values()),
            "--text-column": text_column,
            "--holdout": holdout,
            "--bos": int(bos_id is not None),
            "--shard-tokens": shard_tokens,
        },
        splits={name: Split() for name in corpora},
    )
    try:
        with _locked(out):
            manifest = _begin(out, fresh, loaded)
            for name, corpus in corpora.items():
                stream = TextStream(corpus, loaded, loaded.vocab_size, bos_id)
                for done in _write(stream, manifest, name, out):
                    if progress is not None:
                        progress(name, done, sum(manifest.splits[name].shards))
    except OSError as error:
        raise UserError(
            f"{out}: cannot be written: {error.strerror}.\n"
            "Once that is fixed, the same command carries on."
        ) from error
    return manifest


def _write(stream: TextStream, manifest: Manifest, name: str, out: Path) -> Iterator[float | None]:
    """Yields the share that is done."""
    split, segments = manifest.splits[name], stream.corpus.segments
    writer = _ShardWriter(out, name, split, manifest.dtype, int(manifest.inputs["--shard-tokens"]))
    if split.position is None:
        return
    committed = time.monotonic()
    for chunk, marked in stream.encoded(Position(*split.position)):
        if time.monotonic() - committed >= COMMIT_SECONDS:
            split.position = list(chunk.position)
            writer.sync()
            manifest.save(out)
            committed = time.monotonic()
        writer.append(TextTokens(marked)[:][:, IDS])
        split.documents += sum(document.ends for document in chunk.documents)
        split.bad_records = chunk.bad
        yield chunk.position.segment / segments if segments > 1 else None
    split.position = None
    writer.sync()
    manifest.save(out)
    yield 1.0
