"""The terms in which a backend tells `plan` what it holds and sends. No torch is imported."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import LanguageModel

KINDS = ("weights", "gradients", "optimizer", "activations", "buffers")
WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, BUFFERS = KINDS
PHASES = ("loading", "training", "updating", "evaluating", "saving")
LOADING, TRAINING, UPDATING, EVALUATING, SAVING = PHASES
Usage = Counter[str]
"""Bytes by kind, at one moment."""
Phases = dict[str, Usage]
GPUS_A_NODE = 8
"""Assumed, at most."""
NF4_GROUP, NF4_ROW = 64, 34
"""So many weights are packed into so many bytes."""
NF4_BYTES = NF4_ROW / NF4_GROUP


def _weights(param: Tensor) -> int:
    return param.numel() if param.is_floating_point() else len(param) * NF4_GROUP


@dataclass(frozen=True)
class Sizes:
    """A model's parameters, in weights, whether or not those are packed."""

    total: int
    trainable: int
    largest: int
    """The largest tensor."""
    largest_trained: int
    block: int
    """The largest block."""
    outside: int
    """All that is in no block."""
    trained_tensors: int
    packed: int = 0
    """Those of `total` that are held in NF4."""

    @classmethod
    def of(cls, model: LanguageModel) -> Sizes:
        every = [_weights(p) for p in model.parameters()]
        trained = [p.numel() for p in model.parameters() if p.requires_grad]
        blocks = [sum(map(_weights, block.parameters())) for block in model.blocks()]
        return cls(
            total=sum(every),
            trainable=sum(trained),
            largest=max(every),
            largest_trained=max(trained, default=0),
            block=max(blocks, default=0),
            outside=sum(every) - sum(blocks),
            trained_tensors=len(trained),
            packed=sum(_weights(p) for p in model.parameters() if not p.is_floating_point()),
        )


@dataclass(frozen=True)
class StandIn:
    """What is traced for a backend."""

    ranks: int
    changes: dict[str, Any] = field(default_factory=dict)
    gradients: Literal["made", "kept", "dropped"] = "made"
    """`kept` ones exist before the first backward pass; `dropped` ones go once they are whole."""


@dataclass(frozen=True)
class Traffic:
    """One rank's bytes that a trace of one process does not show."""

    each: float = 0
    """Sent during every micro-batch."""
    once: float = 0
    """Sent during one micro-batch of a step."""
    after: float = 0
    """Sent after the update, with no work to hide behind."""
    bus: float = 0
    """Copied between host and GPU in a step, while the GPU waits."""
    streamed: float = 0
    """Copied between them in the average micro-batch, while it works."""
    waits: int = 0
    """Times in a step that the host stops for the GPU."""
    launches: int = 0
    moved: float = 0
    """These two are the engine's own work on the device in every micro-batch."""
    update: float | None = None
    """Read and written by an update that cannot be traced."""


def weight_bytes(config: Config) -> int:
    """Of a trained weight as it is stored, and of its gradient."""
    return 2 if config.base_precision == "bf16_pure" else 4


def ring(size: float, ranks: int) -> float:
    """What a rank sends in an all-gather or a reduce-scatter. An all-reduce is one of each."""
    return size * (ranks - 1) / ranks
