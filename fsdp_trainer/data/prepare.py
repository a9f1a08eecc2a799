"""Turns text into token files, on all cores.

The manifest is the record of what is done. It is replaced only after the tokens that it counts
are on disk, so carrying on means cutting the files back to it.
"""

from __future__ import annotations

import itertools
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from fsdp_trainer.config.credentials import scrub_text
from fsdp_trainer.contracts import Tokenizer
from fsdp_trainer.data.account import Account
from fsdp_trainer.data.chat.fields import ConversationFields, holds_conversations
from fsdp_trainer.data.documents import Corpus, Position
from fsdp_trainer.data.fields import TextField
from fsdp_trainer.data.files import name_of, suffix
from fsdp_trainer.data.formats import holds_tokens, open_reader
from fsdp_trainer.data.formats.token_headers import TOKEN_SUFFIXES
from fsdp_trainer.data.held_back import require_distinct, training_files
from fsdp_trainer.data.manifest import (
    NAME,
    TOKENIZER_FOLDER,
    Manifest,
    Split,
    TokenizerRecord,
    load_manifest,
    shard_name,
)
from fsdp_trainer.data.selection import TESTS, Selection, is_ambiguous, listing, role, roles
from fsdp_trainer.data.sources import Location
from fsdp_trainer.data.tokenizer import choose_bos, identity, load_tokenizer
from fsdp_trainer.data.tokens import IDS, TextStream, TextTokens
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage.lock import lock_folder

logger = logging.getLogger(__name__)

SHARD_TOKENS = 100_000_000
COMMIT_SECONDS = 5.0
_HEADER = 128  # numpy pads it, so that the count can grow in place.

# Gets the split, the share of it that is done if that is known, and its tokens so far.
Progress = Callable[[str, float | None, int], None]


class _ShardWriter:
    """Appends to a split's files, and counts in `split`."""

    def __init__(self, folder: Path, name: str, split: Split, dtype: str, most: int) -> None:
        self._folder, self._name, self._counts = folder, name, split.shards
        self._dtype, self._most = np.dtype(dtype), most
        for index, count in enumerate(self._counts):
            path = self._path(index)
            if not path.is_file() or path.stat().st_size < self._size(count):
                raise UserError(f"{path}: is missing or cut short. Start again in a new folder.")

    def rewind(self) -> None:
        """Takes back what an interrupted attempt wrote after its last commit."""
        for index, count in enumerate(self._counts):
            if self._path(index).stat().st_size > self._size(count):
                os.truncate(self._path(index), self._size(count))
        later = map(self._path, itertools.count(len(self._counts)))
        for path in reversed(list(itertools.takewhile(Path.exists, later))):
            path.unlink()

    def _size(self, tokens: int) -> int:
        return _HEADER + tokens * self._dtype.itemsize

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
    ambiguous: set[str] = set()
    # A shell has often expanded a glob into these, so names count as they would in a folder.
    names = [name_of(source.spec) for source in sources]
    named = roles(names)
    if "train" not in named:
        named = ["train"] * len(named)
    for source, name, one in zip(sources, names, named, strict=True):
        found = source.training(split, val_split)
        if holds_tokens(found.train[0]):
            raise UserError(f"{source.spec}: holds tokens already. Give it as data.train instead.")
        found.announce("INPUT")
        files[one] += found.train
        files["val"] += found.val
        among_others = len(sources) > 1 and is_ambiguous(name, name)
        ambiguous.update(found.train if among_others else found.ambiguous)
    train, val, test = (list(dict.fromkeys(paths)) for paths in files.values())
    doubtful = [name for name, one in zip(names, named, strict=True) if one != role(name)]
    found = Selection(train, val, False, {TESTS: test}, doubtful, frozenset(ambiguous))
    train = training_files(found, {"its split or name": val}, "INPUT")
    found.announce("INPUT")
    if not val:
        return {"train": train}
    logger.info("INPUT: these are validation data: %s", listing(val))
    return {"train": train, "val": val}


def _keep_tokenizer(out: Path, tokenizer: Tokenizer) -> None:
    """Saves the tokenizer so that it appears whole or not at all."""
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch:
        (draft := Path(scratch, TOKENIZER_FOLDER)).mkdir()
        tokenizer.save(str(draft))
        draft.rename(out / TOKENIZER_FOLDER)


