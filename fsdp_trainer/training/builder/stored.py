"""Whatever a user may call a model: a run, a checkpoint, an export, a hub name, a .pt file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import nn

from fsdp_trainer.config.base import ModelSection
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json, LanguageModel, TensorSource
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import plain_model
from fsdp_trainer.models.common.vocabulary import grown
from fsdp_trainer.models.hf.files import weight_files
from fsdp_trainer.registry import MODELS, SourceFiles
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.bucket import run_folder
from fsdp_trainer.storage.checkpoint.export import exported_recipe
from fsdp_trainer.storage.checkpoint.folder import is_checkpoint
from fsdp_trainer.storage.checkpoint.format import SOURCE, TOKENIZER, Checkpoint
from fsdp_trainer.storage.tensor_files import TensorFiles
from fsdp_trainer.tensors import Layered, weight_shapes
from fsdp_trainer.training.builder.base import (
    ALONE,
    PLACES,
    base_digest,
    base_places,
    kept_base,
    sampled_digest,
)
from fsdp_trainer.transforms import adapters, nf4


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


def refuse_missing_checkpoint(path: remote.Place) -> None:
    """For a path into a run at which there is nothing."""
    inside = path.parent.name == "checkpoints"
    if not (inside or path.name.startswith(("step-", "checkpoint-"))) or path.exists():
        return
    if saved := run_folder(path.parent.parent if inside else path.parent).saved():
        names = ", ".join(checkpoint.name for checkpoint in saved)
        raise UserError(f"{path}: there is no such checkpoint. {saved[0].parent} has {names}.")


def best_checkpoint(name: str) -> str:
    """Where the run's checkpoint with the lowest validation loss is."""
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


def open_stored(name: str) -> Stored:
    place = remote.place(name)
    refuse_script_checkpoint(place)
    if is_checkpoint(place):
        return from_checkpoint(_open_model(place))
    if (place / "checkpoints").is_dir():
        (folder := run_folder(place)).drop_copies()
        return from_checkpoint(folder.newest_whole(_open_model))
    refuse_missing_checkpoint(place)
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
    stored = _from_folder(where, Config(model=section))
    is_bare = path.is_dir() and not (path / "config.json").exists() and weight_files(where)
    return replace(stored, config=None) if is_bare else stored


def _from_folder(where: str, config: Config) -> Stored:
    return Stored(config, lambda model: MODELS[config.model.kind].read_folder(model, where))


def _from_export(path: Path, config: Config) -> Stored:
    changes: Json = {}
    if config.data.tokenizer != "bytes":
        changes["data.tokenizer"] = str(path) if (path / "tokenizer_config.json").exists() else None
    changes["model"] = MODELS[config.model.kind].from_export(config.model, path)
    return _from_folder(str(path), config.changed(changes))


def _open_model(path: remote.Place) -> Checkpoint:
    checkpoint = Checkpoint.open(path)
    checkpoint.verify([*checkpoint.section("weights").files, *checkpoint.part_files()])
    return checkpoint


def relocated(saved: ModelSection, given: Json) -> Json:
    """Of the `model` keys that are given, those that tell a stored run where its base is now."""
    old = {key: getattr(saved, key, None) for key in PLACES}
    new = {key: given[key] for key in old if given.get(key) not in (None, old[key])}
    if len(new) == 1 and old["init_from"] and old["path"] in (None, old["init_from"]):
        # The run has one base, so either key may name its new place.
        return {key: next(iter(new.values())) for key in old if old[key]}
    return new


def _is_gone(name: str | None) -> bool:
    is_path = name is not None and (remote.is_url(name) or Path(name).is_absolute())
    return is_path and not remote.place(str(name)).exists()


def own_copies(config: Config, checkpoint: Checkpoint) -> Json:
    """The changes that put the checkpoint's parts in place of originals that are gone."""
    path = getattr(config.model, "path", None)
    changes: dict[str, Path | None] = {}
    if _is_gone(config.data.tokenizer or path):
        changes["data.tokenizer"] = checkpoint.part(TOKENIZER)
    if _is_gone(path):
        changes["model.path"] = (kept_base(checkpoint) or checkpoint).part(SOURCE)
    return {key: remote.origin(str(part)) for key, part in changes.items() if part}


