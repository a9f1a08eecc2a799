"""From a recipe, overrides and launcher flags to a validated `Config`, and back to YAML.

An override also drops the recipe's keys that it makes stale. It never drops another override
(but for the run's length, where the last one wins), so their order does not matter.
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fsdp_trainer.compat.deepspeed import SOURCE, STAGES, fold
from fsdp_trainer.compat.fsdp import fsdp_settings
from fsdp_trainer.config.credentials import scrub
from fsdp_trainer.config.files import check_limits, read_json, read_yaml, typed, write_yaml
from fsdp_trainer.config.keys import all_keys, nearest
from fsdp_trainer.config.schema import DEFAULT_KIND, Config
from fsdp_trainer.config.settings import (
    Overrides,
    Setting,
    flatten,
    parse_overrides,
    read_value,
    shown,
    validate,
)
from fsdp_trainer.errors import UserError
from fsdp_trainer.registry import BACKENDS, MODELS, OFFLOADS

logger = logging.getLogger(__name__)

Recipe = str | Path | Mapping[str, Any] | Config

RECIPES = Path(__file__).resolve().parent.parent / "recipes"
PACKAGED = "packaged recipe "
LENGTHS = ("train.steps", "train.tokens", "train.epochs")
DESCRIBE_DATA_SET = ("data.subset", "data.split", "data.val_split", "data.revision")


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_recipe(
    recipe: Recipe,
    overrides: Overrides = (),
    *,
    fsdp: str | None = None,
    deepspeed: str | Path | None = None,
) -> Config:
    """`recipe` is a packaged recipe's name, a YAML file, a run folder, a mapping or a config."""
    return combine(read_recipe(recipe), parse_overrides(overrides), fsdp=fsdp, deepspeed=deepspeed)


def apply_overrides(config: Config, overrides: Overrides) -> Config:
    return load_recipe(config, overrides)


def dump_recipe(config: Config) -> str:
    """YAML with every key, which `load_recipe` reads back as an equal config."""
    return write_yaml(scrub(config.model_dump(mode="json")))


def read_recipe(recipe: Recipe) -> list[Setting]:
    source = "recipe"
    if isinstance(recipe, Config):
        tree = recipe.model_dump(exclude_unset=True)
        tree.setdefault("model", {})["kind"] = recipe.model.kind
    elif isinstance(recipe, Mapping):
        tree = dict(recipe)
        check_limits(tree, source)
    else:
        path = _find(os.fspath(recipe))
        tree = read_yaml(path)
        source = PACKAGED + path.name if path.parent == RECIPES else str(path)
    if "zero_optimization" in tree:
        raise UserError(f"{source}: this is DeepSpeed JSON. Name a recipe, then --deepspeed FILE.")
    version, newest = typed(tree.get("version")), all_keys()["version"].default
    if isinstance(version, int) and version > newest:
        raise UserError(
            f"{source}: version {version} is newer than this program, which reads version "
            f"{newest}. Upgrade fsdp-trainer."
        )
    settings: dict[str, Setting] = {}
    for setting in flatten(tree, source):
        if settings.setdefault(setting.key, setting) is not setting:
            raise setting.refuse(f"{setting.key} is given twice. Keep one.")
    # A whole mapping goes first, so that it cannot replace a dotted key that reaches into it.
    return sorted(settings.values(), key=lambda setting: setting.key not in all_keys())


