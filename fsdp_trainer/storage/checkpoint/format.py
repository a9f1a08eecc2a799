"""A checkpoint is each rank's ranges in a safetensors file, and a JSON manifest over them.

Tensors are grouped in sections (`weights`, `optimizer`, `carry`). The manifest says which file
holds which range of each flattened tensor, so any other layout reads just the bytes that it needs.
Beside them lie its parts: copies of the run's tokenizer and of its source model's other files.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fsdp_trainer.config.migrations import upgrade_manifest, upgrade_optimizer_state
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json, Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.tensor_files import TensorFiles

VERSION = 3
MANIFEST = "manifest.json"
TOKENIZER, SOURCE = PARTS = ("tokenizer", "source-files")
BASE = "base-checkpoint"
"""In an adapter run's folder, the copy of the checkpoint that is its base."""

Offer = tuple[str, str, Shape, int, int]
"""A range that a rank holds: section, name, whole shape, start, stop."""


class Damaged(UserError):
    """The checkpoint has a missing, truncated or corrupt file."""


def file_name(section: str, rank: int) -> str:
    return f"{section}-{rank:05d}.safetensors"


def assign(offers: Sequence[Sequence[Offer]]) -> Json:
    """Returns the manifest's `tensors`.

    Of the ranks that hold a range, the least loaded writes it.
    """
    holders: dict[Offer, list[int]] = defaultdict(list)
    for rank, ranges in enumerate(offers):
        for offer in ranges:
            holders[offer].append(rank)
    load = [0] * len(offers)
    sections: Json = defaultdict(dict)
    for (section, name, shape, start, stop), ranks in holders.items():
        entry = sections[section].setdefault(name, {"shape": list(shape), "pieces": []})
        if stop > start:
            rank = min(ranks, key=load.__getitem__)
            load[rank] += stop - start
            entry["pieces"].append([start, stop, file_name(section, rank)])
    for tensors in sections.values():
        for name, entry in tensors.items():
            entry["pieces"].sort()
            stops = [0, *(piece[1] for piece in entry["pieces"])]
            starts = [*(piece[0] for piece in entry["pieces"]), math.prod(entry["shape"])]
            if starts != stops:
                raise RuntimeError(f"The ranks' shards do not tile {name}: {entry}")
    return dict(sections)


def _digest(body: Json) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def manifest_text(contents: Json) -> str:
    body = json.loads(json.dumps({"version": VERSION, **contents}))
    return json.dumps({**body, "sha256": _digest(body)})


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def receipts(folder: Path, parts: Iterable[str]) -> Json:
    """Returns the entries of the manifest's `files` for everything in these subfolders."""
    paths = (path for part in parts for path in sorted((folder / part).rglob("*")))
    return {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "sha256": _sha256(path)}
        for path in filter(Path.is_file, paths)
    }


def run_of(checkpoint: remote.Place) -> remote.Place | None:
    """Returns the run folder that a checkpoint lies in. It, or its `checkpoints`, may be a link."""
    for path in (checkpoint, checkpoint.resolve()):
        if path.parent.name == "checkpoints":
            return path.parent.parent
    return None


def _local(file: remote.Place) -> Path:
    try:
        return remote.local(file)
    except remote.Missing as error:
        raise Damaged(f"{file} is missing.") from error


class SavedTensors:
    """Reads ranges from the pieces of one section."""

    def __init__(self, locate: Callable[[str], Path], tensors: Mapping[str, Json]) -> None:
        self.shapes = {name: tuple(entry["shape"]) for name, entry in tensors.items()}
        self._pieces = {name: entry["pieces"] for name, entry in tensors.items()}
        self.files = sorted({piece[2] for pieces in self._pieces.values() for piece in pieces})
        self._locate = locate
        self._opened: dict[str, TensorFiles] = {}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        parts = []
        for low, high, file in self._pieces[name]:
            if max(low, start) < min(high, stop):
                if file not in self._opened:
                    self._opened[file] = TensorFiles([self._locate(file)])
                part = self._opened[file].read(name, max(low, start) - low, min(high, stop) - low)
                parts.append(part)
        return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)])


@dataclass(frozen=True)
class Checkpoint:
    folder: remote.Place
    manifest: Json

    @classmethod
    def open(cls, folder: remote.Place) -> Checkpoint:
        """Checks the manifest. `verify` checks the files."""
        path = folder / MANIFEST
        try:
            body = json.loads(_local(path).read_bytes())
            whole = body.pop("sha256") == _digest(body)
        except OSError as error:
            raise Damaged(f"{path} cannot be read: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, AttributeError):
            whole = False
        if not whole:
            raise Damaged(f"{path} is damaged: it is cut short, or fails its checksum.")
        if body["version"] > VERSION:
            raise UserError(
                f"{folder} has checkpoint format {body['version']}, and this fsdp-trainer reads "
                f"up to {VERSION}. Upgrade fsdp-trainer."
            )
        return cls(folder, upgrade_manifest(body))

    @property
    def step(self) -> int:
        return int(self.manifest["progress"]["step"])

    @property
    def config(self) -> Config:
        return Config.model_validate(self.manifest["config"])

    @property
    def run(self) -> remote.Place | None:
        return run_of(self.folder)

    @property
    def base(self) -> Json:
        """Returns what identifies an adapter run's base.

        It is empty if the manifest has only a sample.
        """
        return self.manifest["base"] or {}

    @property
    def holds_its_parts(self) -> bool:
        return bool(self.manifest["holds_its_parts"])

    def part_files(self, parts: Sequence[str] = PARTS) -> list[str]:
        return [name for name in self.manifest["files"] if name.partition("/")[0] in parts]

    def part(self, name: str) -> Path | None:
        """Returns one of `PARTS` as a local folder, if the run had it."""
        if self.holds_its_parts:
            return _local(self.folder / name) if self.part_files([name]) else None
        for home in filter(None, (self.folder, self.run)):
            if (path := remote.local_if_there(home / name)).is_dir():
                return path
        return None

    def section(self, name: str) -> SavedTensors:
        return SavedTensors(self._locate, self.manifest["tensors"].get(name, {}))

    def optimizer_state(self) -> TensorSource:
        return upgrade_optimizer_state(self.manifest, self.section("optimizer"))

    def _locate(self, name: str) -> Path:
        """A node downloads only the files that it reads. Another may have checked its own copy."""
        if isinstance(self.folder, remote.Url):
            self.verify([name])
        return remote.copy_of(self.folder / name)

    def verify(self, names: Sequence[str]) -> None:
        for name in names:
            path, expected = self.folder / name, self.manifest["files"][name]
            copy = _local(path)
            try:
                if (size := copy.stat().st_size) != expected["bytes"]:
                    raise Damaged(
                        f"{path} is damaged: it has {size:,} of its {expected['bytes']:,} bytes."
                    )
                if _sha256(copy) != expected["sha256"]:
                    raise Damaged(f"{path} is damaged: it fails its checksum.")
            except OSError as error:
                raise Damaged(f"{path} cannot be read: {error.strerror}.") from error
