"""Describes what `prepare` records beside its token files."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from fsdp_trainer.config.migrations import upgrade_prepared
from fsdp_trainer.contracts import Json
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote

NAME = "manifest.json"
FORMAT = "fsdp-trainer tokens"
VERSION = 3
TOKENIZER_FOLDER = "tokenizer"


class TokenizerRecord(BaseModel):
    name: str
    identity: str
    vocab_size: int
    eos_id: int


class Split(BaseModel):
    shards: list[int] = []  # Tokens in each file.
    documents: int = 0
    bad_records: int = 0
    account: Json | None = None  # Of the records that were left out.
    position: list[int] | None = []  # Where to go on in the text, or None when done.


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    tokenizer: TokenizerRecord
    dtype: str
    # What must be unchanged for an interrupted `prepare` to carry on.
    inputs: dict[str, str | int | float]
    splits: dict[str, Split]

    @property
    def complete(self) -> bool:
        return all(split.position is None for split in self.splits.values())

    def save(self, folder: Path) -> None:
        temporary = folder / f".{NAME}.tmp"
        with temporary.open("w") as file:
            file.write(self.model_dump_json(indent=1))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(folder / NAME)


def shard_name(split: str, index: int) -> str:
    return f"{split}_{index:06d}.npy"


def load_manifest(folder: Path) -> Manifest | None:
    """Returns None if the folder has no manifest, or another program's."""
    file = folder / NAME
    if not file.is_file():
        return None
    try:
        with file.open("rb") as opened:
            if FORMAT.encode() not in (head := opened.read(4096)) and head.strip():
                return None
        saved = json.loads(file.read_bytes())
        if saved["version"] > VERSION:
            raise UserError(
                f"{file}: has version {saved['version']}, and this release reads up to {VERSION}."
                "\nUpgrade fsdp-trainer."
            )
        return Manifest.model_validate(upgrade_prepared(saved))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file}: is damaged. Run `prepare` again into a new folder.") from error


def manifests(paths: Sequence[str], whole: Sequence[str] = ()) -> dict[Path, Manifest]:
    """Loads the manifests of these files' folders.

    Those under a folder in `whole` must lack no file.
    """
    names = defaultdict(set)
    for path in paths:
        names[os.path.dirname(path)].add(os.path.basename(path))
    found, roots = {}, [remote.copy_of(remote.place(one)).resolve() for one in whole]
    for name, present in names.items():
        if (manifest := load_manifest(folder := Path(name))) is None:
            continue
        if not manifest.complete:
            raise UserError(f"{folder}: `prepare` has not finished. Run it again to carry on.")
        if any(map(folder.resolve().is_relative_to, roots)):
            for split, record in manifest.splits.items():
                files = {shard_name(split, index) for index in range(len(record.shards))}
                if missing := [one for one in files - present if not (folder / one).exists()]:
                    raise UserError(
                        f"{remote.origin(str(folder / min(missing)))}: is missing. Copy it again, "
                        "or name the files that you want with a glob."
                    )
        found[folder] = manifest
    return found
