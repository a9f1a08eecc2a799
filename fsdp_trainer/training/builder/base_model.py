"""Identifies the frozen model under a run's adapters, and finds where it lies now.

The manifest's `base` has a `sha256`. A base that is a checkpoint adds its `step`, and one on the
Hub its `name`, its `commit` and the `files` that were read. A quantised one adds its `formats`.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

from fsdp_trainer.config.base import ModelSection
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json, LanguageModel, TensorSource
from fsdp_trainer.costs import is_large
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf import commits
from fsdp_trainer.runtime import hardware
from fsdp_trainer.storage import remote, weight_cache
from fsdp_trainer.storage.checkpoint.format import BASE, SOURCE, TOKENIZER, Checkpoint
from fsdp_trainer.tensors import PIECE, origin

ALONE = World(hardware.CPU)
LOCATION_KEYS = ("init_from", "path")
"""The `model` keys that say where weights are. The first that is set gives them."""


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def checkpoint_digest(checkpoint: Checkpoint) -> str:
    """Hashes its files, since weights that are merged from adapters vary with the machine."""
    files = checkpoint.manifest["files"]
    return json_digest([files[name] for name in checkpoint.section("weights").files])


def tensor_digest(weights: TensorSource, name: str) -> str:
    digest, size = hashlib.sha256(), math.prod(weights.shapes[name])
    for start in range(0, size, 8 * PIECE):
        piece = weights.read(name, start, min(size, start + 8 * PIECE))
        digest.update(piece.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def signature(weights: TensorSource, made_from: object = None) -> str | None:
    """Names the weights without reading them, by their source's `origin` unless one is given."""
    if (made_from := made_from or origin(weights)) is None:
        return None
    readers = torch.__version__, metadata.version("transformers")
    return json_digest([made_from, dict(weights.shapes), readers])


def base_digest(weights: TensorSource, checkpoint: Checkpoint | None, world: World) -> str:
    """Hashes every byte of the weights, which are those of `checkpoint` if there is one.

    A large model's digest is remembered until one of its files is touched.
    """
    if checkpoint is not None:
        return checkpoint_digest(checkpoint)

    def recall() -> tuple[str | None, str | None]:
        large = is_large(sum(map(math.prod, weights.shapes.values())))
        signed = signature(weights) if large else None
        return signed, signed and weight_cache.remembered(signed)

    recalled = world.each(recall)
    if len({known for _, known in recalled}) == 1 and (known := recalled[0][1]):
        return known
    own = sorted(weights.shapes)[world.rank :: world.size]
    parts = world.each(lambda: {name: tensor_digest(weights, name) for name in own})
    digest = json_digest({name: digest for part in parts for name, digest in part.items()})
    # Nodes with copies of their own have each read only a part of theirs.
    signed, *others = {signed for signed, _ in recalled}
    if signed and not others and signed == signature(weights):
        weight_cache.remember(signed, digest)
    return digest


def sampled_digest(weights: TensorSource, names: Iterable[str]) -> str:
    """Returns a digest of the start of each frozen weight, as in a manifest's `base_sample`."""
    digest = hashlib.sha256()
    for name in sorted(names):
        start = weights.read(name, 0, min(256, math.prod(weights.shapes[name])))
        digest.update(start.to(torch.bfloat16).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def format_settings(plain: LanguageModel) -> Json:
    """Returns the values of each setting that says what a quantised model's bytes mean."""
    values = defaultdict[str, set[str]](set)
    for form in set(plain.stored_formats.values()):
        for key, value in {"name": form.name, **asdict(form)}.items():
            values[key].add(str(value))
    return {key: sorted(own) for key, own in values.items()}


def describe_base(
    config: Config, weights: TensorSource, checkpoint: Checkpoint | None, world: World
) -> Json:
    """Returns the manifest's `base`."""
    base: Json = {"sha256": base_digest(weights, checkpoint, world)}
    if checkpoint is not None:
        return base | {"step": checkpoint.step}
    section = config.model
    path = getattr(section, "path", None) if getattr(section, "pretrained", False) else None
    return base | world.first(lambda: commits.pin(section.init_from or path))


def base_copy(checkpoint: Checkpoint) -> Checkpoint | None:
    """Returns the run's copy of a base that is a checkpoint.

    Its digest tells it from a stranger's.
    """
    if "step" not in checkpoint.base:
        return None
    homes = (checkpoint.folder, checkpoint.run, remote.place(checkpoint.config.out or ""))
    for home in filter(None, homes):
        with suppress(UserError):
            copy = Checkpoint.open(home / BASE)
            if checkpoint_digest(copy) == checkpoint.base["sha256"]:
                return copy
    return None


def base_locations(config: Config, checkpoint: Checkpoint) -> Json:
    """Returns the changes to `config` with which it reads the very base that the checkpoint had."""
    if copy := base_copy(checkpoint):
        return {"model.init_from": str(copy.folder)}
    base = checkpoint.base
    named = [
        key for key in LOCATION_KEYS if getattr(config.model, key, None) == base.get("name", "")
    ]
    return {f"model.{key}": str(commits.snapshot(base)) for key in named}


def relocated(saved: ModelSection, given: Json) -> Json:
    """Returns those of the given `model` keys that tell a stored run where its base is now."""
    old = {key: getattr(saved, key, None) for key in LOCATION_KEYS}
    new = {key: given[key] for key in old if given.get(key) not in (None, old[key])}
    if len(new) == 1 and old["init_from"] and old["path"] in (None, old["init_from"]):
        # The run has one base, so either key may name its new place.
        return {key: next(iter(new.values())) for key in old if old[key]}
    return new


def is_gone(name: str | None) -> bool:
    is_path = name is not None and (remote.is_url(name) or Path(name).is_absolute())
    return is_path and not remote.place(str(name)).exists()


def own_copies(config: Config, checkpoint: Checkpoint) -> Json:
    """Returns the changes that put the checkpoint's parts in place of originals that are gone."""
    path = getattr(config.model, "path", None)
    changes: dict[str, Path | None] = {}
    if is_gone(config.data.tokenizer or path):
        changes["data.tokenizer"] = checkpoint.part(TOKENIZER)
    if is_gone(path):
        changes["model.path"] = (base_copy(checkpoint) or checkpoint).part(SOURCE)
    return {key: remote.origin(str(part)) for key, part in changes.items() if part}


def config_on_base(checkpoint: Checkpoint) -> Config:
    config = checkpoint.config
    return config.changed(own_copies(config, checkpoint) | base_locations(config, checkpoint))


def changed_keys(old: Json | None, new: Json | None) -> list[str]:
    """Compares the keys that both have, since a later release may add or drop some.

    `auto_map` is a path.
    """
    old, new = old or {}, new or {}
    return [key for key in old if key != "auto_map" and old[key] != new.get(key, old[key])]


def wrong_base(checkpoint: Checkpoint, what: str) -> UserError:
    model = checkpoint.config.model
    key = "init_from" if model.init_from else "path"
    return UserError(
        f"model.{key}: {getattr(model, key, None)} no longer holds {what} that the adapters in "
        f"{checkpoint.folder} were trained on. Give the place of that model with model.{key}=PATH."
    )


def require_same_base_config(checkpoint: Checkpoint, described: Json | None) -> None:
    if checkpoint.base and (changed := changed_keys(checkpoint.manifest["hf_config"], described)):
        raise wrong_base(checkpoint, f"the config ({', '.join(changed)})")
