"""Gives ZeRO's memory and traffic by formula, since DeepSpeed cannot run on fake tensors."""

from __future__ import annotations

import math
from functools import partial

from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.backends.zero.backend import zero_settings
from fsdp_trainer.backends.zero.rows import JOINED
from fsdp_trainer.backends.zero.step import is_elementwise, widens_gradients
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DTYPES, LanguageModel
from fsdp_trainer.costs import (
    ACTIVATIONS,
    BUFFERS,
    EVALUATING,
    GRADIENTS,
    LOADING,
    OPTIMIZER,
    TRAINING,
    UPDATING,
    WEIGHTS,
    Phases,
    Sizes,
    Traffic,
    Usage,
    ring,
)
from fsdp_trainer.distributed.world import World
from fsdp_trainer.registry import METHODS
from fsdp_trainer.runtime.hardware import CPU

# Drawing and applying a direction three times reads and writes about this much for each weight.
_MOVES = 390


def _state(config: Config, sizes: Sizes) -> float:
    """Counts the bytes of state on all ranks, but for Adafactor's statistics."""
    optim, count = config.optim, sizes.trainable
    # A block of 256 8-bit moments has an fp32 scale.
    each = {"adamw": 8, "adamw8bit": 2 + 8 / 256, "adafactor": 0, "muon": 4}
    each["sgd"] = 4 if optim.effective_momentum else 0
    # Muon leaves to AdamW what is in no block.
    has_outside = optim.name == "muon" and config.adapter.kind == "none"
    return (each[optim.name] + 4 * bool(optim.grokfast)) * count + 4 * sizes.outside * has_outside


def _statistics(model: LanguageModel, ranks: int) -> float:
    """Counts a rank's bytes of Adafactor's state. Every rank holds a matrix's columns."""
    count = 0.0
    for shape in (p.shape for p in model.parameters() if p.requires_grad):
        if len(shape) < 2:
            count += shape.numel() / ranks
        else:
            count += shape[:-1].numel() / ranks
            count += shape[-1] * (1 if len(shape) == 2 else shape[:-2].numel() / ranks)
    return 4 * count


def _copies(config: Config, model: LanguageModel, sizes: Sizes, ranks: int, stage: int) -> float:
    """Counts the bytes that step.py needs beside the reduced gradients."""
    offload, own = config.backend.offload != "none", sizes.trainable / ranks
    width = 4 if offload else DTYPES[config.precision].itemsize
    size = 4 * own if widens_gradients(config) and not offload else 0.0
    if config.optim.name == "muon":
        inside = (p for block in model.blocks() for p in block.parameters() if p.requires_grad)
        size += 12 * max((p.shape[-2:].numel() for p in inside), default=0)
    if is_elementwise(config.optim) or ranks == 1:
        return size
    # Rows that need a tail are copied: all of their gradients, and their masters in parts.
    if stage < 3:
        return size + (width + 4) * min(own, sizes.largest_trained / 2)
    trained = [p for p in model.parameters() if p.requires_grad and p.ndim > 1]
    cut = [p.numel() / ranks for p in trained if len(p) % ranks]
    return size + width * sum(cut) + 4 * min(sum(cut), max([JOINED, *cut]))


def _traffic_of_moves(config: Config, sizes: Sizes, ranks: int, stage: int) -> Traffic:
    """A method with no gradients moves the masters before each of its two forward passes."""
    width, own = DTYPES[config.precision].itemsize, sizes.trainable / ranks
    bus = 0.0 if config.backend.offload == "none" else 2 * width * own
    if config.backend.offload == "all":
        bus = 2 * config.accumulation(ranks) * width * sizes.total / ranks
    if stage == 3:
        return Traffic(each=2 * ring(width * sizes.total, ranks), bus=bus, update=_MOVES * own)
    return Traffic(after=2 * ring(width * sizes.trainable, ranks), bus=bus, update=_MOVES * own)


def traffic(config: Config, sizes: Sizes, ranks: int, stage: int) -> Traffic:
    if not METHODS[config.gradient.mode].needs_optimizer:
        return _traffic_of_moves(config, sizes, ranks, stage)
    width, count = DTYPES[config.precision].itemsize, config.accumulation(ranks)
    own, trained = sizes.trainable / ranks, ring(width * sizes.trainable, ranks)
    # Take the gradients' norm, step the optimizer, downcast the weights.
    update = own * (width + (width + 8) + (4 + width)) + 2 * _state(config, sizes) / ranks
    flops = 0.0
    if config.optim.name == "muon":
        # Five iterations cost each weight 25 times its matrix's shorter side, a block's width.
        flops = 25 * math.sqrt(sizes.block / 12) * max(0, sizes.trainable - sizes.outside) / ranks
    bus = 0.0
    if config.backend.offload != "none":
        # A sum over micro-batches travels both ways; then the fp32 gradient, and the new weights.
        trips = 2 * (count - 1) if stage > 1 else 0
        bus = own * (trips * width + 4 + width)
    if config.backend.offload == "all":
        bus += 2 * count * width * sizes.total / ranks
    # Each gradient is copied to a bucket, scaled and added to its sum. The host reads the norm.
    launches = 3 * sizes.trained_tensors
    moved = width * (4 * sizes.trainable + 3 * own) if stage > 1 else 0.0
    shared = partial(
        Traffic, bus=bus, waits=1, launches=launches, moved=moved, update=update, flops=flops
    )
    if stage == 3:
        return shared(each=2 * ring(width * sizes.total, ranks) + trained)
    # These stages reduce with all-reduces, and stage 1 only in the last micro-batch.
    if stage == 2:
        return shared(each=2 * trained, after=trained)
    return shared(once=2 * trained, after=trained)


