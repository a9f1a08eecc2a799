"""Which folder and checkpoint a run carries on from, and whether it is still the same run."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from fsdp_trainer.config.migrations import upgrade_for_resume
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json
from fsdp_trainer.data import key_of
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.bucket import run_folder
from fsdp_trainer.storage.checkpoint.folder import RunFolder, is_checkpoint, writing
from fsdp_trainer.storage.checkpoint.format import Checkpoint, run_of
from fsdp_trainer.storage.remote import Place
from fsdp_trainer.training.builder.base import PLACES
from fsdp_trainer.training.builder.stored import (
    changed_keys,
    own_copies,
    refuse_missing_checkpoint,
    refuse_script_checkpoint,
    relocated,
)

logger = logging.getLogger(__name__)

Resume = bool | str | Path | None
"""True for the newest checkpoint in `out`; or a run folder, or one checkpoint."""

RUNS = Path("runs")
# The saved state has no meaning under another value of these.
_OF_THE_STATE = (
    *("adapter.kind", "adapter.base", "adapter.rank", "adapter.alpha", "adapter.targets"),
    "optim.name",
)
_FIXED = ("seed", *_OF_THE_STATE, "train.global_batch", "train.length_growth")
_FREE_MODEL_KEYS = (*PLACES, "fused_loss", "trust_remote_code")
# Every other key of `data` is fixed. These change no batch that was read:
_FREE_DATA_KEYS = ("bad_records", "max_left_out", "repeat", "val", "val_split")
# And these may name the same thing in another way, so the fingerprint judges them.
_FINGERPRINTED = (
    *("train", "mix", "subset", "split", "revision", "holdout"),
    *("tokenizer", "chat_template", "bos", "token_type"),
)
_REMEDY = "Restore that, or start a new run from these weights with model.init_from."


def _given(resume: str | Path, key: str = "--resume") -> tuple[RunFolder, Place | None]:
    """The run that a path belongs to, and the checkpoint if it names one."""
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
    """Without `out`: the resumed run's, else a new one that is named after the recipe."""
    if config.out:
        out = remote.destination(config.out, "out")
        return out.absolute() if isinstance(out, Path) else out
    if isinstance(resume, str | Path):
        folder, checkpoint = _given(resume)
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
    """The ranks share the work."""
    checkpoint = world.first(lambda: Checkpoint.open(path))
    files = sorted(checkpoint.manifest["files"])
    world.each(lambda: checkpoint.verify(files[world.rank :: world.size]))
    return checkpoint


def find_checkpoint(out: RunFolder, resume: Resume, world: World) -> Checkpoint | None:
    """None means a fresh start."""
    verified = partial(_verified, world=world)
    source, path = _given(resume) if isinstance(resume, str | Path) else (out, None)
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
    """With no `world`, only the manifest is read."""
    if config.train.continue_from is None:
        return None
    folder, path = _given(config.train.continue_from, "train.continue_from")
    opened = Checkpoint.open if world is None else partial(_verified, world=world)
    return opened(path) if path else folder.newest_whole(opened)


def _unstated(config: Config, saved: Config) -> Config:
    """With the saved run's adapters, optimizer, tokenizer and template, unless they are stated."""
    stated = config.adapter.model_dump(exclude_unset=True)
    changes: Json = {"adapter": dict(saved.adapter) | {"tokens": "auto"} | stated}
    if "name" not in config.optim.model_fields_set:
        changes["optim.name"] = saved.at("optim.name")
    if config.data.tokenizer in (None, saved.data.tokenizer):
        changes["data.chat_template"] = config.data.chat_template or saved.data.chat_template
    return config.changed(
        changes | {"data.tokenizer": config.data.tokenizer or saved.data.tokenizer}
    )


def _places(config: Config, checkpoint: Checkpoint) -> Json:
    """The recipe's `model.path` and `model.init_from`, less those that the run has replaced."""
    saved, asked = checkpoint.config.model, checkpoint.manifest["requested_model"]
    places = {key: getattr(config.model, key, None) for key in PLACES}
    if "step" in checkpoint.base and places["init_from"] == asked["init_from"]:
        places["init_from"] = None
    if saved.init_from and places["path"] == asked.get("path"):
        places["path"] = None
    return places


def reading_on(config: Config, saved: Config) -> Config:
    """For a stage that begins within its data. It has a whole pass all the same, by wrapping."""
    changes: Json = {"data.bad_records": max(config.data.bad_records, saved.data.bad_records)}
    if config.data.repeat == "auto" and config.train.epochs is None:
        changes["data.repeat"] = True
    return config.changed(changes)


