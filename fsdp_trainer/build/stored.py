"""Whatever a user may call a model: a run, a checkpoint, an export, a hub name, a .pt file."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from fsdp_trainer.checkpoint.export import exported_recipe
from fsdp_trainer.checkpoint.folder import RunFolder, is_checkpoint
from fsdp_trainer.checkpoint.format import Checkpoint
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.config.models import HFConfig
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import plain_model
from fsdp_trainer.models.fractus.legacy import read_legacy
from fsdp_trainer.models.hf.model import read_folder
from fsdp_trainer.models.ternary.packing import unpack
from fsdp_trainer.registry import MODELS
from fsdp_trainer.tensor_files import TensorFiles, folder_tensors
from fsdp_trainer.tensors import Layered, weight_shapes
from fsdp_trainer.transforms import adapters

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stored:
    config: Config | None
    """Builds the model with no adapter and nothing else at hand. None for bare weights."""
    weights: Callable[[LanguageModel], TensorSource]
    """For a plain model that no backend has taken yet. This is where files are verified."""


def refuse_script_checkpoint(path: Path) -> None:
    if path.name in ("ckpt_last.pt", "ckpt.pt"):
        raise UserError(
            f"{path}: is a checkpoint of the original fineweb_1b or bp_zbp script, whose model "
            "code is not public, so its key names are unknown. docs/migrating.md shows how to "
            "convert it to safetensors for model.init_from."
        )


def open_stored(name: str) -> Stored:
    path = Path(name).expanduser()
    refuse_script_checkpoint(path)
    if path.suffix == ".safetensors":
        return Stored(None, lambda _: TensorFiles([path]))
    if path.is_file() or path.suffix in (".pt", ".pth"):
        section, weights = read_legacy(path)
        return Stored(Config(model=section), lambda _: weights)
    if is_checkpoint(path):
        return _from_checkpoint(_open_weights(path))
    if (folder := RunFolder(path)).checkpoints.is_dir():
        return _from_checkpoint(folder.newest_whole(_open_weights))
    if path.is_dir() and (recipe := exported_recipe(path)) is not None:
        return _from_export(path, load_recipe(recipe))
    where = str(path) if path.exists() else name
    return Stored(Config(model=HFConfig(path=where)), lambda model: read_folder(model, where))


def _from_export(path: Path, config: Config) -> Stored:
    changes: dict[str, object] = {}
    if config.data.tokenizer != "bytes":
        changes["data.tokenizer"] = str(path) if (path / "tokenizer_config.json").exists() else None
    if config.model.kind != "hf":
        return Stored(config.changed(changes), lambda _: unpack(folder_tensors(path)))
    changes["model"] = {"kind": "hf", "path": str(path), "fused_loss": config.model.fused_loss}
    return Stored(config.changed(changes), lambda model: read_folder(model, path))


def _open_weights(path: Path) -> Checkpoint:
    checkpoint = Checkpoint.open(path)
    checkpoint.verify(checkpoint.section("weights").files)
    return checkpoint


def _from_checkpoint(checkpoint: Checkpoint) -> Stored:
    manifest = checkpoint.manifest
    run = checkpoint.config
    progress = (checkpoint.step - 1) / manifest["total_steps"]
    section = MODELS[run.model.kind].at_progress(run.model, progress).changed(init_from=None)
    changes: dict[str, object] = {"model": section, "adapter": {}, "train.continue_from": None}
    if manifest["hf_config"] is not None:
        # Trust is given on the command line, never by a file that may come from someone else.
        changes["model"] = {
            "kind": "hf",
            "path": run.at("model.path") if getattr(run.model, "trust_remote_code", 0) else None,
            "config": manifest["hf_config"],
            "pretrained": False,
            "fused_loss": getattr(run.model, "fused_loss", True),
        }
    if (tokenizer := RunFolder(checkpoint.folder.resolve().parent.parent).tokenizer).is_dir():
        changes["data.tokenizer"] = str(tokenizer)

    def weights(model: LanguageModel) -> TensorSource:
        saved: TensorSource = checkpoint.section("weights")
        if manifest["base"] is not None:
            source = plain_model(run) if run.model.kind == "hf" else model
            saved = with_base(checkpoint, starting_weights(run, source))
        return saved if run.adapter.kind == "none" else adapters.merged(model, run.adapter, saved)

    return Stored(run.changed(changes), weights)


def base_digest(base: TensorSource, names: Iterable[str]) -> str:
    """Of the start of each frozen weight: enough to tell one base model from another."""
    digest = hashlib.sha256()
    for name in sorted(names):
        start = base.read(name, 0, min(256, math.prod(base.shapes[name])))
        digest.update(start.to(torch.bfloat16).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def with_base(checkpoint: Checkpoint, base: TensorSource) -> TensorSource:
    """An adapter run's weights: its checkpoint holds only the adapters."""
    saved = checkpoint.section("weights")
    if base_digest(base, base.shapes.keys() - saved.shapes.keys()) != checkpoint.manifest["base"]:
        model = checkpoint.manifest["config"]["model"]
        key = "init_from" if model["init_from"] else "path"
        raise UserError(
            f"model.{key}: {model.get(key)} no longer holds the weights that the adapters in "
            f"{checkpoint.folder} were trained on. Restore them."
        )
    return Layered(saved, base)


def check_fit(model: nn.Module, weights: TensorSource, where: str) -> TensorSource:
    needed, given = weight_shapes(model), weights.shapes
    for name in [*needed, *given]:
        if needed.get(name) != given.get(name):
            has, needs = (list(s[name]) if name in s else "nothing" for s in (given, needed))
            raise UserError(
                f"{where}: does not fit the model: for {name} it has {has}, and the model needs "
                f"{needs}. Give the model the kind and sizes of these weights."
            )
    return weights


def starting_weights(
    config: Config, model: LanguageModel, stored: Stored | None = None
) -> TensorSource:
    """What a new run's plain model starts from. `stored` spares opening `init_from` again."""
    if config.model.init_from is None:
        return model.initial_weights(config.seed)
    stored = stored or open_stored(config.model.init_from)
    weights = stored.weights(model)
    if stored.config and stored.config.model.kind == config.model.kind:
        kind = MODELS[config.model.kind]
        weights = kind.grow(stored.config.model, weights, config.model, config.seed)
    return check_fit(model, weights, f"model.init_from: {config.model.init_from}")
