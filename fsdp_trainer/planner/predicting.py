"""From a recipe to a `Plan`: the trace, the formulas, and what surrounds them in a real process."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from fsdp_trainer import hardware
from fsdp_trainer.build import build_model, resolve, resolve_engine, resolve_model
from fsdp_trainer.build.resolve import check_length
from fsdp_trainer.build.stored import open_stored
from fsdp_trainer.cards import CARDS
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.errors import UserError
from fsdp_trainer.loop.batches import BATCHES_AHEAD
from fsdp_trainer.planner.depth import extrapolate
from fsdp_trainer.planner.formulas import Sizes, zero_memory
from fsdp_trainer.planner.tracing import on_device
from fsdp_trainer.planner.usage import (
    ACTIVATIONS,
    BUFFERS,
    GRADIENTS,
    LOADING,
    MIB,
    OPTIMIZER,
    PHASES,
    SAVING,
    TRAINING,
    UPDATING,
    WEIGHTS,
    Plan,
    Target,
    Usage,
)
from fsdp_trainer.tensors import PIECE

# Measured on a CPU: code that is paged in and the heap; importing torch._dynamo; compiling.
PROCESS, DYNAMO, COMPILER = 55 * MIB, 60 * MIB, 150 * MIB
# Measured too: GPT-2's tokenizer, and importing torchao.
TOKENIZER, TORCHAO = 70 * MIB, 45 * MIB
# Assumed for a card: cuBLAS's workspaces, and what the allocator reserves but cannot use.
WORKSPACES, FRAGMENTS = 64 * MIB, 0.03

Phases = dict[str, Usage]


def choose_target(config: Config, world_size: int, fitting: bool) -> Target:
    """The device that `train` would take, unless the question only makes sense for a card."""
    if config.device != "auto":
        return Target(world_size, config.device != "cpu")
    implied = fitting or config.backend.offload != "none"
    return Target(world_size, implied or hardware.count_gpus() > 0)


def device_of(target: Target) -> torch.device | None:
    """None for a card that this machine does not have."""
    if not target.card:
        return hardware.CPU
    return torch.device(0) if hardware.count_gpus() else None


def with_model(config: Config) -> Config:
    """With the model's sizes settled. A tokenizer is loaded only if nothing else gives them."""
    model = config.model
    if model.kind == "hf" and (model.path or not model.init_from):
        return config
    if getattr(model, "vocab_size", None) and not (model.init_from and model.kind == "fractus"):
        return config
    source = open_stored(model.init_from).config if model.init_from else None
    return resolve_model(config, source)[0]


@cache
def _model(recipe: str) -> LanguageModel:
    return build_model(Config.model_validate_json(recipe))


def _whole_model(config: Config) -> LanguageModel:
    return _model(config.model_dump_json(include={"model", "adapter"}))


def settle(config: Config, target: Target) -> Config:
    """As `train` would. A run of unknown length counts as not compiled, which needs more."""
    device, train, length = device_of(target), config.train, config.data.seq_len
    with hardware.simulate(CARDS["rtx4080"] if device is None else None):
        config = resolve_engine(config, target.world_size, device or hardware.CPU)
    model = _whole_model(config)
    check_length(model, config)
    tokens = train.tokens or (train.steps or 0) * train.global_batch * length
    flops = tokens * model.flops_per_token(length) / target.world_size
    if device is not None:
        return resolve.resolve_compile(config, device, flops)
    # Whether the card's machine has a compiler is not known either.
    return config.changed({"compile": config.compile is True})


