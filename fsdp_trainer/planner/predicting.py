"""Turns a recipe into a `Plan`, from the trace, the backend's formulas and fixed overheads."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.costs import (
    ACTIVATIONS,
    BUFFERS,
    LOADING,
    OPTIMIZER,
    PHASES,
    SAVING,
    TRAINING,
    WEIGHTS,
    Phases,
    Sizes,
    Usage,
    compute_bytes,
)
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels.cpu.products import WORKSPACE_BYTES
from fsdp_trainer.planner.depth import extrapolate
from fsdp_trainer.planner.timing import FIRST, micro_rows, own_rows, reading, step_speed
from fsdp_trainer.planner.tracing import MICRO_BATCHES, Trace, on_device
from fsdp_trainer.planner.usage import MIB, Memory, Plan, Target
from fsdp_trainer.registry import BACKENDS, MODELS, Scheduled
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.host_memory import cache_bytes
from fsdp_trainer.storage.remote import place
from fsdp_trainer.tensors import PIECE
from fsdp_trainer.training.builder import build_model
from fsdp_trainer.training.builder.checkpoints import find_previous_stage
from fsdp_trainer.training.builder.peft_folder import from_peft_folder
from fsdp_trainer.training.builder.resolve import (
    check_model,
    resolve_compile,
    resolve_engine,
    resolve_model,
)
from fsdp_trainer.training.builder.resume import continued
from fsdp_trainer.training.builder.stored import open_stored
from fsdp_trainer.training.builder.teacher import meta_teacher
from fsdp_trainer.training.loop.batches import BATCHES_AHEAD

# Measured on a CPU: code that is paged in and the heap; importing torch._dynamo; compiling.
PROCESS, DYNAMO, COMPILER = 55 * MIB, 60 * MIB, 150 * MIB
# Measured too: GPT-2's tokenizer, and importing torchao.
TOKENIZER, TORCHAO = 70 * MIB, 45 * MIB
# Assumed for a card: cuBLAS's workspaces, and what the allocator reserves but cannot use.
WORKSPACES, FRAGMENTS = 64 * MIB, 0.03


def with_model(config: Config) -> Config:
    """Fills in the model's sizes at its costliest stage. A tokenizer is loaded only if needed."""
    config = from_peft_folder(config)
    model, stage = config.model, config.train.continue_from
    # A stage's own config.yaml states its model, and outlives the run before it.
    outlived = stage and model.model_fields_set > {"kind"} and not place(stage).exists()
    if not outlived and (previous := find_previous_stage(config)):
        config = continued(config, previous)
    elif model.init_from or getattr(model, "vocab_size", 0) is None:
        source = open_stored(model.init_from).config if model.init_from else None
        config = resolve_model(config, source)[0]
    if isinstance(kind := MODELS[config.model.kind], Scheduled):
        return config.changed({"model": kind.costliest(config.model)})
    return config


@cache
def _model(recipe: str) -> LanguageModel:
    return build_model(Config.model_validate_json(recipe))


def whole_model(config: Config) -> LanguageModel:
    return _model(config.model_dump_json(include={"version", "model", "adapter"}))


# These walk over every weight, and a search asks for them hundreds of times.
sizes_of = cache(Sizes.of)


@cache
def _flops_per_token(model: LanguageModel, length: int) -> float:
    return model.flops_per_token(length)


