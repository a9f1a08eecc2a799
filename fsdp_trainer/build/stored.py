"""Whatever a user may call a model: a run, a checkpoint, an export, a hub name, a .pt file."""

from __future__ import annotations

import hashlib
import logging
import math
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from fsdp_trainer import remote
from fsdp_trainer.checkpoint.bucket import run_folder
from fsdp_trainer.checkpoint.export import exported_recipe
from fsdp_trainer.checkpoint.folder import RunFolder, is_checkpoint, writing
from fsdp_trainer.checkpoint.format import Checkpoint
from fsdp_trainer.config.base import ModelSection
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json, LanguageModel, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import plain_model
from fsdp_trainer.models.common.vocabulary import grown
from fsdp_trainer.registry import MODELS, SourceFiles
from fsdp_trainer.tensor_files import TensorFiles
from fsdp_trainer.tensors import Layered, weight_shapes
from fsdp_trainer.transforms import adapters, nf4

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stored:
    config: Config | None
    """Builds the model with no adapter and nothing else at hand. None for bare weights."""
    weights: Callable[[LanguageModel], TensorSource]
    """For a plain model that no backend has taken yet. This is where files are verified."""
    checkpoint: Checkpoint | None = None
    unmerged: Callable[[LanguageModel], TensorSource] | None = None
    """A QLoRA run's weights as it held them. Merged, they might not fit where it was trained."""


def trusts(section: object) -> bool:
    """Whether a `model` section lets the model's own code run."""
    return getattr(section, "trust_remote_code", False)


def _with_trust(section: ModelSection, trusted: bool) -> ModelSection:
    """For a section that was read from a run, since a file never grants trust."""
    return section.changed(trust_remote_code=trusted) if trusts(section) != trusted else section


def refuse_script_checkpoint(path: remote.Place) -> None:
    if path.name in ("ckpt_last.pt", "ckpt.pt"):
        raise UserError(
            f"{path}: is a checkpoint of the original fineweb_1b or bp_zbp script, whose model "
            "code is not public, so its key names are unknown. docs/migrating.md shows how to "
            "convert it to safetensors for model.init_from."
        )


def open_stored(name: str) -> Stored:
    place = remote.place(name)
    refuse_script_checkpoint(place)
    if is_checkpoint(place):
        return from_checkpoint(_open_weights(place))
    if (place / "checkpoints").is_dir():
        return from_checkpoint(run_folder(place).newest_whole(_open_weights))
    stored = _open_files(name, remote.local(place))
    return replace(stored, config=stored.config and _portable(stored.config))


def _portable(config: Config) -> Config:
    """With URLs in place of their local copies, since a run may resume on another machine."""
    names = {
        "model.path": getattr(config.model, "path", None),
        "data.tokenizer": config.data.tokenizer,
    }
    urls = {key: remote.origin(name) for key, name in names.items() if name}
    return config.changed({key: url for key, url in urls.items() if url != names[key]})


def _open_files(name: str, path: Path) -> Stored:
    if path.suffix == ".safetensors":
        return Stored(None, lambda _: TensorFiles([path]))
    if path.is_file() or path.suffix in (".pt", ".pth"):
        section, weights = next(filter(None, (kind.open_file(path) for kind in MODELS.values())))
        return Stored(Config(model=section), lambda _: weights)
    if path.is_dir() and (recipe := exported_recipe(path)) is not None:
        return _from_export(path, load_recipe(recipe))
    where = str(path) if path.exists() else name
    section = next(filter(None, (kind.open_pretrained(where) for kind in MODELS.values())))
    return _from_folder(where, Config(model=section))


def _from_folder(where: str, config: Config) -> Stored:
    return Stored(config, lambda model: MODELS[config.model.kind].read_folder(model, where))


def _from_export(path: Path, config: Config) -> Stored:
    # The first exports record no `bos`, and were trained without one.
    changes: Json = {} if "bos" in config.data.model_fields_set else {"data.bos": False}
    if config.data.tokenizer != "bytes":
        changes["data.tokenizer"] = str(path) if (path / "tokenizer_config.json").exists() else None
    changes["model"] = MODELS[config.model.kind].from_export(config.model, path)
    return _from_folder(str(path), config.changed(changes))


def _open_weights(path: remote.Place) -> Checkpoint:
    checkpoint = Checkpoint.open(path)
    checkpoint.verify(checkpoint.section("weights").files)
    return checkpoint


def run_folder_of(checkpoint: Checkpoint) -> RunFolder:
    folder = run_folder(checkpoint.folder.resolve().parent.parent)
    folder.fetch()
    return folder


