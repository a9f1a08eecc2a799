"""Turns what a recipe leaves open into values. Nothing changes a config after `resolve`."""

from __future__ import annotations

import glob
import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from fsdp_trainer import capabilities, hardware
from fsdp_trainer.build.data import announce_passes, open_data, pin_revisions
from fsdp_trainer.build.resume import continued, same_run
from fsdp_trainer.build.room import require_room
from fsdp_trainer.build.stored import Stored, open_stored
from fsdp_trainer.checkpoint.format import Checkpoint
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DataSource, Json, LanguageModel, Tokenizer
from fsdp_trainer.data import key_of, load_tokenizer, recorded_tokenizer, require_tokenizer
from fsdp_trainer.data.formats.builtin import BUILT_IN
from fsdp_trainer.data.tokenizer import BYTES
from fsdp_trainer.distributed.experts import check_experts
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.loop.run import Validations
from fsdp_trainer.models import plain_model
from fsdp_trainer.registry import MODELS
from fsdp_trainer.remote import Place

logger = logging.getLogger(__name__)

_PATHS = (
    *("model.init_from", "model.path", "train.continue_from"),
    *("data.train", "data.val", "data.tokenizer", "data.chat_template"),
)
# A rank's work at which compiling, about a minute, is repaid: several minutes of training.
_COMPILE_FLOPS_ON_CPU, _COMPILE_FLOPS_ON_GPU = 1e14, 1e16
# Changing one of these keeps every shape, but not what the weights mean.
_MEANING = ("n_heads", "n_kv_heads", "rope_theta")


@dataclass(frozen=True)
class Resolved:
    """A config with no `auto` left, and what had to be opened to get it."""

    config: Config
    requested_model: Json
    """The recipe's `model` section, which a resume may state again."""
    plain: LanguageModel
    """No backend takes it, so it goes on answering for whole shapes."""
    stored: Stored | None
    """`model.init_from`, if this run starts from it now."""
    tokenizer: Tokenizer | None
    data: DataSource
    validation: Validations
    steps: int


def resolve(
    config: Config,
    world: World,
    out: Place,
    resumed: Checkpoint | None = None,
    previous: Checkpoint | None = None,
    module: nn.Module | None = None,
) -> Resolved:
    """`resumed` is the run's own checkpoint, and `previous` that of `train.continue_from`."""
    config = _absolute_paths(config).changed({"out": str(out)})
    requested, stored = config.model.model_dump(mode="json"), None
    if resumed is not None:
        config, requested = same_run(config, resumed), resumed.manifest["requested_model"]
    elif previous is not None:
        config = continued(config, previous)
        warn_of_other_meaning(previous.config, config)
    elif config.model.init_from:
        stored = open_stored(config.model.init_from)
    config = resolve_engine(config, world.size, world.device)
    capabilities.warn_of_unused_settings(config)
    config, tokenizer = resolve_model(config, stored.config if stored else None)
    plain = plain_model(config, module)
    require_room(config, plain, world)
    check_model(plain, config)

    can_sample = tokenizer is not None and tokenizer.vocab_size <= plain.vocab_size
    if config.eval.prompt is not None and not can_sample:
        logger.info("No samples will be shown: there is no tokenizer that fits the model.")
        config = config.changed({"eval.prompt": None})
    if not config.eval.every and config.version < 3:  # Those versions then trained on all of it.
        holdouts = [key_of(name, "holdout") for name in ("", *config.data.mix)]
        config = config.changed(dict.fromkeys(holdouts, 0))
    if tokenizer is None:
        require_tokenizer(config.data)
    config = pin_revisions(config, world, resumed.config if resumed else None)
    data, validation = open_data(config, plain, tokenizer, world)

    steps = _count_steps(config, data)
    tokens = steps * config.train.global_batch * config.data.seq_len
    announce_passes(data, tokens, world)
    flops = tokens * plain.flops_per_token(config.data.seq_len) / world.size
    config = resolve_compile(config, world.device, flops)
    return Resolved(config, requested, plain, stored, tokenizer, data, validation, steps)


