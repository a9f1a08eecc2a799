"""Locks a run folder, and finds, commits and prunes its checkpoints."""

from __future__ import annotations

import itertools
import json
import logging
import math
import os
import re
import shutil
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage.checkpoint.format import MANIFEST, SOURCE, TOKENIZER, Checkpoint, Damaged
from fsdp_trainer.storage.lock import lock_folder
from fsdp_trainer.storage.remote import Place

logger = logging.getLogger(__name__)

STEP = re.compile(r"step-(\d+)")
_UNFINISHED = ".unfinished-"
LOCK_PATIENCE_SECONDS = 5.0
"""How long to wait for the lock, since the ranks of a killed run take a moment to exit."""


def is_checkpoint(path: Place) -> bool:
    """Returns whether it has a manifest, or has lost it but is named like a checkpoint."""
    named = path.parent.name == "checkpoints" and STEP.fullmatch(path.name) and path.is_dir()
    return bool(named) or (path / MANIFEST).exists()


def step_of(checkpoint: Place) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def write_file(path: Path, text: str) -> None:
    """Writes atomically, even across a power cut."""
    draft = path.with_name(f".{path.name}.tmp")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems do not offer this.
        os.fsync(descriptor)
    os.close(descriptor)


@contextmanager
def writing(path: Path, remedy: str = "Free disk space, or use another folder.") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}. {remedy}") from error


class RunFolder:
    """Keeps a run on a file system. bucket.py and staging.py keep one in object storage."""

    def __init__(self, path: Path) -> None:
        self.place: Place = path
        """What the user calls it. `path` is always local."""
        self.path = path
        self.recipe = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.tokenizer = path / TOKENIZER
        self.source = path / SOURCE
        self.checkpoints = path / "checkpoints"
        self._has_saved = path / ".has-saved"

    def fetch(self) -> None:
        """Makes `metrics` readable on this machine."""

    def drop_copies(self) -> None:
        """Deletes this machine's copies of the checkpoints that the run has pruned."""

    def join(self, world: World) -> None:
        """Every rank calls this first, once rank 0 holds the lock."""
        if world.any(not self.path.is_dir()):
            raise UserError(
                f"out: not every node sees {self.path}. Put it on a shared file system, or in "
                "object storage (s3://)."
            )

    def claim(self) -> None:
        """Rank 0 calls this when the run is known to start, before it writes anything."""

    def mirroring(self, world: World) -> AbstractContextManager[None]:
        """Inside this, what the run writes to `path` reaches `place`."""
        return nullcontext()

    def saved(self) -> list[Place]:
        return list(self._saved())

    def _saved(self) -> list[Path]:
        """Returns the checkpoints, oldest first."""
        found = [(STEP.fullmatch(path.name), path) for path in self.checkpoints.glob("step-*")]
        return [path for _, path in sorted((int(m[1]), path) for m, path in found if m)]

    def has_ever_saved(self) -> bool:
        return bool(self.saved()) or self._has_saved.exists()

    def holds_a_run(self) -> bool:
        return self.has_ever_saved() or (self.metrics.exists() and self.metrics.stat().st_size > 0)

    @contextmanager
    def locked(self) -> Iterator[None]:
        busy = (
            f"out: another run is using {self.place} right now. Stop it, or choose another folder."
        )
        with writing(self.path):
            lock = lock_folder(self.path, busy, LOCK_PATIENCE_SECONDS)
        with lock:
            try:
                yield
            finally:
                if os.listdir(self.path) == [".lock"]:  # The run never started.
                    with suppress(OSError):
                        (self.path / ".lock").unlink()
                        self.path.rmdir()

    def newest_whole(self, check: Callable[[Place], Checkpoint]) -> Checkpoint:
        """Returns the newest undamaged checkpoint. `check` opens one or raises `Damaged`."""
        for path in reversed(self.saved()):
            try:
                return check(path)
            except Damaged as damage:
                logger.warning("%s Skipping %s.", damage, path.name)
        raise UserError(
            f"{self.place / self.checkpoints.name} holds no whole checkpoint. Restore one, or "
            "start a new run in another folder."
        )

    def best(self) -> tuple[Place, float] | None:
        """Returns the best checkpoint on the latest validation data, and its loss."""
        return next(reversed(self._bests()), None)

    def _bests(self) -> list[tuple[Place, float]]:
        """Returns one for each stretch of steps that had the same validation data.

        The later wins a tie.
        """
        saved = {step_of(path): path for path in self.saved()}
        losses = {step: loss for step, loss in self._val_losses() if step in saved}
        if not losses:
            return []
        changes = self.newest_whole(Checkpoint.open).manifest["progress"].get("validation_changes")
        stretches = itertools.groupby(sorted(losses), partial(bisect_left, changes or []))
        steps = (min(reversed(list(each)), key=losses.__getitem__) for _, each in stretches)
        return [(saved[step], losses[step]) for step in steps]

    def _val_losses(self) -> Iterator[tuple[int, float]]:
        """Reads them from the metrics, because the last evaluation follows the last save."""
        with suppress(FileNotFoundError), self.metrics.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError, KeyError):  # A line may be cut short.
                    if b"val_loss" in line and math.isfinite((row := json.loads(line))["val_loss"]):
                        yield row["step"], row["val_loss"]

    def surplus(self, keep: int) -> list[Place]:
        """Returns all checkpoints but the newest `keep` and the best, or none if `keep` is 0."""
        older = self.saved()[:-keep] if keep else []
        spared = dict(self._bests()) if older else {}
        return [path for path in older if path not in spared]

    def draft(self, step: int) -> Path:
        return self.checkpoints / f"{_UNFINISHED}{step}"

    def commit(self, step: int) -> None:
        self.draft(step).rename(self.checkpoints / f"step-{step:08d}")
        sync(self.checkpoints)
        self._has_saved.touch()

    def prune(self, keep: int) -> None:
        for path in (self.checkpoints / old.name for old in self.surplus(keep)):
            # Renamed first, so that a half-deleted checkpoint is never taken for a damaged one.
            shutil.rmtree(path.rename(path.with_name(_UNFINISHED + path.name)), ignore_errors=True)

    def rewind(self, step: int) -> None:
        """Makes `step` the newest checkpoint. Later ones are moved to set-aside/, not deleted."""
        self.checkpoints.mkdir(exist_ok=True)
        for path in self.checkpoints.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(path, ignore_errors=True)
        for path in self._saved():
            if step_of(path) > step:
                self.set_aside(path)

    def set_aside(self, path: Path) -> None:
        """Moves `path`, if it exists, into set-aside/ so that it is not overwritten."""
        if path.exists():
            aside = self.path / "set-aside"
            aside.mkdir(exist_ok=True)
            names = (aside / f"{path.name}{f'.{n}' if n else ''}" for n in itertools.count())
            target = next(name for name in names if not name.exists())
            shutil.move(path, target)
            logger.info("Moved %s to %s.", path, target)
