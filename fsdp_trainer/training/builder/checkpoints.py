"""Finds a run's folder and the checkpoint to resume, to continue from or to roll back to."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from fsdp_trainer.config.schema import Config
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.bucket import run_folder
from fsdp_trainer.storage.checkpoint.folder import RunFolder, is_checkpoint, step_of, writing
from fsdp_trainer.storage.checkpoint.format import Checkpoint, Damaged, run_of
from fsdp_trainer.storage.remote import Place

logger = logging.getLogger(__name__)

Resume = bool | str | Path | None
"""True for the newest checkpoint in `out`; or a run folder, or one checkpoint."""

RUNS = Path("runs")


def refuse_script_checkpoint(path: remote.Place) -> None:
    if path.name in ("ckpt_last.pt", "ckpt.pt"):
        raise UserError(
            f"{path}: is a checkpoint of the original fineweb_1b or bp_zbp script, whose model "
            "code is not public, so its key names are unknown. docs/migrating.md shows how to "
            "convert it to safetensors for model.init_from."
        )


def refuse_missing_checkpoint(path: remote.Place) -> None:
    """Refuses a path into a run at which there is nothing."""
    inside = path.parent.name == "checkpoints"
    if not (inside or path.name.startswith(("step-", "checkpoint-"))) or path.exists():
        return
    if saved := run_folder(path.parent.parent if inside else path.parent).saved():
        names = ", ".join(checkpoint.name for checkpoint in saved)
        raise UserError(f"{path}: there is no such checkpoint. {saved[0].parent} has {names}.")


def best_checkpoint(name: str) -> str:
    """Returns the path of the run's checkpoint with the lowest validation loss."""
    folder = run_folder(remote.place(name))
    if not folder.saved():
        raise UserError(f"--best: {name} is not a run folder with checkpoints. Name one.")
    folder.fetch()
    if (best := folder.best()) is None:
        raise UserError(
            f"--best: {name} has no checkpoint of a step that was validated. Leave the flag out "
            "to take the newest, or name a checkpoint."
        )
    return str(best[0])


def _locate(resume: str | Path, key: str = "--resume") -> tuple[RunFolder, Place | None]:
    """Returns the run that a path belongs to, and the checkpoint if it names one."""
    path = remote.place(resume)
    if isinstance(path, Path):
        path = Path(os.path.abspath(path))  # Links stay, since `checkpoints` may be one.
    refuse_script_checkpoint(path)
    if is_checkpoint(path):
        return run_folder(run_of(path) or path), path
    refuse_missing_checkpoint(path)
    if not path.exists():
        raise UserError(f"{key}: there is no run folder or checkpoint at {resume}.")
    if path.is_file() or (path / "config.json").exists():
        raise UserError(
            f"{key}: {resume} is neither a run folder nor a checkpoint. To start from its "
            "weights, use model.init_from."
        )
    return run_folder(path.parent if path.name == "checkpoints" else path), None


def choose_folder(config: Config, resume: Resume, name: str) -> Place:
    """Returns `out`, else the resumed run's folder, else a new one named after the recipe."""
    if config.out:
        out = remote.destination(config.out, "out")
        return out.absolute() if isinstance(out, Path) else out
    if isinstance(resume, str | Path):
        folder, checkpoint = _locate(resume)
        if folder.place != checkpoint:
            return folder.place
    elif resume:
        pattern = re.compile(re.escape(name) + r"-\d{8}-\d{6}(-\d+)?")
        started = (recipe.parent for recipe in RUNS.glob("*/config.yaml"))  # Not a refused one.
        if earlier := sorted(p for p in started if pattern.fullmatch(p.name)):
            return earlier[-1].absolute()
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    with writing(RUNS):
        RUNS.mkdir(exist_ok=True)
        for path in (RUNS / (f"{stem}-{n}" if n else stem) for n in count()):
            try:
                path.mkdir()
                break
            except FileExistsError:
                continue
    return path.absolute()


def _verified(path: Place, world: World) -> Checkpoint:
    """Opens the checkpoint and checks its files, which the ranks share out."""
    checkpoint = world.first(lambda: Checkpoint.open(path))
    files = sorted(checkpoint.manifest["files"])
    world.each(lambda: checkpoint.verify(files[world.rank :: world.size]))
    return checkpoint


def find_checkpoint(out: RunFolder, resume: Resume, world: World) -> Checkpoint | None:
    """Returns the checkpoint to resume from, or None for a fresh start."""
    verified = partial(_verified, world=world)
    source, path = _locate(resume) if isinstance(resume, str | Path) else (out, None)
    elsewhere = source.place.resolve() != out.place.resolve()
    if (elsewhere or not resume) and world.first(out.holds_a_run):
        raise UserError(
            f"out: {out.place} already holds a run. Carry it on with a plain --resume, or choose "
            "another folder."
        )
    if path is not None:
        return verified(path)
    if resume and (elsewhere or world.first(source.has_ever_saved)):
        return source.newest_whole(verified)
    if resume:
        logger.info("%s has no checkpoint yet, so the run starts afresh.", out.place)
    return None


def find_previous_stage(config: Config, world: World | None = None) -> Checkpoint | None:
    """Opens `train.continue_from`. With no `world`, only the manifest is read."""
    if config.train.continue_from is None:
        return None
    folder, path = _locate(config.train.continue_from, "train.continue_from")
    opened = Checkpoint.open if world is None else partial(_verified, world=world)
    return opened(path) if path else folder.newest_whole(opened)


@dataclass(frozen=True)
class OwnCheckpoints:
    folder: RunFolder
    world: World
    load: Callable[[Checkpoint], None]

    def steps(self) -> list[int]:
        return self.world.first(lambda: [step_of(path) for path in self.folder.saved()])

    def best(self) -> tuple[str, float] | None:
        best = self.world.first(self.folder.best)
        return None if best is None else (str(best[0]), best[1])

    def restore(self, steps: Sequence[int]) -> None:
        checkpoint = self._first_intact(steps)
        self.load(checkpoint)

        def rewind() -> None:
            with writing(self.folder.path):
                self.folder.rewind(checkpoint.step)

        self.world.first(rewind)

    def _first_intact(self, steps: Sequence[int]) -> Checkpoint:
        paths = {step_of(path): path for path in self.world.first(self.folder.saved)}
        for step in steps:
            try:
                if found := find_checkpoint(self.folder, str(paths[step]), self.world):
                    return found
            except Damaged as damage:
                logger.warning("%s Skipping %s.", damage, paths[step].name)
        raise UserError("The run diverged, and every checkpoint from before that is damaged.")