def relocated(saved: ModelSection, given: ModelSection) -> Json:
    """The `model` keys that tell a stored run where its base model is now."""
    old = {key: getattr(saved, key, None) for key in ("path", "init_from")}
    new = {
        key: value for key in old if (value := getattr(given, key, None)) not in (None, old[key])
    }
    if len(new) == 1 and old["init_from"] and old["path"] in (None, old["init_from"]):
        # The run has one base, so either key may name its new place.
        return {key: next(iter(new.values())) for key in old if old[key]}
    return new


def from_checkpoint(checkpoint: Checkpoint, moved: Json | None = None) -> Stored:
    """`moved` is what `relocated` gave."""
    manifest, folder = checkpoint.manifest, run_folder_of(checkpoint)
    if moved:
        stated = manifest["config"] | {"model": manifest["config"]["model"] | moved}
        checkpoint = replace(checkpoint, manifest=manifest | {"config": stated})
    run, described = checkpoint.config, manifest["hf_config"]
    kind, progress = MODELS[run.model.kind], (checkpoint.step - 1) / manifest["total_steps"]
    section = kind.at_progress(run.model, progress).changed(init_from=None)
    if described is not None:
        section = kind.from_description(section, described, folder.source)
    changes: Json = {"model": section, "adapter": {}, "train.continue_from": None}
    if folder.tokenizer.is_dir():
        changes["data.tokenizer"] = str(folder.tokenizer)

    def weights(model: LanguageModel, merge: bool = True) -> TensorSource:
        saved: TensorSource = checkpoint.section("weights")
        if manifest["base"] is not None:
            base = model
            if described is not None:
                trusted = trusts(getattr(model, "config", None))
                base = plain_model(run.changed({"model": _with_trust(run.model, trusted)}))
            frozen = nf4.quantised(base, run.adapter, starting_weights(run, base))
            saved = with_base(checkpoint, frozen)
            saved = nf4.dequantised(base, saved) if merge else saved
        return adapters.merged(model, run.adapter, saved) if merge else saved

    unmerged = partial(weights, merge=False) if run.adapter.base == "nf4" else None
    return Stored(_portable(run.changed(changes)), weights, checkpoint, unmerged)


def stored_source(stored: Stored, trusted: bool) -> SourceFiles | None:
    if stored.checkpoint is not None:
        return _run_source(stored.checkpoint, trusted)
    return None if stored.config is None else _new_source(stored.config, trusted)


def _new_source(config: Config, trusted: bool, stored: Stored | None = None) -> SourceFiles | None:
    """That of the model which gives a run its first weights."""
    section, kind = config.model, MODELS[config.model.kind]
    if not kind.has_source:
        return None
    if section.init_from:
        stored = stored or open_stored(section.init_from)
        if source := stored_source(stored, trusted):
            return source
    return kind.open_source(_with_trust(section, trusted))


def _run_source(checkpoint: Checkpoint, trusted: bool) -> SourceFiles | None:
    """The run's own copy, or else the original."""
    section, kept = checkpoint.config.model, run_folder_of(checkpoint).source
    if MODELS[section.kind].has_source and kept.is_dir():
        return MODELS[section.kind].open_source(_with_trust(section, trusted), kept)
    return _new_source(checkpoint.config, trusted)


def keep_source(
    folder: RunFolder, config: Config, stored: Stored | None, earlier: Checkpoint | None
) -> None:
    """Copy what an export needs of the source. An adapter run needs all of it, so keeps none."""
    if config.adapter.kind != "none" or folder.source.exists():
        return
    trusted, draft = trusts(config.model), folder.path / ".source.tmp"
    try:
        if earlier is not None and run_folder_of(earlier).source.is_dir():
            source = _run_source(earlier, trusted)
        else:
            source = _new_source(config, trusted, stored)
        if source is not None:
            with writing(draft):
                shutil.rmtree(draft, ignore_errors=True)
                source.keep(draft)
                draft.rename(folder.source)
    except UserError as error:
        logger.warning(
            "The run keeps no copy of its source's files, so `export` will need the original. %s",
            error,
        )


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
            f"{checkpoint.folder} were trained on. Give their place with model.{key}=PATH."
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
    # Frozen new rows could learn nothing.
    if model.has_grown_vocabulary or config.adapter.kind == "none":
        weights = grown(weights, weight_shapes(model), model.vocab_size)
    return check_fit(model, weights, f"model.init_from: {config.model.init_from}")
