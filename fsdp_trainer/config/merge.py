"""Puts overrides on top of a recipe, and drops the keys that they make stale.

An override never drops another (but for the run's length, where the last one wins), so their order
does not matter.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsdp_trainer.config.keys import all_keys
from fsdp_trainer.config.parse import (
    Setting,
    shown,
    values_of,
)
from fsdp_trainer.config.schema import DEFAULT_KIND
from fsdp_trainer.registry import BACKENDS, MODELS, OFFLOADS

logger = logging.getLogger(__name__)

PACKAGED = "packaged recipe "
LENGTHS = ("train.steps", "train.tokens", "train.epochs")
DESCRIBE_DATA_SET = ("data.subset", "data.split", "data.val_split", "data.revision")
FOR_MUON = (
    "optim.lr",
    "optim.base_width",
    "optim.momentum_warmup",
    "optim.betas",
    "model.zero_init",
)


def merge(
    recipe: Sequence[Setting], flags: Sequence[Setting], overrides: Sequence[Setting]
) -> tuple[list[Setting], str]:
    """Returns the settings that count, weakest first, and the kind. `flags` set a backend."""
    lengths = [s for s in overrides if s.key in LENGTHS and s.value is not None]
    overrides = [s for s in overrides if s not in lengths or s.key == lengths[-1].key]
    kind = _kind([*recipe, *overrides])
    stale = _stale(recipe, values_of(overrides), kind)
    if flags:
        stale.append("backend")
    prefixes = tuple(f"{name}." for name in stale)
    kept = [s for s in recipe if not f"{s.key}.".startswith(prefixes)]
    return [*_for_optimizer(kept, values_of(overrides)), *flags, *overrides], kind


def _packaged(recipe: Sequence[Setting], key: str) -> bool:
    return any(s.key == key and s.origin.startswith(PACKAGED) for s in recipe)


def _for_optimizer(recipe: list[Setting], new: dict[str, Any]) -> list[Setting]:
    """A packaged recipe's rate for Muon would ruin another optimizer, which gets a usual start."""
    tuned = _packaged(recipe, "optim.base_width")
    if not tuned or str(new.get("optim.name") or "muon").lower() == "muon":
        return recipe
    # Near AdamW's rate in each packaged GPT, from a width of 128 to 2,048.
    rate = 0.5 / values_of(recipe).get("model.d_model", 128)
    usual = [Setting("optim.lr", rate, PACKAGED), Setting("optim.warmup", 0.05, PACKAGED)]
    if "optim.lr" not in new:
        logger.info("The recipe's rate is for Muon, so optim.lr becomes %.2g.", rate)
    return [*(s for s in recipe if s.key not in FOR_MUON), *usual]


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
    """Returns the recipe's keys and sections that the overrides make out of date."""
    old = values_of(recipe)

    def replaced(key: str) -> bool:
        return new.get(key) is not None and new[key] != old.get(key)

    name = str(new.get("backend.name"))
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
    if replaced("data.tokenizer") and _packaged(recipe, "model.vocab_size"):
        stale += [] if MODELS[kind].fixed_vocabulary else ["model.vocab_size"]
    weights = new.get("model.init_from") or new.get("train.continue_from") or new.get("model.path")
    if (
        _packaged(recipe, "data.tokenizer")
        and "data.tokenizer" not in new
        and _brings_tokenizer(weights)
    ):
        stale.append("data.tokenizer")
    if _packaged(recipe, "model.qk_norm") and weights:  # They have such norms or not.
        stale.append("model.qk_norm")
    if replaced("backend.name") and "auto" not in (old.get("backend.name", "auto"), name):
        # So that a saved run resumes on another backend with one override.
        tied = ["backend.deepspeed", "backend.reshard", "backend.shard_size"]
        tied.append("backend.resident_blocks")
        offload = OFFLOADS.get(str(old.get("backend.offload")))
        if name not in BACKENDS or offload not in BACKENDS[name].abilities:
            tied.append("backend.offload")
        defaults = {key: all_keys()[key].default for key in tied if key not in new}
        if lost := [key for key, default in defaults.items() if old.get(key, default) != default]:
            logger.info("backend.name=%s drops the recipe's %s.", name, ", ".join(lost))
        stale += tied
    return stale


def _brings_tokenizer(model: object) -> bool:
    """Returns whether `model` has a tokenizer. A hub name does, and a folder or a run may."""
    if not isinstance(model, str):
        return False
    path = Path(os.path.expanduser(model))
    places = ("tokenizer_config.json", "tokenizer.json", "tokenizer", "adapter_config.json")
    if path.parent.name == "checkpoints" and os.path.exists(path.parent.parent / "tokenizer"):
        return True  # A checkpoint before version 3 holds none itself.
    return not os.path.exists(path) or any(os.path.exists(path / place) for place in places)
