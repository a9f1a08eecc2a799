"""Gives ZeRO's memory and traffic by formula, since DeepSpeed cannot run on fake tensors."""

from __future__ import annotations

from functools import partial

from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.backends.zero.backend import zero_settings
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
from fsdp_trainer.runtime.hardware import CPU


def _moments(config: Config) -> int:
    if config.optim.name != "sgd":
        return 2
    return 1 if config.optim.effective_momentum else 0


def traffic(config: Config, sizes: Sizes, ranks: int, stage: int) -> Traffic:
    width, count = DTYPES[config.precision].itemsize, config.accumulation(ranks)
    own, trained = sizes.trainable / ranks, ring(width * sizes.trainable, ranks)
    # Upcast the gradients and take their norm, step the optimizer, downcast the weights.
    update = own * ((width + 8) + (12 + 8 * _moments(config)) + (4 + width))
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
    shared = partial(Traffic, bus=bus, waits=1, launches=launches, moved=moved, update=update)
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
    gloo, moments = not on_gpu and ranks > 1, _moments(config)
    device = {phase: Usage({ACTIVATIONS: usage[ACTIVATIONS]}) for phase, usage in traced.items()}
    device[TRAINING][GRADIENTS] = traced[TRAINING][GRADIENTS]
    host = {phase: Usage() for phase in traced}
    home = host if offload else device

    def add(where: Phases, kind: str, size: float, *phases: str) -> None:
        for phase in where.keys() & (phases or where):
            where[phase][kind] += int(size)

    add(home, WEIGHTS, 4 * own)
    add(home, OPTIMIZER, 4 * moments * own)
    if offload:
        add(host, GRADIENTS, 4 * own)
        if accumulates or stage == 3:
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
        if largest > bucket:  # It is copied to be reduced alone.
            add(device, BUFFERS, width * largest * (2 if gloo else 1), TRAINING)
        group = min(own, options["sub_group_size"] + largest / ranks)
        searched = (width + 1) * own if config.precision == "fp16" else 0
        # One after another: the search for overflows, the norm in fp64, a group's fp32 gradient.
        widened = 0 if offload else (width + 4) * group
        add(home, BUFFERS, max(searched, 8 * largest / ranks, widened), UPDATING)
        add(host, BUFFERS, width * sizes.largest, LOADING)
        return device, host

    add(device, WEIGHTS, width * sizes.total)
    # Weights are flattened into a second copy before any state exists.
    state = 0 if offload and on_gpu else 4 * (1 + moments) * own
    add(device, BUFFERS, max(0, width * sizes.trainable - state), LOADING)
    # A bucket is reduced in a copy. That adds nothing if it is the only one, and so comes last.
    buckets = 1 + (bucket < sizes.trainable) + bool(options.get("overlap_comm"))
    oversized = 2 * largest if largest > bucket else 0
    add(device, BUFFERS, width * (buckets * bucket + oversized), TRAINING)
    gathering = width * sizes.trainable if gloo else 0
    if offload:
        add(host, BUFFERS, width * (own + largest))
        add(device, BUFFERS, width * largest)
        add(device, BUFFERS, gathering, UPDATING)
        return device, host
    # A rank's gradients are kept for whole tensors, and ZeRO-2 adds each micro-batch's to them.
    kept = width * min(sizes.trainable, own + largest / 2)
    if stage == 2:
        add(device, GRADIENTS, 2 * kept if accumulates else kept, TRAINING)
    # The gradients flattened and upcast, or the largest one in fp64 for the norm.
    widened = max((width + 4 if width < 4 else width) * own, 8 * min(largest, own))
    add(device, GRADIENTS, kept, UPDATING)
    add(device, BUFFERS, max(widened, gathering - kept), UPDATING)
    return device, host