def _on_its_base(checkpoint: Checkpoint) -> Config:
    config = checkpoint.config
    return config.changed(own_copies(config, checkpoint) | base_places(config, checkpoint))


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
    """`moved` is what `relocated` gave."""
    manifest = checkpoint.manifest
    if moved:
        stated = manifest["config"] | {"model": manifest["config"]["model"] | moved}
        checkpoint = replace(checkpoint, manifest=manifest | {"config": stated})
    run, described = checkpoint.config, manifest["hf_config"]
    kind, progress = MODELS[run.model.kind], (checkpoint.step - 1) / manifest["total_steps"]
    section = kind.at_progress(run.model, progress).changed(init_from=None)
    if described is not None:
        kept = (kept_base(checkpoint) or checkpoint).part(SOURCE)
        section = kind.from_description(section, described, kept and kept.absolute())
    changes: Json = {"model": section, "adapter": {}, "train.continue_from": None}

    def weights(model: LanguageModel, merge: bool = True) -> TensorSource:
        saved: TensorSource = checkpoint.section("weights")
        if manifest["base"] is not None:
            config, base = _on_its_base(checkpoint), model
            if described is not None:
                trusted = trusts(getattr(model, "config", None))
                base = plain_model(config.changed({"model": _with_trust(config.model, trusted)}))
                _require_same_base_config(checkpoint, kind.describe(base))
            saved = on_base(checkpoint, config, base)
            saved = nf4.dequantised(base, saved) if merge else saved
        return adapters.merged(model, run.adapter, saved) if merge else saved

    unmerged = partial(weights, merge=False) if run.adapter.base == "nf4" else None
    config = _portable(run.changed(changes | _own_tokenizer(checkpoint)))
    return Stored(config, weights, checkpoint, unmerged)


def stored_source(stored: Stored, trusted: bool) -> SourceFiles | None:
    if stored.checkpoint is not None:
        return run_source(stored.checkpoint, trusted)
    return None if stored.config is None else new_source(stored.config, trusted)


def new_source(config: Config, trusted: bool, stored: Stored | None = None) -> SourceFiles | None:
    """That of the model which gives a run its first weights."""
    section, kind = config.model, MODELS[config.model.kind]
    if not kind.has_source:
        return None
    if section.init_from:
        stored = stored or open_stored(section.init_from)
        if source := stored_source(stored, trusted):
            return source
    return kind.open_source(_with_trust(section, trusted))


def run_source(checkpoint: Checkpoint, trusted: bool) -> SourceFiles | None:
    """The checkpoint's own copy. Adapter runs and some old ones have none, so read the original."""
    section = checkpoint.config.model
    if MODELS[section.kind].has_source and (kept := checkpoint.part(SOURCE)):
        return MODELS[section.kind].open_source(_with_trust(section, trusted), kept)
    if checkpoint.holds_its_parts and checkpoint.manifest["base"] is None:
        return None
    return new_source(_on_its_base(checkpoint), trusted)


def changed_keys(old: Json | None, new: Json | None) -> list[str]:
    """Those that both have, since a later release may add or drop some. `auto_map` is a path."""
    old, new = old or {}, new or {}
    return [key for key in old if key != "auto_map" and old[key] != new.get(key, old[key])]


def _other_base(checkpoint: Checkpoint, what: str) -> UserError:
    model = checkpoint.config.model
    key = "init_from" if model.init_from else "path"
    return UserError(
        f"model.{key}: {getattr(model, key, None)} no longer holds {what} that the adapters in "
        f"{checkpoint.folder} were trained on. Give the place of that model with model.{key}=PATH."
    )


def _require_same_base_config(checkpoint: Checkpoint, described: Json | None) -> None:
    if checkpoint.base and (changed := changed_keys(checkpoint.manifest["hf_config"], described)):
        raise _other_base(checkpoint, f"the config ({', '.join(changed)})")


def open_base(config: Config, checkpoint: Checkpoint) -> Stored | None:
    """The `model.init_from` of a run that carries on this checkpoint's adapters."""
    config = config.changed(base_places(config, checkpoint))
    if _is_gone(config.model.init_from):
        raise _other_base(checkpoint, "the weights")
    return open_stored(config.model.init_from) if config.model.init_from else None


def on_base(
    checkpoint: Checkpoint, config: Config, plain: LanguageModel, world: World = ALONE
) -> TensorSource:
    """An adapter run's weights: its checkpoint holds only the adapters."""
    saved, stored = checkpoint.section("weights"), open_base(config, checkpoint)
    weights = starting_weights(config, plain, stored)
    frozen = nf4.quantised(plain, config.adapter, weights)
    if checkpoint.base:
        origin = stored.checkpoint if stored else None
        same = checkpoint.base["sha256"] == base_digest(weights, origin, world)
    else:
        names = frozen.shapes.keys() - saved.shapes.keys()
        same = checkpoint.manifest["base_sample"] == sampled_digest(frozen, names)
    if not same:
        raise _other_base(checkpoint, "the weights")
    return Layered(saved, frozen)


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
