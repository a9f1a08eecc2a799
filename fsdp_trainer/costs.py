"""Defines how a backend tells `plan` what it holds and sends. No torch is imported."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import LanguageModel

KINDS = ("weights", "gradients", "optimizer", "activations", "buffers")
WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, BUFFERS = KINDS
PHASES = ("loading", "training", "updating", "evaluating", "saving")
LOADING, TRAINING, UPDATING, EVALUATING, SAVING = PHASES
Usage = Counter[str]
"""It counts bytes by kind, at one moment."""
Phases = dict[str, Usage]
GPUS_A_NODE = 8
"""A plan assumes no more GPUs on a node than this."""
NF4_GROUP, NF4_ROW = 64, 34
"""So many weights are packed into so many bytes."""
LARGE = 1 << 28
STAGING_BUFFERS = 2
"""Mapped weights reach a GPU through this many pinned buffers, each the size of a block."""


def _packed(part: nn.Module) -> list[int]:
    layouts = (vars(module).get("packed_weights", {}) for module in part.modules())
    return [math.prod(shape) for layout in layouts for _, shape in layout.values()]


def _weights(part: nn.Module) -> list[int]:
    return [p.numel() for p in part.parameters() if p.is_floating_point()] + _packed(part)


@dataclass(frozen=True)
class Held:
    """Counts what a part of a model holds: trained and frozen numbers, and packed bytes."""

    trained: int = 0
    frozen: int = 0
    packed: int = 0

    @classmethod
    def of(cls, parts: Iterable[nn.Module]) -> Held:
        params = {param for part in parts for param in part.parameters()}
        floats = [param for param in params if param.is_floating_point()]
        return cls(
            sum(param.numel() for param in floats if param.requires_grad),
            sum(param.numel() for param in floats if not param.requires_grad),
            sum(param.nbytes for param in params if not param.is_floating_point()),
        )

    def __add__(self, other: Held) -> Held:
        return Held(
            self.trained + other.trained, self.frozen + other.frozen, self.packed + other.packed
        )

    def __sub__(self, other: Held) -> Held:
        return self + Held(-other.trained, -other.frozen, -other.packed)

    def gathered(self, width: int) -> int:
        """Returns its bytes when each number takes that many."""
        return width * (self.trained + self.frozen) + self.packed

    def frozen_bytes(self, config: Config) -> int:
        return compute_bytes(config) * self.frozen + self.packed

    def stored_bytes(self, config: Config) -> int:
        return weight_bytes(config) * self.trained + self.frozen_bytes(config)


@dataclass(frozen=True)
class Sizes:
    """Counts a model's weights, whether or not they are packed."""

    total: int
    trainable: int
    largest: int
    """This counts the largest tensor."""
    largest_trained: int
    block: int
    outside: int
    """This counts all that is in no block."""
    trained_tensors: int
    packed: int = 0
    """This many of `total` are held in a quantised format."""
    held: Held = Held()
    held_by_block: tuple[Held, ...] = ()

    @property
    def held_outside(self) -> Held:
        return self.held - sum(self.held_by_block, Held())

    def streamed(self, config: Config) -> Held:
        """Returns what `offload=all` leaves on the host."""
        kept = config.backend.resident_blocks if config.backend.offload == "all" else 0
        return self.held - sum(self.held_by_block[:kept], Held())

    @classmethod
    def of(cls, model: LanguageModel) -> Sizes:
        every = _weights(model)
        trained = [p.numel() for p in model.parameters() if p.requires_grad]
        blocks = [sum(_weights(block)) for block in model.blocks()]
        return cls(
            total=sum(every),
            trainable=sum(trained),
            largest=max(every),
            largest_trained=max(trained, default=0),
            block=max(blocks, default=0),
            outside=sum(every) - sum(blocks),
            trained_tensors=len(trained),
            packed=sum(_packed(model)),
            held=Held.of([model]),
            held_by_block=tuple(Held.of([block]) for block in dict.fromkeys(model.blocks())),
        )


@dataclass(frozen=True)
class StandIn:
    """Describes the run that is traced in a backend's place."""

    ranks: int
    changes: dict[str, Any] = field(default_factory=dict)
    gradients: Literal["made", "kept", "dropped"] = "made"
    """`kept` ones exist before the first backward pass; `dropped` ones go once they are whole."""


@dataclass(frozen=True)
class Traffic:
    """Counts one rank's bytes that a trace of one process does not show."""

    each: float = 0
    """These are sent during every micro-batch."""
    once: float = 0
    """These are sent during one micro-batch of a step."""
    after: float = 0
    """These are sent after the update, with no work to hide behind."""
    bus: float = 0
    """These are copied between host and GPU in a step, while the GPU waits."""
    streamed: float = 0
    """These are copied between them in the average micro-batch, while it works."""
    staged: float = 0
    """The host first copies this many of those out of mapped files."""
    ends: float = 0
    """This many of `streamed` belong to the embedding and the head, which no work hides."""
    resident: float = 0
    """This share of the weights stays on the GPU under offload, and is updated there."""
    waits: int = 0
    """The host stops for the GPU this many times in a step."""
    launches: int = 0
    moved: float = 0
    """These two are the engine's own work on the device in every micro-batch."""
    update: float | None = None
    """These are read and written by an update that cannot be traced."""
    flops: float = 0
    """That update's products have this many operations."""


def weight_bytes(config: Config) -> int:
    """Returns the size of a trained weight as it is stored, and of its gradient."""
    return 2 if config.base_precision == "bf16_pure" else 4


def compute_bytes(config: Config) -> int:
    """Returns the size of a weight as it is used, and of a frozen one as it is stored."""
    return 4 if config.precision == "fp32" else 2


def is_large(weights: int) -> bool:
    """Tells whether a base model is worth files in the cache. A smaller one loads in seconds."""
    return weights >= LARGE


def ring(size: float, ranks: int) -> float:
    """Returns what a rank sends in an all-gather or a reduce-scatter. An all-reduce is both."""
    return size * (ranks - 1) / ranks