def _absolute_paths(config: Config) -> Config:
    """So that the run's own config works from any folder."""
    changes = {}
    paths = {}
    for section, _, leaf in (key.rpartition(".") for key in _PATHS):
        paths[f"{section}.{leaf}"] = getattr(config.at(section), leaf, None)
    for name, source in config.data.mix.items():
        paths |= {key_of(name, "train"): source.path, key_of(name, "val"): source.val}
    for key, value in paths.items():
        if value and value not in (BYTES, *BUILT_IN):
            path = os.path.expanduser(value)
            if os.path.exists(path):
                changes[key] = os.path.abspath(path)
            elif next(glob.iglob(path, recursive=True), None):
                changes[key] = os.path.join(glob.escape(os.getcwd()), path)
    return config.changed(changes)


def resolve_engine(config: Config, world_size: int, device: torch.device) -> Config:
    """Precision and backend, checked against the rest of the run and against the device."""
    if config.optim.in_backward == "auto":
        with suppress(UserError):
            return resolve_engine(config.changed({"optim.in_backward": True}), world_size, device)
        config = config.changed({"optim.in_backward": False})
    card = hardware.gpu(device)
    if config.precision == "auto":
        has_bf16 = card.has_bf16 if card else hardware.has_bf16(device)
        config = config.changed({"precision": "bf16" if has_bf16 else "fp16" if card else "fp32"})
    if config.backend.name == "auto":
        name = capabilities.automatic_backends(config, world_size, card is not None)[0]
        config = config.changed({"backend.name": name})
    capabilities.check(config, world_size, card)
    if config.compile is True and not hardware.can_compile(device):
        raise UserError(
            "compile=true needs a C++ compiler and Python's headers, and on a GPU Triton. "
            "Install them, or set compile=false."
        )
    return config


def resolve_compile(config: Config, device: torch.device, flops_per_rank: float) -> Config:
    """By the whole run's work, not by what is left, so that a resume decides the same."""
    if config.compile != "auto":
        return config
    enough = _COMPILE_FLOPS_ON_GPU if hardware.gpu(device) else _COMPILE_FLOPS_ON_CPU
    allowed = config.gradient.mode != "zbp" and not config.backend.splits
    wanted = allowed and flops_per_rank >= enough
    return config.changed({"compile": wanted and hardware.can_compile(device)})


def resolve_model(config: Config, source: Config | None = None) -> tuple[Config, Tokenizer | None]:
    """The model's sizes, and the tokenizer. `source` is the config of `model.init_from`."""
    kind, name = MODELS[config.model.kind], config.data.tokenizer
    if source is not None:
        name = name or source.data.tokenizer
        if source.model.kind == kind.name:
            config = config.changed({"model": kind.inherit(source.model, config.model)})
        warn_of_other_meaning(source, config)
        if getattr(config.model, "vocab_size", 0) is None:
            config = config.changed({"model.vocab_size": getattr(source.model, "vocab_size", None)})
    trusted, tokenizer = getattr(config.model, "trust_remote_code", False), None
    if not name and (own := kind.tokenizer(config.model)):
        try:
            tokenizer = load_tokenizer(own, trusted)
        except UserError as error:  # Token files need none.
            logger.info("Going on without a tokenizer. %s", str(error).partition("\n")[0])
    if tokenizer is None and (name := name or recorded_tokenizer(config.data)):
        tokenizer = load_tokenizer(name, trusted)
        config = config.changed({"data.tokenizer": name})
    if tokenizer is not None and getattr(config.model, "vocab_size", 0) is None:
        config = config.changed({"model.vocab_size": tokenizer.vocab_size})
    return config, tokenizer


def warn_of_other_meaning(trained: Config, config: Config) -> None:
    for key in _MEANING:
        before, after = (getattr(c.model, key, None) for c in (trained, config))
        if before and after and before != after:
            logger.warning("These weights were trained with model.%s=%s.", key, before)


def check_model(model: LanguageModel, config: Config) -> None:
    """What only the built model can refuse."""
    if config.backend.expert_parallel > 1:
        check_experts(model, config.backend.expert_parallel)
    if config.backend.context_parallel > 1:
        model.check_sequence_split(config.backend.context_parallel, config.data.seq_len)
    if model.max_length and config.data.seq_len > model.max_length:
        raise UserError(
            f"data.seq_len={config.data.seq_len} is longer than the model's {model.max_length} "
            f"positions. Set data.seq_len={model.max_length}."
        )


def _count_steps(config: Config, data: DataSource) -> int:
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