def continued(config: Config, previous: Checkpoint) -> Config:
    """The config of a new stage. What it leaves unstated of the model is the previous stage's."""
    saved = previous.config
    config = _unstated(config, saved)
    stated = config.model.model_dump(exclude_unset=True, exclude_none=True, exclude={"kind"})
    keys = [*_OF_THE_STATE, *["model.kind"] * bool(stated)]
    if changed := [f"{key}={saved.at(key)}" for key in keys if saved.at(key) != config.at(key)]:
        raise UserError(
            f"train.continue_from: {previous.folder} was trained with {' '.join(changed)}.\n"
            f"{_REMEDY}"
        )
    places = _places(config, previous)
    if places["init_from"] not in (None, saved.model.init_from):
        raise UserError("train.continue_from and model.init_from each give the weights. Keep one.")
    stated = {key: value for key, value in stated.items() if key not in PLACES}
    if places["path"] and getattr(saved.model, "path", None):  # Else its config is all there is.
        stated["path"] = places["path"]
    if "config" in stated:
        stated["config"] = saved.model.config | stated["config"]
    if "trust_remote_code" in type(saved.model).model_fields:  # A file never grants it.
        stated.setdefault("trust_remote_code", False)
    config = config.changed({"model": dict(saved.model) | stated})
    copies = own_copies(config, previous)
    return config.changed({key: copies[key] for key in copies if config.at(key) == saved.at(key)})


def _data_changes(config: Config, saved: Config) -> Iterator[tuple[str, object, object]]:
    before, now = saved.data.sources(), config.data.sources()
    for name in before.keys() & now.keys():  # The fingerprint has the sources' names.
        old, new = before[name].model_dump(), now[name].model_dump()
        for key in sorted(new.keys() - {*_FREE_DATA_KEYS, *_FINGERPRINTED}):
            yield key_of(name, key), old[key], new[key]


def validates_alike(config: Config, saved: Config) -> bool:
    """Whether the two runs' validation losses compare. Files of the same name may have moved."""

    def validation(run: Config) -> object:
        sources = {"": run.data, **run.data.sources()}.values()
        return run.eval.tokens, [(Path(own.val or "").name, own.val_split) for own in sources]

    return validation(config) == validation(saved)


def _changes(config: Config, checkpoint: Checkpoint) -> Iterator[tuple[str, object, object]]:
    saved, manifest = checkpoint.config, checkpoint.manifest
    yield from ((key, saved.at(key), config.at(key)) for key in _FIXED)
    yield from _data_changes(config, saved)
    if (
        config.train.continue_from
        and config.model.model_dump(mode="json") == manifest["requested_model"]
    ):
        return
    if saved.model.kind != config.model.kind:
        yield "model.kind", saved.model.kind, config.model.kind
        return
    # The recipe may say what it said at first, or what that was resolved to.
    resolved, requested = saved.model.model_dump(mode="json"), manifest["requested_model"]
    for key, value in config.model.model_dump(mode="json").items():
        if key not in _FREE_MODEL_KEYS and value != requested.get(key, resolved[key]):
            yield f"model.{key}", resolved[key], value


def same_run(config: Config, checkpoint: Checkpoint) -> Config:
    """The config with the checkpoint's model, unless it asks for another run."""
    saved = checkpoint.config
    config = upgrade_for_resume(config, checkpoint.manifest)
    if config.train.continue_from:
        config = _unstated(config, saved)
        if checkpoint.manifest.get("data_from"):
            config = reading_on(config, saved)
    if "alpha" not in config.adapter.model_fields_set:  # Its default has changed.
        config = config.changed({"adapter.alpha": saved.adapter.alpha})
    changed = dict.fromkeys(
        f"{key} was {before} and is now {now}"
        for key, before, now in _changes(config, checkpoint)
        if before != now
    )
    if changed:
        raise UserError(f"Cannot resume {checkpoint.folder}: {'; '.join(changed)}.\n{_REMEDY}")
    free = {k: v for k, v in config.model if k in _FREE_MODEL_KEYS and k not in PLACES}
    if hasattr(saved.model, "trust_remote_code"):  # A file never grants it.
        free.setdefault("trust_remote_code", False)
    changes: Json = {
        "model": dict(saved.model) | free | relocated(saved.model, _places(config, checkpoint)),
    }
    if config.data.tokenizer is None and changes["model"]["init_from"]:
        changes["data.tokenizer"] = saved.data.tokenizer
    return config.changed(changes)


def _require_unchanged(
    checkpoint: Checkpoint, what: str, prefix: str, old: Json | None, new: Json | None
) -> None:
    if changed := [prefix + key for key in changed_keys(old, new)]:
        raise UserError(
            f"Cannot resume {checkpoint.folder}: the {what} has changed "
            f"({', '.join(changed)}).\n{_REMEDY}"
        )


def require_same_data(checkpoint: Checkpoint, identity: Json) -> None:
    _require_unchanged(checkpoint, "data", "", checkpoint.manifest["data"], identity["data"])
    # Token files do not show it, but it says where their documents end, and what an id means.
    before, now = ({"tokenizer": each.get("tokenizer")} for each in (checkpoint.manifest, identity))
    if before["tokenizer"] and now["tokenizer"]:
        _require_unchanged(checkpoint, "data", "data.", before, now)


def require_same_model(checkpoint: Checkpoint, identity: Json) -> None:
    """Refuse transformers' config if its file, or the reading of it, has changed."""
    before, now = (each["hf_config"] for each in (checkpoint.manifest, identity))
    _require_unchanged(checkpoint, "model", "model.config.", before, now)
