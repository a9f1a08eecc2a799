"""What is computed rather than traced: DeepSpeed's buffers, and an optimizer's scratch space."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.backends.zero import backend as engine
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DTYPES, LanguageModel, Shard
from fsdp_trainer.distributed.world import World
from fsdp_trainer.hardware import CPU
from fsdp_trainer.kernels.updates.pieces import CPU_PIECE, GPU_PIECE
from fsdp_trainer.planner.usage import (
    BUFFERS,
    EVALUATING,
    GRADIENTS,
    LOADING,
    OPTIMIZER,
    PHASES,
    TRAINING,
    UPDATING,
    WEIGHTS,
    Target,
    Usage,
)

_MEZO_PIECES = 5


def mezo_scratch(shards: Iterable[Shard], card: bool) -> int:
    largest = max(shard.data.numel() for shard in shards)
    return 4 * _MEZO_PIECES * min(largest, GPU_PIECE if card else CPU_PIECE)


@dataclass(frozen=True)
class Sizes:
    """A model's parameters, in elements."""

    total: int
    trainable: int
    largest: int
    """The largest tensor."""
    largest_trained: int
    block: int
    """The largest block."""
    outside: int
    """All that is in no block."""

    @classmethod
    def of(cls, model: LanguageModel) -> Sizes:
        every = [p.numel() for p in model.parameters()]
        trained = [p.numel() for p in model.parameters() if p.requires_grad]
        blocks = [sum(p.numel() for p in block.parameters()) for block in model.blocks()]
        return cls(
            sum(every),
            sum(trained),
            max(every),
            max(trained, default=0),
            max(blocks, default=0),
            sum(every) - sum(blocks),
        )


def zero_memory(
    config: Config, model: LanguageModel, target: Target
) -> tuple[dict[str, Usage], dict[str, Usage]]:
    """Device and host by phase, without activations and the gradients that are being made."""
    ranks, sizes = target.world_size, Sizes.of(model)
    options = engine._settings(model, Setup(config, World(CPU, 0, ranks)))["zero_optimization"]
    stage, width = options["stage"], DTYPES[config.precision].itemsize
    offload, accumulates = (
        config.backend.offload != "none",
        config.accumulation(ranks) > 1,
    )
    own, largest = -(-sizes.trainable // ranks), sizes.largest_trained
    bucket = min(sizes.trainable, int(options["reduce_bucket_size"]))
    gloo = not target.card and ranks > 1
    moments = bool(config.optim.effective_momentum) if config.optim.name == "sgd" else 2
    device, host = ({phase: Usage() for phase in PHASES} for _ in range(2))
    home = host if offload else device

    def add(where: dict[str, Usage], kind: str, size: float, *phases: str) -> None:
        for phase in phases or PHASES:
            where[phase][kind] += int(size)

    add(home, WEIGHTS, 4 * own)
    add(home, OPTIMIZER, 4 * moments * own)
    if offload:
        add(host, GRADIENTS, (4 + width * (accumulates or stage == 3)) * own)

    if stage == 3:
        add(
            host if config.backend.offload == "all" else device,
            WEIGHTS,
            width * sizes.total / ranks,
        )
        if not offload:
            add(device, GRADIENTS, width * own)
        add(device, BUFFERS, width * bucket)
        if ranks > 1 or config.backend.offload == "all":
            # The unit at work and what is prefetched. gloo gathers into a copy first.
            unit = max(sizes.block, sizes.largest)
            ahead = min(options["stage3_prefetch_bucket_size"], sizes.total - unit)
            gathered = unit + max(ahead, sizes.block) + gloo * unit
            add(device, BUFFERS, width * gathered, TRAINING, EVALUATING)
        if largest > bucket:  # It is copied to be reduced alone.
            add(device, BUFFERS, width * largest * (1 + gloo), TRAINING)
        group = min(own, options["sub_group_size"] + largest / ranks)
        searched = (width + 1) * own * (config.precision == "fp16")
        # One after another: the search for overflows, the norm in fp64, a group's fp32 gradient.
        widened = 0 if offload else (width + 4) * group
        add(home, BUFFERS, max(searched, 8 * largest / ranks, widened), UPDATING)
        add(host, BUFFERS, width * sizes.largest, LOADING)
        return device, host

    add(device, WEIGHTS, width * sizes.total)
    # Weights are flattened into a second copy before any state exists.
    state = 0 if offload and target.card else 4 * (1 + moments) * own
    add(device, BUFFERS, max(0, width * sizes.trainable - state), LOADING)
    # A bucket is reduced in a copy. That adds nothing if it is the only one, and so comes last.
    buckets = 1 + (bucket < sizes.trainable) + bool(options.get("overlap_comm"))
    add(device, BUFFERS, width * (buckets * bucket + 2 * largest * (largest > bucket)), TRAINING)
    gathering = gloo * width * sizes.trainable
    if offload:
        add(host, BUFFERS, width * (own + largest))
        add(device, BUFFERS, width * largest)
        add(device, BUFFERS, gathering, UPDATING)
        return device, host
    # A rank's gradients are kept for whole tensors, and ZeRO-2 adds each micro-batch's to them.
    kept = width * min(sizes.trainable, own + largest / 2)
    add(device, GRADIENTS, kept * (stage == 2) * (1 + accumulates), TRAINING)
    # Flattened and then widened, or one of them in fp64 for the norm.
    widened = max((width + 4 * (width < 4)) * own, 8 * min(largest, own))
    add(device, GRADIENTS, kept, UPDATING)
    add(device, BUFFERS, max(widened, gathering - kept), UPDATING)
    return device, host
