"""Turns what a recipe leaves open into values. Nothing changes a config after `resolve`."""

from __future__ import annotations

import glob
import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass

import torch
from pydantic import ValidationError
from torch import nn

from fsdp_trainer.config import capabilities
from fsdp_trainer.config.base import ModelSection
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DataSource, Json, LanguageModel, Tokenizer
from fsdp_trainer.costs import is_large, weight_bytes
from fsdp_trainer.data import key_of, load_tokenizer, recorded_tokenizer, require_tokenizer
from fsdp_trainer.data.formats.builtin import BUILT_IN
from fsdp_trainer.data.stages import Reading, carried_cursor
from fsdp_trainer.data.tokenizer import BYTES
from fsdp_trainer.distributed.experts import check_experts
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import own_tokenizer, plain_model
from fsdp_trainer.models.common.config import LlamaShape
from fsdp_trainer.registry import BACKENDS, METHODS, MODELS
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.job_memory import job_memory
from fsdp_trainer.storage.checkpoint.format import Checkpoint
from fsdp_trainer.storage.remote import Place
from fsdp_trainer.training.builder.adapter_tokens import resolve_adapter
from fsdp_trainer.training.builder.base_model import base_locations, own_copies
from fsdp_trainer.training.builder.data import (
    announce_passes,
    open_data,
    pin_revisions,
    require_enough,
)
from fsdp_trainer.training.builder.peft_folder import from_peft_folder, resuming_from_peft
from fsdp_trainer.training.builder.resume import continued, continuing_data, same_run
from fsdp_trainer.training.builder.stored import Stored, open_stored
from fsdp_trainer.training.loop.run import Validations

logger = logging.getLogger(__name__)

_PATHS = (
    *("model.init_from", "model.path", "train.continue_from", "objective.teacher"),
    *("data.train", "data.val", "data.tokenizer", "data.chat_template"),
)
# A rank's work at which compiling, about a minute, is repaid: several minutes of training.
_COMPILE_FLOPS_ON_CPU, _COMPILE_FLOPS_ON_GPU = 1e14, 1e16

_FROZEN_BYTES = 0.5
"""The least that a weight under an adapter takes."""


@dataclass(frozen=True)
class Resolved:
    """A config with no `auto` left, and what had to be opened to get it."""

    config: Config
    """With the places that the model and the tokenizer are read from, which may be copies."""
    recorded: Config
    """With the names that they go by, which outlast such copies."""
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
    data_from: str | None
    """The checkpoint of an earlier stage, if this one took up its place in the data."""