@contextmanager
def _quiet() -> Iterator[None]:
    """The whole model has already given its notices."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)


def _traced(config: Config, target: Target) -> Phases:
    """Only FSDP2 is traced among ranks. To one rank, DDP is accumulation into its buckets."""
    name, ranks = config.backend.name, target.world_size
    rows = min(config.train.micro_batch, -(-config.train.global_batch // ranks))
    keeps = config.accumulation(ranks) > 1 or (name == "ddp" and ranks > 1)
    changes: dict[str, Any] = {"backend.deepspeed": {}, "train.length_growth": False}
    if config.model.kind == "ternary":
        changes["model.loops"] = max(config.model.loops)
    if name != "fsdp2":
        changes["backend"], ranks = {"name": "ddp"}, 1
    if name.startswith("zero"):
        # Its model computes on 16-bit weights with no autocast, and its state is a formula's.
        changes["precision"] = "fp32" if config.precision == "fp32" else "bf16_pure"
        changes["optim"] = {"name": "sgd", "momentum": 0}
        keeps = keeps and name == "zero1"
    changes |= {"train.micro_batch": rows, "train.global_batch": rows * ranks * (1 + keeps)}
    run = config.changed(changes)
    model, drops = _whole_model(config), name in ("zero2", "zero3")
    try:
        with _quiet():
            spans = extrapolate(run, model, Target(ranks, target.card), drops)
    except (RuntimeError, NotImplementedError) as error:
        if not model.foreign:
            raise
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        raise UserError(
            f"model: it cannot be traced without real values ({cause}).\n"
            "Train it for two steps instead, and read peak_mem_bytes in metrics.jsonl."
        ) from error
    phases: Phases = {}
    counted = on_device(run, target)
    for span, usage in spans.items():
        phase = span.partition("/")[0]
        rivals = usage.copy(), phases.get(phase, Usage())
        phases[phase] = max(rivals, key=lambda each: sum(each[kind] for kind in counted))
    return phases


def _offload_shards(device: Phases, host: Phases, sizes: Sizes, ranks: int) -> None:
    """FSDP2's shards, their gradients and the update are the host's."""
    for phase, usage in device.items():
        for kind in (WEIGHTS, GRADIENTS, OPTIMIZER, *[BUFFERS] * (phase == UPDATING)):
            host[phase][kind] += usage.pop(kind, 0)
    host[TRAINING][GRADIENTS] = max(host[phase][GRADIENTS] for phase in (TRAINING, UPDATING))
    # A unit's shard passes through the card on its way in, and its gradient on the way out.
    device[TRAINING][BUFFERS] += 4 * (sizes.outside + sizes.block) // ranks


def _process(config: Config, target: Target) -> int:
    size = PROCESS + TOKENIZER * (config.data.tokenizer not in (None, "bytes"))
    size += config.memory.host_cache_mib * MIB
    # torch's engines, recomputation and torchao import the compiler, unless transformers has.
    plain = config.backend.name == "ddp" and target.world_size == 1 and config.recompute == "none"
    imported = config.model.kind == "hf" or config.adapter.kind != "none"
    if config.optim.name == "adamw8bit":
        size, plain = size + TORCHAO * (not imported), False
    return size + (COMPILER if config.compile is True else DYNAMO * (not plain and not imported))


def _add_surroundings(config: Config, target: Target, device: Phases, host: Phases) -> None:
    train, model = config.train, _whole_model(config)
    carry = model.initial_carry(1) or {}
    lanes = sum(state.nbytes for state in carry.values()) * -(
        -train.global_batch // target.world_size
    )
    # Inputs and targets of the batch at work, of those that are ready, and of the one being read.
    batches = (BATCHES_AHEAD + 2) * 16 * train.global_batch * config.data.seq_len
    if config.checkpoint.background is True:  # `auto` makes its copy only where there is room.
        # Replicas share the writing, but not evenly, so the fullest may copy all that it holds.
        saved = device[SAVING] + host[SAVING]
        weights = min(saved[WEIGHTS], 4 * Sizes.of(model).trainable)
        for phase in (SAVING, TRAINING):
            host[phase][BUFFERS] += weights + saved[OPTIMIZER]
    host[LOADING][BUFFERS] += 4 * min(8 * PIECE, Sizes.of(model).largest)
    for phase in device:
        # The last step's state, and this step's as it is gathered.
        device[phase][ACTIVATIONS] += lanes * (2 if phase == TRAINING else 1)
        host[phase][BUFFERS] += _process(config, target) + batches
        if target.card:
            device[phase][BUFFERS] += WORKSPACES + int(FRAGMENTS * device[phase].total())
        else:
            device[phase].update(host[phase])
            host[phase].clear()


def predict(config: Config, target: Target) -> Plan:
    """For a config that `with_model` gave, in a process that has no process group."""
    config, model = settle(config, target), _whole_model(config)
    sizes, traced = Sizes.of(model), _traced(config, target)
    order = [phase for phase in PHASES if phase in traced]
    device, host = {phase: traced[phase] for phase in order}, {phase: Usage() for phase in order}
    is_zero = config.backend.name.startswith("zero")
    if is_zero:
        on_device, on_host = zero_memory(config, model, target)
        for phase, usage in device.items():
            passing = Usage({ACTIVATIONS: usage[ACTIVATIONS]})
            passing[GRADIENTS] = usage[GRADIENTS] * (phase == TRAINING)
            device[phase], host[phase] = on_device[phase] + passing, on_host[phase]
    elif config.backend.offload == "all":
        _offload_shards(device, host, sizes, target.world_size)
    _add_surroundings(config, target, device, host)
    return Plan(sizes.total, sizes.trainable, not is_zero, device, host)