def count_steps(config: Config) -> int | None:
    """Returns None if only the data can tell."""
    train = config.train
    return -(-train.tokens // step_tokens(config)) if train.tokens else train.steps


def step_tokens(config: Config) -> int:
    return config.train.global_batch * config.objective.sequences * config.data.seq_len


def step_flops(config: Config) -> float:
    return step_tokens(config) * _flops_per_token(whole_model(config), config.data.seq_len)


def resolved(config: Config, target: Target) -> Config:
    """Resolves it as `train` would. A run of unknown length is uncompiled, which needs more."""
    device = torch.device(0) if target.installed else hardware.CPU
    check_model(whole_model(config), config)
    flops = (count_steps(config) or 0) * step_flops(config) / target.world_size
    with hardware.simulate(None if target.installed else target.card):
        return resolve_compile(resolve_engine(config, target.world_size, device), device, flops)


def with_batch_shape(config: Config, ranks: int, rows: int, count: int) -> Config:
    """Returns a config in which each rank takes `count` micro-batches of that many rows."""
    total = rows * count * config.data_ranks(ranks)
    plain = {"backend.deepspeed": {}, "backend.resident_blocks": 0, "train.length_growth": False}
    return config.changed(plain | {"train.micro_batch": rows, "train.global_batch": total})


@contextmanager
def tracing(config: Config) -> Iterator[None]:
    logged = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # The whole model has already given its notices.
    try:
        yield
    except (RuntimeError, NotImplementedError) as error:
        if not whole_model(config).third_party:
            raise
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        raise UserError(
            f"model: it cannot be traced without real values ({cause}).\n"
            "Train it for two steps instead, and read peak_mem_bytes in metrics.jsonl."
        ) from error
    finally:
        logging.disable(logged)


def _trace_stand_in(config: Config, target: Target) -> tuple[Config, Trace]:
    """Returns the run that stands in for a resolved one, and its trace."""
    stand_in = BACKENDS[config.backend.name].stand_in(config, target.world_size)
    count = min(config.accumulation(target.world_size), len(MICRO_BATCHES))
    run = with_batch_shape(
        config.changed(stand_in.changes), stand_in.ranks, micro_rows(config, target), count
    )
    with tracing(config):
        return run, extrapolate(run, replace(target, world_size=stand_in.ranks), stand_in.gradients)


def _by_phase(spans: dict[str, Usage], counted: tuple[str, ...]) -> Phases:
    phases: Phases = {}
    for phase in PHASES:
        if usages := [usage for span, usage in spans.items() if span.startswith(phase)]:
            highest = max(usages, key=lambda usage: sum(usage[kind] for kind in counted))
            phases[phase] = highest.copy()
    return phases


def _process(config: Config, target: Target) -> int:
    size = PROCESS
    if config.data.tokenizer not in (None, "bytes"):
        size += TOKENIZER
    # torch's engines, checkpointing and torchao import the compiler, unless transformers has.
    alone = target.world_size == 1 and not BACKENDS[config.backend.name].shards_weights
    plain = alone and config.recompute == "none"
    imported = whole_model(config).third_party or config.adapter.kind != "none"
    packs = config.optim.name == "adamw8bit" or config.adapter.base == "nf4"
    uses_torchao = packs or config.precision != config.base_precision
    if uses_torchao and not imported:
        size += TORCHAO
    if config.compile is True:
        size += COMPILER
    elif (uses_torchao or not plain) and not imported:
        size += DYNAMO
    return size


def _add_overheads(
    config: Config, target: Target, device: Phases, host: Phases, mapped: int
) -> None:
    model = whole_model(config)
    sizes, carry = sizes_of(model), model.initial_carry(1) or {}
    lanes = sum(state.nbytes for state in carry.values()) * own_rows(config, target)
    # Inputs and targets of the batch at work, of those that are ready, and of the one being read.
    batches = (BATCHES_AHEAD + 2) * 16 * step_tokens(config)
    if config.checkpoint.background is True:  # `auto` makes its copy only where there is room.
        # Replicas share the writing, but not evenly, so the fullest may copy all that it holds.
        saved = device[SAVING] + host[SAVING]
        for phase in (SAVING, TRAINING):
            host[phase][BUFFERS] += min(saved[WEIGHTS], 4 * sizes.trainable) + saved[OPTIMIZER]
    host[LOADING][BUFFERS] += 4 * min(8 * PIECE, sizes.largest)
    emulated = config.precision != "fp32" and not hardware.has_bf16(hardware.CPU)
    workspace = WORKSPACE_BYTES if emulated else 0
    for phase in device:
        # The last step's state, and this step's as it is gathered.
        device[phase][ACTIVATIONS] += lanes * (2 if phase == TRAINING else 1)
        needed, size = host[phase].total() + device[phase].total(), config.memory.host_cache_mib
        cache = cache_bytes(size, needed - mapped, on_gpu=target.card is not None)
        host[phase][BUFFERS] += _process(config, target) + batches + cache
        if target.card:
            device[phase][BUFFERS] += WORKSPACES + int(FRAGMENTS * device[phase].total())
        else:
            device[phase].update(host[phase] + Usage({BUFFERS: workspace}))
            host[phase].clear()


@cache
def _teacher(recipe: str) -> Sizes:
    config = Config.model_validate_json(recipe).changed({"backend.name": "ddp"})
    return Sizes.of(meta_teacher(config))


def _add_teacher(config: Config, target: Target, device: Phases, host: Phases) -> None:
    """Adds what a backend's formulas, which know only the student, leave out."""
    teacher = _teacher(config.model_dump_json(include={"version", "model", "objective"}))
    backend, ranks = BACKENDS[config.backend.name], target.world_size
    shards, width = ranks if backend.shards_weights else 1, compute_bytes(config)
    streams = config.backend.offload == "all" and target.card is not None
    if backend.stand_in(config, ranks).changes:  # The formulas have replaced the trace's weights.
        for usage in (host if streams else device).values():
            usage[WEIGHTS] += teacher.held.frozen_bytes(config) // shards
        if backend.shards_weights:
            device[TRAINING][BUFFERS] += width * (teacher.outside + 2 * teacher.block)
    elif streams:  # The next block arrives beside the head, and the teacher's may be the larger.
        both = teacher, sizes_of(whole_model(config))
        theirs, ours = (sizes.block + sizes.outside // 2 for sizes in both)
        device[TRAINING][BUFFERS] += width * max(0, theirs - ours) // shards


def memory(config: Config, target: Target, traced: Phases, pinned: float) -> Memory:
    """Returns the memory of the device and of the host, given that of the backend's stand-in."""
    backend, on_gpu = BACKENDS[config.backend.name], target.card is not None
    device, host = backend.memory(config, whole_model(config), target.world_size, on_gpu, traced)
    if config.objective.teacher:
        _add_teacher(config, target, device, host)
    if on_gpu:
        for phase in host.keys() - {LOADING}:
            host[phase][ACTIVATIONS] += round(pinned)  # It is kept for reuse.
    mapped = backend.mapped_bytes(config, sizes_of(whole_model(config)), target.world_size, on_gpu)
    _add_overheads(config, target, device, host, mapped)
    return Memory(device, host, mapped=mapped)


def _drop_pages(config: Config, target: Target, held: Memory) -> int:
    """Takes out the mapped weights for which the host has no room, and returns their size."""
    own = None if target.card else hardware.total_memory(hardware.CPU)
    share = config.memory.fraction * target.on_a_node / target.world_size
    dropped = target.dropped(held, own and int(own * share) - target.on_a_node)
    for usage in (held.host if target.card else held.device).values():
        usage[WEIGHTS] -= dropped
    return dropped


def predict(config: Config, target: Target) -> Plan:
    """Plans a config that `with_model` gave, in a process that has no process group."""
    config, sizes = resolved(config, target), sizes_of(whole_model(config))
    backend, ranks = BACKENDS[config.backend.name], target.world_size
    run, trace = _trace_stand_in(config, target)
    traced = _by_phase(trace.peaks, on_device(run, target))
    held = memory(config, target, traced, trace.work[FIRST].pinned)
    dropped = _drop_pages(config, target, held)
    traffic = backend.traffic(config, sizes, ranks)
    if backend.stand_in(config, ranks).ranks > 1:  # The trace has the collectives themselves.
        traffic = replace(traffic, each=0, once=0, after=0)
    speed = step_speed(config, target, trace.work, traffic, sizes)
    speed = replace(speed, seconds=speed.seconds + reading(config, target, dropped))
    is_traced, mapped = traffic.update is None, held.mapped - dropped
    return Plan(held.device, held.host, speed, is_traced, dropped, mapped=mapped)