def resolve(
    config: Config,
    world: World,
    out: Place,
    resumed: Checkpoint | None = None,
    previous: Checkpoint | None = None,
    module: nn.Module | None = None,
) -> Resolved:
    """`resumed` is the run's own checkpoint, and `previous` that of `train.continue_from`."""
    if resumed is not None:
        config = resuming_from_peft(config, resumed.config)
    elif previous is None:
        config = from_peft_folder(config, module)
    config = _absolute_paths(config).changed({"out": str(out)})
    requested, stored = config.model.model_dump(mode="json"), None
    if resumed is not None:
        config, requested = same_run(config, resumed), resumed.manifest["requested_model"]
    elif previous is not None:
        config = continued(config, previous)
        compare_meaning(previous.config.model, config.model)
    elif config.model.init_from:
        stored = open_stored(config.model.init_from)
    places = own_copies(config, resumed) if resumed else {}
    if earlier := resumed or previous:
        places |= base_locations(config, earlier)
    names = {key: config.at(key) for key in places}
    config = resolve_engine(config.changed(places), world.size, world.device)
    capabilities.warn_of_unused_settings(config)
    config, tokenizer = resolve_model(config, stored.config if stored else None)
    plain = plain_model(config, module)
    require_memory(config, plain, world)
    check_model(plain, config)

    can_sample = tokenizer is not None and tokenizer.vocab_size <= plain.vocab_size
    if config.eval.prompt is not None and not can_sample:
        logger.info("No samples will be shown: there is no tokenizer that fits the model.")
        config = config.changed({"eval.prompt": None})
    if tokenizer is None:
        require_tokenizer(config.data)
    config = pin_revisions(config, world, resumed.config if resumed else None)
    data, validation = open_data(config, plain, tokenizer, world)

    steps = _count_steps(config, data)
    tokens = steps * config.train.global_batch * config.data.seq_len
    if resumed is None or _needs_more_data(config, steps, resumed):
        require_enough(config, data, tokens, world)
    announce_passes(data, tokens, world)
    data_from = resumed.manifest.get("data_from") if resumed else None
    if previous and (cursor := _carried_cursor(previous, config, data)):
        stated, config = config.data, continuing_data(config, previous.config)
        if config.data != stated:
            data, validation = open_data(config, plain, tokenizer, world)
        data_from = str(previous.folder)
        data.seek(cursor)
        require_enough(config, data, tokens, world)
        logger.info("The data carries on from where %s stopped.", previous.folder)
    config = resolve_adapter(
        config, plain, tokenizer, data, steps, world, stored, resumed, previous
    )
    flops = (
        config.objective.sequences
        * tokens
        * plain.flops_per_token(config.data.seq_len)
        / world.size
    )
    config = resolve_compile(config, world.device, flops)
    # Compiling may reorder a block's exchanges, so one node without a compiler decides for all.
    config = config.changed({"compile": not world.any(not config.compile)})
    if stored and stored.checkpoint and config.adapter.kind != "none":
        names["model.init_from"] = str(stored.checkpoint.folder)  # The run may go on.
    recorded = config.changed(names)
    return Resolved(
        config, recorded, requested, plain, stored, tokenizer, data, validation, steps, data_from
    )


def _needs_more_data(config: Config, steps: int, resumed: Checkpoint) -> bool:
    longer = steps > resumed.manifest["total_steps"]
    return longer or config.data.repeat != resumed.config.data.repeat


def _carried_cursor(previous: Checkpoint, config: Config, data: DataSource) -> Json | None:
    before = Reading(previous.manifest["data"], previous.manifest["progress"]["cursor"])
    now = Reading(data.fingerprint(), data.cursor())
    return carried_cursor(before, now, config.train.global_batch)


def _absolute_paths(config: Config) -> Config:
    """Makes paths absolute, so that the run's own config works from any folder."""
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
    """Chooses the precision and the backend, and checks them against the rest of the run and
    against the device.
    """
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
    """Decides by the whole run's work, not by what is left, so that a resume decides the same."""
    if config.compile != "auto":
        return config
    enough = _COMPILE_FLOPS_ON_GPU if hardware.gpu(device) else _COMPILE_FLOPS_ON_CPU
    wanted = METHODS[config.gradient.mode].compiles and flops_per_rank >= enough
    return config.changed({"compile": wanted and hardware.can_compile(device)})


def resolve_model(config: Config, source: Config | None = None) -> tuple[Config, Tokenizer | None]:
    """Fills in the model's sizes, and loads the tokenizer.

    `source` is the config of `model.init_from`.
    """
    name = config.data.tokenizer
    homes = [own_tokenizer(config)]
    if source is not None:
        name = name or source.data.tokenizer
        homes.insert(0, own_tokenizer(source))
        config = _inherited(config, source)
    if config.adapter.kind != "none" and getattr(config.model, "zero_init", False):
        # Frozen at zero, the last norm would let no gradient through.
        config = config.changed({"model.zero_init": False})
    trusted, tokenizer = getattr(config.model, "trust_remote_code", False), None
    for home in () if name else filter(None, dict.fromkeys(homes)):
        try:
            tokenizer = load_tokenizer(home, trusted)
        except UserError as error:  # Token files need none.
            logger.info("Going on without its tokenizer. %s", str(error).partition("\n")[0])
            continue
        if home != own_tokenizer(config):
            config = config.changed({"data.tokenizer": home})
        break
    if tokenizer is None and (name := name or recorded_tokenizer(config.data)):
        tokenizer = load_tokenizer(name, trusted)
        config = config.changed({"data.tokenizer": name})
    if tokenizer is not None and getattr(config.model, "vocab_size", 0) is None:
        config = config.changed({"model.vocab_size": tokenizer.vocab_size})
    return config, tokenizer


