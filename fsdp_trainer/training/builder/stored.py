"""Opens a stored model's config and weights: a run, a checkpoint, an export or a Hub name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import nn

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.config.base import ModelSection
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json, LanguageModel, TensorSource
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import describe, plain_model
from fsdp_trainer.models.common.vocabulary import grown
from fsdp_trainer.models.hf.files import weight_files
from fsdp_trainer.packed import Format
from fsdp_trainer.registry import MODELS, Described, HasSource, OpensFiles, Packs, Scheduled
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.bucket import run_folder
from fsdp_trainer.storage.checkpoint.export import exported_recipe
from fsdp_trainer.storage.checkpoint.folder import is_checkpoint
from fsdp_trainer.storage.checkpoint.format import SOURCE, TOKENIZER, Checkpoint
from fsdp_trainer.storage.tensor_files import TensorFiles, folder_tensors
from fsdp_trainer.tensors import Layered, weight_shapes
from fsdp_trainer.training.builder.base_model import (
    ALONE,
    base_copy,
    base_digest,
    base_locations,
    changed_keys,
    config_on_base,
    format_settings,
    is_gone,
    require_same_base_config,
    sampled_digest,
    wrong_base,
)
from fsdp_trainer.training.builder.checkpoints import (
    refuse_missing_checkpoint,
    refuse_script_checkpoint,
)
from fsdp_trainer.training.builder.peft_folder import (
    folder_tokenizer,
    is_peft_folder,
    named_base,
    open_adapters,
)
from fsdp_trainer.transforms import adapters
from fsdp_trainer.transforms.quantised import as_sampled, dequantised, quantised, stored_only


@dataclass(frozen=True)
class Unmerged:
    adapter: AdapterConfig
    stored_formats: Mapping[str, Format]
    weights: TensorSource
    base: tuple[Config, LanguageModel] | None = None
    """The config and the plain model with which a run opens its base."""


@dataclass(frozen=True)
class Stored:
    config: Config | None
    """Builds the model with no adapter and nothing else at hand. None for bare weights."""
    weights: Callable[[LanguageModel], TensorSource]
    """For a plain model that no backend has taken yet. This is where files are verified."""
    checkpoint: Checkpoint | None = None
    unmerged: Callable[[LanguageModel], Unmerged | None] | None = None
    """Gives the weights as a run on a quantised base held them, and None for another run. Merged,
    they might not fit where it was trained."""


def trusts(section: object) -> bool:
    """Returns whether a `model` section lets the model's own code run."""
    return getattr(section, "trust_remote_code", False)


def with_trust(section: ModelSection, trusted: bool) -> ModelSection:
    """Sets the trust of a section that was read from a run, since a file never grants it."""
    return section.changed(trust_remote_code=trusted) if trusts(section) != trusted else section


def open_stored(name: str, base: str | None = None, with_weights: bool = True) -> Stored:
    """`base` replaces the one that a peft folder names. A checkpoint's weights are verified only
    `with_weights`.
    """
    place, open_model = remote.place(name), partial(_open_model, with_weights=with_weights)
    refuse_script_checkpoint(place)
    if is_checkpoint(place):
        return from_checkpoint(open_model(place))
    if (place / "checkpoints").is_dir():
        (folder := run_folder(place)).drop_copies()
        return from_checkpoint(folder.newest_whole(open_model))
    refuse_missing_checkpoint(place)
    if is_peft_folder(name):
        return _from_peft(name, base or named_base(name))
    stored = _open_files(name, remote.local(place))
    return replace(stored, config=stored.config and _portable(stored.config))


def stored_teacher(config: Config) -> Config:
    """Returns the teacher's own config, with the student's trust, and reads no weights."""
    if (name := config.objective.teacher) is None:
        raise UserError("objective.kind=distill needs a teacher. Set objective.teacher.")
    try:
        stored = open_stored(name, with_weights=False)
    except UserError as error:
        raise UserError(f"objective.teacher: {error}") from error
    if stored.config is None:
        raise UserError(f"objective.teacher: {name} has no model config.")
    section = stored.config.model
    changes: Json = {}
    if hasattr(section, "trust_remote_code"):
        changes["model.trust_remote_code"] = trusts(config.model)
    if hasattr(section, "fused_loss") and not getattr(config.model, "fused_loss", True):
        changes["model.fused_loss"] = False
    if stored.checkpoint:
        changes["adapter.base"] = stored.checkpoint.config.adapter.base
    return stored.config.changed(changes)


def plain_teacher(teacher: Config) -> LanguageModel:
    try:
        return plain_model(teacher)
    except UserError as error:
        raise UserError(f"objective.teacher: {error}") from error


def _portable(config: Config) -> Config:
    """Puts URLs in place of their local copies, since a run may resume on another machine."""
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
        reader = next(kind for kind in MODELS.values() if isinstance(kind, OpensFiles))
        section, weights = reader.open_file(path)
        return Stored(Config(model=section), lambda _: weights)
    if path.is_dir() and (recipe := exported_recipe(path)) is not None:
        return _from_export(path, load_recipe(recipe))
    where = str(path) if path.exists() else name
    pretrained = next(kind for kind in MODELS.values() if isinstance(kind, HasSource))
    stored = _from_folder(where, Config(model=pretrained.open_pretrained(where)))
    is_bare = path.is_dir() and not (path / "config.json").exists() and weight_files(where)
    return replace(stored, config=None) if is_bare else stored


def _from_folder(where: str, config: Config) -> Stored:
    kind = MODELS[config.model.kind]

    def weights(model: LanguageModel) -> TensorSource:
        if isinstance(kind, HasSource):
            return kind.read_folder(model, where)
        tensors = folder_tensors(Path(where))
        return kind.unpack(tensors) if isinstance(kind, Packs) else tensors

    return Stored(config, weights)