def memory(
    config: Config, model: LanguageModel, ranks: int, on_gpu: bool, traced: Phases
) -> tuple[Phases, Phases]:
    """The trace gives the activations, and the gradients that are being made."""
    sizes = Sizes.of(model)
    options = zero_settings(model, Setup(config, World(CPU, 0, ranks)))["zero_optimization"]
    stage, width = options["stage"], DTYPES[config.precision].itemsize
    offload, accumulates = config.backend.offload != "none", config.accumulation(ranks) > 1
    own, largest = -(-sizes.trainable // ranks), sizes.largest_trained
    bucket = min(sizes.trainable, int(options["reduce_bucket_size"]))
    gloo, learns = not on_gpu and ranks > 1, METHODS[config.gradient.mode].needs_optimizer
    state = _state(config, sizes) / ranks if learns else 0
    if config.optim.name == "adafactor":
        state += _statistics(model, ranks)
    copies = _copies(config, model, sizes, ranks, stage)
    device = {phase: Usage({ACTIVATIONS: usage[ACTIVATIONS]}) for phase, usage in traced.items()}
    device[TRAINING][GRADIENTS] = traced[TRAINING][GRADIENTS]
    host = {phase: Usage() for phase in traced}
    home = host if offload else device

    def add(where: Phases, kind: str, size: float, *phases: str) -> None:
        for phase in where.keys() & (phases or where):
            where[phase][kind] += int(size)

    add(home, WEIGHTS, 4 * own)
    add(home, OPTIMIZER, state)
    if offload:
        add(host, GRADIENTS, 4 * own)
        if (accumulates and learns) or stage == 3:
            add(host, GRADIENTS, width * own)

    if stage == 3:
        holder = host if config.backend.offload == "all" else device
        add(holder, WEIGHTS, width * sizes.total / ranks)
        if not offload:
            add(device, GRADIENTS, width * own)
        add(device, BUFFERS, width * bucket)
        if ranks > 1 or config.backend.offload == "all":
            # The running unit and what is prefetched. gloo gathers into a copy first.
            unit = max(sizes.block, sizes.largest)
            ahead = min(options["stage3_prefetch_bucket_size"], sizes.total - unit)
            gathered = unit + max(ahead, sizes.block) + (unit if gloo else 0)
            add(device, BUFFERS, width * gathered, TRAINING, EVALUATING)
        if largest > bucket and learns:  # It is copied to be reduced alone.
            add(device, BUFFERS, width * largest * (2 if gloo else 1), TRAINING)
        # Before CPU Adam's step, DeepSpeed searches all gradients for overflows.
        searched = (width + 1) * own if offload and config.precision == "fp16" else 0
        add(home, BUFFERS, max(copies, searched), UPDATING)
        add(host, BUFFERS, width * sizes.largest, LOADING)
        return device, host

    add(device, WEIGHTS, width * sizes.total)
    # Weights are flattened into a second copy before any state exists.
    later = 0 if offload and on_gpu else 4 * own + state
    add(device, BUFFERS, max(0, width * sizes.trainable - later), LOADING)
    gathering = width * sizes.trainable if gloo else 0
    if offload:
        add(host, BUFFERS, width * (own + largest))
        add(device, BUFFERS, width * largest)
    if not learns:
        add(device, BUFFERS, gathering, UPDATING)
        return device, host
    # A bucket is reduced in a copy. That adds nothing if it is the only one, and so comes last.
    buckets = 1 + (bucket < sizes.trainable) + bool(options.get("overlap_comm"))
    oversized = 2 * largest if largest > bucket else 0
    add(device, BUFFERS, width * (buckets * bucket + oversized), TRAINING)
    if offload:
        add(host, BUFFERS, copies, UPDATING)
        add(device, BUFFERS, gathering, UPDATING)
        return device, host
    # A rank's gradients are kept for whole tensors, and ZeRO-2 adds each micro-batch's to them.
    kept = width * min(sizes.trainable, own + largest / 2)
    if stage == 2:
        add(device, GRADIENTS, 2 * kept if accumulates else kept, TRAINING)
    add(device, GRADIENTS, kept, UPDATING)
    add(device, BUFFERS, max(copies, gathering - kept), UPDATING)
    return device, host
