"""Decides whether a config may resume a checkpoint, or begin a new stage from it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from fsdp_trainer.config.migrations import upgrade_for_resume
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json
from fsdp_trainer.data import key_of
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage.checkpoint.format import Checkpoint
from fsdp_trainer.training.builder.base_model import (
    LOCATION_KEYS,
    changed_keys,
    own_copies,
    relocated,
)

# The saved state has no meaning under another value of these.
_STATE_KEYS = (
    *("adapter.kind", "adapter.base", "adapter.rank", "adapter.alpha", "adapter.targets"),
    *("adapter.expert_rank", "adapter.sizes"),
    "optim.name",
)
_FIXED = ("seed", *_STATE_KEYS, "objective.kind", "train.global_batch", "train.length_growth")
_FREE_MODEL_KEYS = (*LOCATION_KEYS, "fused_loss", "trust_remote_code")
# Every other key of `data` is fixed. These change no batch that was read:
_FREE_DATA_KEYS = ("bad_records", "max_left_out", "public_queries", "repeat", "val", "val_split")
# And these may name the same thing in another way, so the fingerprint judges them.
_FINGERPRINTED = (
    *("train", "mix", "subset", "split", "revision", "holdout"),
    *("tokenizer", "chat_template", "bos", "token_type"),
)
_REMEDY = "Restore that, or start a new run from these weights with model.init_from."


def _with_saved_defaults(config: Config, saved: Config) -> Config:
    """Takes the saved run's adapters, optimizer, holdout, tokenizer and template if unstated."""
    stated = config.adapter.model_dump(exclude_unset=True)
    changes: Json = {"adapter": dict(saved.adapter) | {"tokens": "auto"} | stated}
    if "name" not in config.optim.model_fields_set:
        changes["optim.name"] = saved.at("optim.name")
    if "holdout" not in config.data.model_fields_set and config.data.train == saved.data.train:
        changes["data.holdout"] = saved.data.holdout  # Or it would train on that share.
    if config.data.tokenizer in (None, saved.data.tokenizer):
        changes["data.chat_template"] = config.data.chat_template or saved.data.chat_template
    return config.changed(
        changes | {"data.tokenizer": config.data.tokenizer or saved.data.tokenizer}
    )


def _places(config: Config, checkpoint: Checkpoint) -> Json:
    """Returns the recipe's `model.path` and `model.init_from`, less those that the run has
    replaced.
    """
    saved, asked = checkpoint.config.model, checkpoint.manifest["requested_model"]
    places = {key: getattr(config.model, key, None) for key in LOCATION_KEYS}
    if "step" in checkpoint.base and places["init_from"] == asked["init_from"]:
        places["init_from"] = None
    if saved.init_from and places["path"] == asked.get("path"):
        places["path"] = None
    return places


def continuing_data(config: Config, saved: Config) -> Config:
    """Lets a stage that begins within its data wrap around, so that it has a whole pass."""
    changes: Json = {"data.bad_records": max(config.data.bad_records, saved.data.bad_records)}
    if config.data.repeat == "auto" and config.train.epochs is None:
        changes["data.repeat"] = True
    return config.changed(changes)


def continued(config: Config, previous: Checkpoint) -> Config:
    """Returns the config of a new stage.

    What it leaves unstated of the model is the previous stage's.
    """
    saved = previous.config
    config = _with_saved_defaults(config, saved)
    stated = config.model.model_dump(exclude_unset=True, exclude_none=True, exclude={"kind"})
    keys = (*_STATE_KEYS, "model.kind") if stated else _STATE_KEYS
    if changed := [f"{key}={saved.at(key)}" for key in keys if saved.at(key) != config.at(key)]:
        raise UserError(
            f"train.continue_from: {previous.folder} was trained with {' '.join(changed)}.\n"
            f"{_REMEDY}"
        )
    places = _places(config, previous)
    if places["init_from"] not in (None, saved.model.init_from):
        raise UserError("train.continue_from and model.init_from each give the weights. Keep one.")
    stated = {key: value for key, value in stated.items() if key not in LOCATION_KEYS}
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
    """Returns whether the two runs' validation losses compare.

    Files of the same name may have moved.
    """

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
    """Returns the config with the checkpoint's model, and refuses one that asks for another run."""
    saved = checkpoint.config
    config = upgrade_for_resume(config, checkpoint.manifest)
    if config.train.continue_from:
        config = _with_saved_defaults(config, saved)
        if checkpoint.manifest.get("data_from"):
            config = continuing_data(config, saved)
    if "alpha" not in config.adapter.model_fields_set:  # Its default has changed.
        config = config.changed({"adapter.alpha": saved.adapter.alpha})
    changed = dict.fromkeys(
        f"{key} was {before} and is now {now}"
        for key, before, now in _changes(config, checkpoint)
        if before != now
    )
    if changed:
        raise UserError(f"Cannot resume {checkpoint.folder}: {'; '.join(changed)}.\n{_REMEDY}")
    free = {k: v for k, v in config.model if k in _FREE_MODEL_KEYS and k not in LOCATION_KEYS}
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


def require_same_objective(checkpoint: Checkpoint, identity: Json) -> None:
    before, now = (each["objective"] for each in (checkpoint.manifest, identity))
    if before != now:
        raise UserError(
            f"Cannot resume {checkpoint.folder}: `objective=` of fsdp_trainer.train was {before} "
            f"and is now {now}.\n{_REMEDY}"
        )