def _begin(out: Path, fresh: Manifest, tokenizer: str) -> Manifest:
    """`tokenizer` is its name, which may be the very folder that its copy would go to."""
    if (earlier := load_manifest(out)) is None:
        given = Path(tokenizer.removesuffix("/tokenizer.json")).expanduser().resolve()
        for path in out.iterdir():
            in_the_way = path.name == TOKENIZER_FOLDER and path.resolve() != given
            if suffix(path.name) in TOKEN_SUFFIXES or path.name == NAME or in_the_way:
                raise UserError(f"{out}: already holds {path.name}. Give --out a new folder.")
        fresh.save(out)
        return fresh
    changed = [key for key, value in fresh.inputs.items() if earlier.inputs.get(key) != value]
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
    max_left_out: float = 0.05,
    shard_tokens: int = SHARD_TOKENS,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Manifest:
    """Writes the tokens that streaming the same text with `data.shuffle=false` gives."""
    out = Path(out).expanduser()
    if bos == "auto" and (earlier := load_manifest(out)) and not earlier.complete:
        bos = bool(earlier.inputs["--bos"])  # A folder is finished as it was begun.
    sources = [Location(spec, "INPUT", subset, revision, str(out)) for spec in inputs]
    files = _find_inputs(sources, split, val_split)
    if holdout and "val" in files:
        raise UserError(f"--holdout: {files['val'][0]} is validation data already. Drop one.")
    if holdout:
        require_distinct(files["train"], "--holdout")
        files["val"] = files["train"]
    if holds_conversations(files["train"][0], ConversationFields(text_column)):
        raise UserError(
            f"{files['train'][0]}: holds conversations or pairs, and token files have no place for "
            "their masks.\nGive it to `train` as data.train."
        )
    field, corpora = TextField(text_column), {}
    for name, paths in files.items():
        readers = [open_reader(path, field.columns) for path in paths]
        corpora[name] = Corpus(readers, field, holdout, name == "val", bad_records)
        if corpora[name].is_empty():
            raise UserError(f"{paths[0]}: has no text for `{name}`. Check the input.")
    loaded = load_tokenizer(tokenizer, trust_remote_code)
    bos_id = choose_bos(loaded, bos)
    streams = {n: TextStream(one, loaded, loaded.vocab_size, bos_id) for n, one in corpora.items()}
    # A held-out share passes over the same records as the rest, which has counted them.
    accounts = {
        name: stream.account("INPUT", max_left_out)
        for name, stream in streams.items()
        if name == "train" or not holdout
    }
    fresh = Manifest(
        tokenizer=TokenizerRecord(
            name=scrub_text(tokenizer),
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
        with lock_folder(out, f"{out}: another `prepare` is writing here. Wait for it."):
            manifest = _begin(out, fresh, tokenizer)
            if not (out / TOKENIZER_FOLDER).exists():
                _keep_tokenizer(out, loaded)
            for name, stream in streams.items():
                for done in _write(stream, accounts.get(name), manifest, name, out):
                    if progress is not None:
                        progress(name, done, sum(manifest.splits[name].shards))
    except OSError as error:
        raise UserError(
            f"{out}: cannot be written: {error.strerror}.\n"
            "Once that is fixed, the same command carries on."
        ) from error
    return manifest


def _write(
    stream: TextStream, account: Account | None, manifest: Manifest, name: str, out: Path
) -> Iterator[float | None]:
    """Yields the share that is done."""
    split, segments = manifest.splits[name], stream.corpus.segments
    writer = _ShardWriter(out, name, split, manifest.dtype, int(manifest.inputs["--shard-tokens"]))
    if split.position is None:
        return
    writer.rewind()
    if account:
        account.restore(split.account)
    committed = time.monotonic()
    for chunk, marked in stream.encoded(Position(*split.position)):
        if time.monotonic() - committed >= COMMIT_SECONDS:
            split.position = list(chunk.position)
            writer.sync()
            manifest.save(out)
            committed = time.monotonic()
        if account:
            account.add(0, chunk.place, chunk.tally())
            split.account = account.state()
        writer.append(TextTokens(marked)[:][:, IDS])
        split.documents += sum(document.ends for document in chunk.documents)
        split.bad_records = chunk.bad
        yield chunk.position.segment / segments if segments > 1 else None
    split.position = None
    writer.sync()
    manifest.save(out)
    yield 1.0
