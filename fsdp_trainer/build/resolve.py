"""Turns what a recipe leaves open (`auto`, a vocabulary, a length) into values."""

from __future__ import annotations

import glob
import logging
import math
import os

import torch

from fsdp_trainer import capabilities, hardware
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DataSource, Tokenizer
from fsdp_trainer.data import load_tokenizer, recorded_tokenizer
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import fractus

logger = logging.getLogger(__name__)

_PATHS = ("model.init_from", "model.path", "data.train", "data.val", "data.tokenizer")
_NOT_PATHS = ("bytes", "pydoc")
# A rank's work at which compiling, about a minute, is repaid: several minutes of training.
_COMPILE_FLOPS = {"cpu": 1e14}
_COMPILE_FLOPS_ON_GPU = 1e16
# Changing one of these keeps every shape, but not what the weights mean.
_MEANING = ("n_heads", "n_kv_heads", "rope_theta")
# In this section, when this key has one of these values, these keys (or all others) do nothing.
_IDLE = (
    ("adapter", "kind", ("none",), ()),
    ("gradient", "mode", ("bp",), ()),
    ("optim", "name", ("adamw", "adamw8bit", "adafactor"), ("momentum",)),
    ("optim", "name", ("sgd", "adafactor"), ("betas", "eps")),
    ("optim", "schedule", ("cosine", "linear", "constant"), ("decay_share",)),
)


def settle_paths(config: Config) -> Config:
    """Absolute, so that the run's own config works from any folder."""
    changes = {}
    for key in _PATHS:
        section, _, leaf = key.partition(".")
        value = getattr(config.at(section), leaf, None)
        if value and value not in _NOT_PATHS:
            path = os.path.expanduser(value)
            if os.path.exists(path):
                changes[key] = os.path.abspath(path)
            elif next(glob.iglob(path, recursive=True), None):
                changes[key] = os.path.join(glob.escape(os.getcwd()), path)
    return config.changed(changes)


def warn_of_idle_settings(config: Config) -> None:
    stated = config.model_dump(exclude_defaults=True)
    for section, switch, values, idle in _IDLE:
        value = config.at(f"{section}.{switch}")
        keys = [f"{section}.{key}" for key in stated.get(section, ()) if not idle or key in idle]
        if value in values and keys:
            logger.warning(
                "%s: no effect, since %s.%s=%s.", ", ".join(keys), section, switch, value
            )


def settle_engine(config: Config, world_size: int, device: torch.device | None) -> Config:
    """Precision and backend, checked against the rest. No device means a GPU that has bf16."""
    on_gpu = device != hardware.CPU
    if config.precision == "auto":
        has_bf16 = device is None or hardware.has_bf16(device)
        config = config.changed({"precision": "bf16" if has_bf16 else "fp16" if on_gpu else "fp32"})
    if config.backend.name == "auto":
        config = config.changed(
            {"backend.name": capabilities.choose_backend(config, world_size, on_gpu)}
        )
    capabilities.check(config, world_size)
    if config.compile is True and device is not None and not hardware.can_compile(device):
        raise UserError(
            "compile=true needs a C++ compiler and Python's headers, and on a GPU Triton. "
            "Install them, or set compile=false."
        )
    return config


def settle_compile(config: Config, device: torch.device, flops_per_rank: float) -> Config:
    """By the whole run's work, not by what is left, so that a resume decides the same."""
    if config.compile != "auto":
        return config
    repaid = flops_per_rank >= _COMPILE_FLOPS.get(device.type, _COMPILE_FLOPS_ON_GPU)
    allowed = config.gradient.mode != "zbp" and hardware.can_compile(device)
    return config.changed({"compile": repaid and allowed})


def warn_of_other_meaning(trained: Config, config: Config) -> None:
    for key in _MEANING:
        before, after = (getattr(c.model, key, None) for c in (trained, config))
        if before and after and before != after:
            logger.warning("These weights were trained with model.%s=%s.", key, before)


def _inherit(config: Config, source: Config) -> Config:
    old, new = source.model, config.model
    if old.kind == "fractus" and new.kind == "fractus":
        return config.model_copy(update={"model": fractus.inherit(old, new)})
    if old.kind == "hf" and new.kind == "hf" and not new.path:
        return config.changed({"model.path": old.path, "model.config": old.config | new.config})
    warn_of_other_meaning(source, config)
    if getattr(new, "vocab_size", 0) is None:
        return config.changed({"model.vocab_size": getattr(old, "vocab_size", None)})
    return config


def _own_tokenizer(config: Config) -> Tokenizer | None:
    """An `hf` model may come without one, and token files need none."""
    model = config.model
    if model.kind != "hf" or not model.path or os.path.isfile(model.path):
        return None
    try:
        return load_tokenizer(model.path, model.trust_remote_code)
    except UserError as error:
        logger.info("Going on without a tokenizer. %s", str(error).partition("\n")[0])
        return None


def settle_model(config: Config, source: Config | None = None) -> tuple[Config, Tokenizer | None]:
    """The model's sizes, and the tokenizer. `source` is the config of `model.init_from`."""
    name = config.data.tokenizer
    if source is not None:
        config, name = _inherit(config, source), name or source.data.tokenizer
    tokenizer = None if name else _own_tokenizer(config)
    if tokenizer is None and (name := name or recorded_tokenizer(config.data)):
        tokenizer = load_tokenizer(name, getattr(config.model, "trust_remote_code", False))
        config = config.changed({"data.tokenizer": name})
    if tokenizer is not None and getattr(config.model, "vocab_size", 0) is None:
        config = config.changed({"model.vocab_size": tokenizer.vocab_size})
    return config, tokenizer


def count_steps(config: Config, data: DataSource) -> int:
    train = config.train
    step_tokens = train.global_batch * config.data.seq_len
    if train.steps:
        return train.steps
    if train.tokens:
        return math.ceil(train.tokens / step_tokens)
    if train.epochs is None:
        raise UserError("The run has no length. Set train.steps, train.tokens or train.epochs.")
    tokens = train.epochs * data.tokens_per_epoch()
    if tokens < step_tokens:
        raise UserError(
            f"train.epochs={train.epochs:g} is {tokens:,.0f} tokens of data.train, and one step "
            f"takes {step_tokens:,}. Lower train.global_batch or data.seq_len."
        )
    return int(tokens // step_tokens)