def _from_peft(folder: str, base: str) -> Stored:
    def apart(model: LanguageModel) -> tuple[AdapterConfig, TensorSource]:
        saved, frozen = open_adapters(folder, model), model.initial_weights(0)
        adapter = saved.config.model_copy(update={"dropout": 0.0})
        return adapter, Layered(saved.weights(frozen, adapter.token_ids), frozen)

    def unmerged(model: LanguageModel) -> Unmerged | None:
        if model.stored_parts() is None:
            return None
        adapter, weights = apart(model)
        held = Unmerged(adapter, model.stored_formats, quantised(model, adapter, weights))
        return held if adapter.kind == "lora" else None  # DoRA's norms need whole matrices.

    values = {"model": {"kind": "hf", "path": base}, "data.tokenizer": folder_tokenizer(folder)}
    return Stored(
        Config().changed(values),
        lambda model: adapters.merged(model, *apart(model)),
        None,
        unmerged,
    )


def _from_export(path: Path, config: Config) -> Stored:
    changes: Json = {}
    if config.data.tokenizer != "bytes":
        changes["data.tokenizer"] = str(path) if (path / "tokenizer_config.json").exists() else None
    if isinstance(kind := MODELS[config.model.kind], HasSource):
        changes["model"] = kind.from_export(config.model, path)
    return _from_folder(str(path), config.changed(changes))


def _open_model(path: remote.Place, with_weights: bool) -> Checkpoint:
    checkpoint = Checkpoint.open(path)
    weights = checkpoint.section("weights").files if with_weights else ()
    checkpoint.verify([*weights, *checkpoint.part_files()])
    return checkpoint


def _own_tokenizer(checkpoint: Checkpoint) -> Json:
    if part := checkpoint.part(TOKENIZER):
        return {"data.tokenizer": str(part.absolute())}
    if "data.chat_template" in checkpoint.manifest["data"] and not checkpoint.holds_its_parts:
        raise UserError(
            f"{checkpoint.folder}: an earlier release kept its tokenizer and chat template in its "
            f"run's folder. Copy {checkpoint.config.out}/{TOKENIZER} into the checkpoint."
        )
    return {}


def from_checkpoint(checkpoint: Checkpoint, moved: Json | None = None) -> Stored:
    """Opens a checkpoint's model. `moved` is what `relocated` gave."""
    manifest = checkpoint.manifest
    if moved:
        stated = manifest["config"] | {"model": manifest["config"]["model"] | moved}
        checkpoint = replace(checkpoint, manifest=manifest | {"config": stated})
    run, described = checkpoint.config, manifest["hf_config"]
    kind, progress = MODELS[run.model.kind], (checkpoint.step - 1) / manifest["total_steps"]
    section = run.model.changed(init_from=None)
    if isinstance(kind, Scheduled):
        section = kind.at_progress(section, progress)
    if described is not None and isinstance(kind, Described):
        kept = (base_copy(checkpoint) or checkpoint).part(SOURCE)
        section = kind.from_description(section, described, kept and kept.absolute())
    changes: Json = {"model": section, "adapter": {}, "train.continue_from": None}

    def base_of(model: LanguageModel) -> tuple[Config, LanguageModel]:
        config, base = config_on_base(checkpoint), model
        if described is not None:
            trusted = trusts(getattr(model, "config", None))
            base = plain_model(config.changed({"model": with_trust(config.model, trusted)}))
            require_same_base_config(checkpoint, describe(config, base))
        return config, base

    def unmerged(model: LanguageModel) -> Unmerged | None:
        config, base = base_of(model)
        if base.stored_parts() is None and run.adapter.base == "full":
            return None
        held = on_base(checkpoint, config, base)
        return Unmerged(run.adapter, base.stored_formats, held, (config, base))

    def weights(model: LanguageModel) -> TensorSource:
        saved: TensorSource = checkpoint.section("weights")
        if manifest["base"] is not None:
            config, base = base_of(model)
            saved = dequantised(base, on_base(checkpoint, config, base))
        return adapters.merged(model, run.adapter, saved)

    config = _portable(run.changed(changes | _own_tokenizer(checkpoint)))
    return Stored(config, weights, checkpoint, None if manifest["base"] is None else unmerged)


def open_base(config: Config, checkpoint: Checkpoint) -> Stored | None:
    """Opens the `model.init_from` of a run that carries on this checkpoint's adapters."""
    config = config.changed(base_locations(config, checkpoint))
    if is_gone(config.model.init_from):
        raise wrong_base(checkpoint, "the weights")
    return open_stored(config.model.init_from) if config.model.init_from else None


def on_base(
    checkpoint: Checkpoint, config: Config, plain: LanguageModel, world: World = ALONE
) -> TensorSource:
    """Returns an adapter run's weights: the checkpoint's adapters over the base."""
    saved, stored = checkpoint.section("weights"), open_base(config, checkpoint)
    weights = starting_weights(config, plain, stored)
    if checkpoint.base:
        origin = stored.checkpoint if stored else None
        same = checkpoint.base["sha256"] == base_digest(stored_only(plain, weights), origin, world)
    else:
        frozen = as_sampled(plain, config.adapter, weights)
        names = frozen.shapes.keys() - saved.shapes.keys()
        same = checkpoint.manifest["base_sample"] == sampled_digest(frozen, names)
    if not same:
        raise wrong_base(checkpoint, "the weights")
    if changed := changed_keys(checkpoint.base.get("formats"), format_settings(plain)):
        raise wrong_base(checkpoint, f"the quantization_config ({', '.join(changed)})")
    return Layered(saved, quantised(plain, config.adapter, weights))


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
    """Returns a new run's first weights. `stored` spares opening `init_from` again."""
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