def _find(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if name in recipe_names():
        return RECIPES / f"{name}.yaml"
    if name and os.path.isfile(path / "config.yaml"):
        return path / "config.yaml"
    guess = nearest(path.name.removesuffix(".yaml"), recipe_names())
    raise UserError(
        f"No recipe or file named {shown(name)}.{f' Did you mean {guess}?' if guess else ''}\n"
        f"Give a YAML file, or one of: {', '.join(recipe_names())}."
    )


def values_of(settings: Iterable[Setting]) -> dict[str, Any]:
    keys = all_keys()
    return {s.key: read_value(key, s.value) for s in settings if (key := keys.find(s.key))}


def combine(
    recipe: Sequence[Setting],
    overrides: Sequence[Setting],
    *,
    fsdp: str | None = None,
    deepspeed: str | Path | None = None,
) -> Config:
    if fsdp is not None and deepspeed is not None:
        raise UserError("--fsdp and --deepspeed each choose the backend. Keep one.")
    lengths = [s for s in overrides if s.key in LENGTHS and values_of([s])[s.key] is not None]
    overrides = [s for s in overrides if s not in lengths or s.key == lengths[-1].key]
    old, new = values_of(recipe), values_of(overrides)
    kind = _kind([*recipe, *overrides])
    stale = _stale(recipe, new, kind)
    flags: list[Setting] = []
    if fsdp is not None:
        flags = _fsdp_flags(fsdp, old, new)
    if deepspeed is not None:
        flags = [Setting("backend.deepspeed", read_json(Path(deepspeed)), str(deepspeed))]
    if flags:
        stale.append("backend")
    prefixes = tuple(f"{name}." for name in stale)
    kept = [s for s in recipe if not f"{s.key}.".startswith(prefixes)]
    config = validate([*kept, *flags, *overrides], kind)
    if deepspeed is not None and (name := config.backend.name) not in ("auto", *STAGES):
        raise UserError(f"--deepspeed and backend.name={name} each choose the backend. Keep one.")
    if deepspeed is not None or config.backend.deepspeed:
        return fold(config, str(deepspeed or SOURCE), offload_stated="backend.offload" in new)
    return config


def _kind(settings: Sequence[Setting]) -> str:
    values = values_of(settings)
    stated = [setting for setting in settings if setting.key == "model.kind"]
    if not stated:
        return "hf" if values.get("model.path") else DEFAULT_KIND
    kind = str(values["model.kind"]).lower()
    if kind not in MODELS:
        raise stated[-1].refuse(
            f"model.kind cannot be {shown(stated[-1].value)}. Expected one of {', '.join(MODELS)}."
        )
    return kind


def _stale(recipe: Sequence[Setting], new: dict[str, Any], kind: str) -> list[str]:
    """The recipe's keys and sections that the overrides make out of date."""
    old = values_of(recipe)

    def replaced(key: str) -> bool:
        return new.get(key) is not None and new[key] != old.get(key)

    name = new.get("backend.name")
    stale = ["model"] if kind != _kind(recipe) else []
    if any(new.get(key) is not None for key in LENGTHS):
        stale += LENGTHS
    if "data.train" in new:
        stale.append("data.val")
    if replaced("data.train"):
        stale += [*DESCRIBE_DATA_SET, "data.mix"]
    if any(key.startswith("data.mix.") for key in new) and old.get("data.train"):
        stale += ["data.train", "data.val", *DESCRIBE_DATA_SET]
    # A packaged recipe's vocabulary stands in for a tokenizer's. The user's own may be padded, or
    # belong to saved weights.
    packaged = any(s.origin.startswith(PACKAGED) for s in recipe if s.key == "model.vocab_size")
    if replaced("data.tokenizer") and packaged and not MODELS[kind].fixed_vocabulary:
        stale.append("model.vocab_size")
    stands_in = any(s.origin.startswith(PACKAGED) for s in recipe if s.key == "data.tokenizer")
    weights = new.get("model.init_from") or new.get("train.continue_from") or new.get("model.path")
    if stands_in and "data.tokenizer" not in new and _brings_tokenizer(weights):
        stale.append("data.tokenizer")
    if replaced("backend.name") and "auto" not in (old.get("backend.name", "auto"), name):
        # So that a saved run resumes on another backend with one override.
        tied = ["backend.deepspeed", "backend.reshard", "backend.shard_size"]
        offload = OFFLOADS.get(str(old.get("backend.offload")))
        if name not in BACKENDS or offload not in BACKENDS[name].abilities:
            tied.append("backend.offload")
        defaults = {key: all_keys()[key].default for key in tied if key not in new}
        if lost := [key for key, default in defaults.items() if old.get(key, default) != default]:
            logger.info("backend.name=%s drops the recipe's %s.", name, ", ".join(lost))
        stale += tied
    return stale


def _brings_tokenizer(model: object) -> bool:
    """A hub name does, and so may a folder, a run or one of its checkpoints."""
    if not isinstance(model, str):
        return False
    path = Path(os.path.expanduser(model))
    places = ("tokenizer_config.json", "tokenizer.json", "tokenizer")
    if path.parent.name == "checkpoints" and path.name.startswith("step-"):
        path = path.parent.parent
    return not os.path.exists(path) or any(os.path.exists(path / place) for place in places)


def _fsdp_flags(words: str, old: dict[str, Any], new: dict[str, Any]) -> list[Setting]:
    decided = fsdp_settings(words)
    for key, value in decided.items():
        if new.get(key, value) != value:
            raise UserError(
                f'--fsdp "{words}" means {key}={shown(value)}, which contradicts '
                f"{key}={shown(new[key])}. Remove one of them."
            )
    decided.setdefault("backend.shard_size", old.get("backend.shard_size") or "node")
    return [Setting(key, value, "--fsdp") for key, value in decided.items()]
