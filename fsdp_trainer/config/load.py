"""A recipe, overrides and flags go one way to a `Config`: parse, merge, validate."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fsdp_trainer.config.credentials import scrub
from fsdp_trainer.config.deepspeed import SOURCE, STAGES, backend_named, fold
from fsdp_trainer.config.files import check_limits, read_json, read_yaml, write_yaml
from fsdp_trainer.config.fsdp import fsdp_flags
from fsdp_trainer.config.keys import all_keys, nearest
from fsdp_trainer.config.merge import PACKAGED, merge
from fsdp_trainer.config.migrations import upgrade_recipe
from fsdp_trainer.config.parse import (
    Overrides,
    Setting,
    flatten,
    parse_overrides,
    shown,
    values_of,
)
from fsdp_trainer.config.schema import Config
from fsdp_trainer.config.validate import validate
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote

logger = logging.getLogger(__name__)

Recipe = str | Path | Mapping[str, Any] | Config

RECIPES = Path(__file__).resolve().parent.parent / "recipes"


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
    """Returns YAML with every key, which `load_recipe` reads back as an equal config."""
    return write_yaml(scrub(config.model_dump(mode="json"), config.data.public_queries))


def read_recipe(recipe: Recipe) -> list[Setting]:
    source, is_stored = "recipe", False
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
        is_stored = remote.is_url(os.fspath(recipe)) or _is_in_a_run(path)
    if "zero_optimization" in tree:
        raise UserError(f"{source}: this is DeepSpeed JSON. Name a recipe, then --deepspeed FILE.")
    settings: dict[str, Setting] = {}
    for setting in flatten(tree, source):
        if settings.setdefault(setting.key, setting) is not setting:
            raise setting.refuse(f"{setting.key} is given twice. Keep one.")
    if is_stored and (tasks := settings.pop("eval.tasks", None)) and tasks.value:
        logger.warning(
            "%s: a task may run code, so the eval.tasks of a stored run or a download, %s, are "
            "scored only if an override names them.",
            source,
            shown(tasks.value),
        )
    # A whole mapping goes first, so that it cannot replace a dotted key that reaches into it.
    ordered = sorted(settings.values(), key=lambda setting: setting.key not in all_keys())
    return upgrade_recipe(ordered, source)


def _is_in_a_run(path: Path) -> bool:
    beside = ("metrics.jsonl", "checkpoints")
    return path.name == "config.yaml" and any((path.parent / name).exists() for name in beside)


def _find(name: str) -> Path:
    if remote.is_url(name):
        url = remote.Url.parse(name)
        return remote.local(url / "config.yaml" if url.is_dir() else url)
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


def combine(
    recipe: Sequence[Setting],
    overrides: Sequence[Setting],
    *,
    fsdp: str | None = None,
    deepspeed: str | Path | None = None,
) -> Config:
    if fsdp is not None and deepspeed is not None:
        raise UserError("--fsdp and --deepspeed each choose the backend. Keep one.")
    flags: list[Setting] = []
    if fsdp is not None:
        flags = fsdp_flags(fsdp, recipe, overrides)
    if deepspeed is not None:
        flags = [Setting("backend.deepspeed", read_json(Path(deepspeed)), str(deepspeed))]
    config = validate(*merge(recipe, flags, overrides))
    # A packaged recipe is pure only to fit one small card, and ZeRO always has master weights.
    packaged = any(s.key == "precision" and s.origin.startswith(PACKAGED) for s in recipe)
    pure = packaged and config.precision == "bf16_pure" and "precision" not in values_of(overrides)
    if pure and backend_named(config, str(deepspeed or SOURCE)) in STAGES[1:]:
        logger.info("ZeRO keeps fp32 master weights, so the recipe's bf16_pure becomes bf16.")
        config = config.model_copy(update={"precision": "bf16"})
    if deepspeed is not None and (name := config.backend.name) not in ("auto", *STAGES):
        raise UserError(f"--deepspeed and backend.name={name} each choose the backend. Keep one.")
    if deepspeed is not None or config.backend.deepspeed:
        stated = "backend.offload" in values_of(overrides)
        return fold(config, str(deepspeed or SOURCE), offload_stated=stated)
    return config