def _inherited(config: Config, source: Config) -> Config:
    """The model computes what `model.init_from` did, but for the keys that are stated."""
    kind = MODELS[config.model.kind]
    old = source.model if source.model.kind == kind.name else kind.convert(source)
    if old is not None:
        try:
            config = config.changed({"model": kind.inherit(old, config.model)})
        except ValidationError as error:
            raise UserError(f"model.init_from: {error.errors()[0]['msg']}.") from error
        compare_meaning(old, config.model)
    if getattr(config.model, "vocab_size", 0) is None:
        size = getattr(old or source.model, "vocab_size", None)
        config = config.changed({"model.vocab_size": size or None})
    return config


def compare_meaning(trained: ModelSection, now: ModelSection) -> None:
    """Checks the keys that keep the matrices' shapes, but not what the weights mean."""
    if not (isinstance(trained, LlamaShape) and isinstance(now, LlamaShape)):
        return
    if trained.d_model == now.d_model and trained.n_heads != now.n_heads:
        raise UserError(
            f"model.n_heads={now.n_heads} would cut these weights into other heads than they were "
            f"trained as. Set model.n_heads={trained.n_heads}."
        )
    normed = getattr(trained, "qk_norm", False)
    if normed != getattr(now, "qk_norm", False):
        raise UserError(
            f"These weights were trained {'with' if normed else 'without'} QK norm. "
            f"Set model.kind=gpt and model.qk_norm={str(normed).lower()}."
        )
    for key in ("rope_theta", "norm_eps"):
        if (before := getattr(trained, key)) != (after := getattr(now, key)):
            logger.info("model.%s changes from %g to %g.", key, before, after)


def require_memory(config: Config, model: LanguageModel, world: World) -> None:
    """Refuses a model whose weights and AdamW moments exceed all memory of all ranks.

    Linux would grant more memory than it has, and then kill the process without a word.
    """
    copies = 3 if config.optim.name == "adamw" else 1
    each = copies * weight_bytes(config) if config.adapter.kind == "none" else _FROZEN_BYTES
    params = list(model.parameters())
    needed = sum(p.numel() * (each if p.requires_grad else _FROZEN_BYTES) for p in params)
    card = hardware.gpu(world.device)
    maps = BACKENDS[config.backend.name].maps_weights(config, card is not None)
    if maps and is_large(sum(p.numel() for p in params)):
        return  # What does not fit is read from its file.
    host = job_memory().with_swap
    memory = sum(world.gather(host / world.local_size + (card.memory if card else 0)))
    if needed > memory:
        raise UserError(
            f"model: its {sum(p.numel() for p in params):,} parameters take at least "
            f"{needed / 2**30:,.0f} GiB to train, and this run's devices and hosts have "
            f"{memory / 2**30:,.0f} GiB in all. Check the model's sizes, or ask `plan`."
        ) from MemoryError()


def check_model(model: LanguageModel, config: Config) -> None:
    """Refuses the settings that only the built model can judge."""
    if config.adapter.kind != "none" and model.stored_formats:
        capabilities.check_quantised(config, next(iter(model.stored_formats.values())).name)
    if config.backend.expert_parallel > 1:
        check_experts(model, config.backend.expert_parallel)
    if config.backend.context_parallel > 1:
        model.check_sequence_split(config.backend.context_parallel, config.data.seq_len)
    if config.objective.kind != "lm" and model.initial_carry(1) is not None:
        raise UserError(
            f"objective.kind={config.objective.kind} scores each row by itself, and this model "
            "carries state from one step's row to the next. Set objective.kind=lm."
        )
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
