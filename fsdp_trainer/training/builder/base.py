"""The frozen model under a run's adapters: which one it is, and where it lies now.

The manifest's `base` has a `sha256`. A base that is a checkpoint adds its `step`, and one on the
Hub its `name`, its `commit` and the `files` that were read.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable
from contextlib import suppress

import torch

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json, TensorSource
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf import commits
from fsdp_trainer.runtime import hardware
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.format import BASE, Checkpoint
from fsdp_trainer.tensors import PIECE

ALONE = World(hardware.CPU)
PLACES = ("init_from", "path")
"""The `model` keys that say where weights are. The first that is set gives them."""


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _checkpoint_digest(checkpoint: Checkpoint) -> str:
    """Of its files, since weights that are merged from adapters vary with the machine."""
    files = checkpoint.manifest["files"]
    return _digest([files[name] for name in checkpoint.section("weights").files])


def _tensor_digest(weights: TensorSource, name: str) -> str:
    digest, size = hashlib.sha256(), math.prod(weights.shapes[name])
    for start in range(0, size, 8 * PIECE):
        piece = weights.read(name, start, min(size, start + 8 * PIECE))
        digest.update(piece.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def base_digest(weights: TensorSource, checkpoint: Checkpoint | None, world: World) -> str:
    """Of every byte of the weights, which are those of `checkpoint` if there is one."""
    if checkpoint is not None:
        return _checkpoint_digest(checkpoint)
    own = sorted(weights.shapes)[world.rank :: world.size]
    parts = world.each(lambda: {name: _tensor_digest(weights, name) for name in own})
    return _digest({name: digest for part in parts for name, digest in part.items()})


def sampled_digest(weights: TensorSource, names: Iterable[str]) -> str:
    """Returns a digest of the start of each frozen weight, as in a manifest's `base_sample`."""
    digest = hashlib.sha256()
    for name in sorted(names):
        start = weights.read(name, 0, min(256, math.prod(weights.shapes[name])))
        digest.update(start.to(torch.bfloat16).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def describe_base(
    config: Config, weights: TensorSource, checkpoint: Checkpoint | None, world: World
) -> Json:
    """The manifest's `base`."""
    base: Json = {"sha256": base_digest(weights, checkpoint, world)}
    if checkpoint is not None:
        return base | {"step": checkpoint.step}
    section = config.model
    path = getattr(section, "path", None) if getattr(section, "pretrained", False) else None
    return base | world.first(lambda: commits.pin(section.init_from or path))


def kept_base(checkpoint: Checkpoint) -> Checkpoint | None:
    """The run's copy of a base that is a checkpoint. Its digest tells it from a stranger's."""
    if "step" not in checkpoint.base:
        return None
    homes = (checkpoint.folder, checkpoint.run, remote.place(checkpoint.config.out or ""))
    for home in filter(None, homes):
        with suppress(UserError):
            copy = Checkpoint.open(home / BASE)
            if _checkpoint_digest(copy) == checkpoint.base["sha256"]:
                return copy
    return None


def base_places(config: Config, checkpoint: Checkpoint) -> Json:
    """The changes to `config` with which it reads the very base that the checkpoint had."""
    if copy := kept_base(checkpoint):
        return {"model.init_from": str(copy.folder)}
    base = checkpoint.base
    named = [key for key in PLACES if getattr(config.model, key, None) == base.get("name", "")]
    return {f"model.{key}": str(commits.snapshot(base)) for key in named}
