"""What an objective is, and the usual one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_trainer.config.objective import ObjectiveConfig
from fsdp_trainer.contracts import IGNORE, Batch, Output, Shard, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels.loss import Logits as Logits
from fsdp_trainer.kernels.scoring import scoring

Metrics = dict[str, Tensor]


class Examples(NamedTuple):
    """A micro-batch as the model takes it, and whatever else its loss needs."""

    batch: Batch
    extras: Mapping[str, Tensor] = {}


class Objective:
    """Turns the head's outputs into a loss. A subclass needs only `loss`.

    The loss and the metrics are sums, and the step divides them by `denominator`, so that its
    result is the same however its rows are divided. A row of a batch is never split.
    """

    kind = "lm"
    """The `objective.kind` whose data it reads, and whose limits it has."""
    config = ObjectiveConfig()
    """The recipe's `objective` section, which the run sets."""
    regularised = True
    """Whether dropout, the model's auxiliary loss and the balancing of experts apply."""
    needs_head = True
    """Whether it is wrong unless the model calls one of our heads, once."""

    def loss(self, logits: Logits, examples: Examples) -> tuple[Tensor, Metrics]:
        """Returns a micro-batch's summed loss, and metrics for its records."""
        raise NotImplementedError

    def denominator(self, batch: Batch) -> int:
        """Takes the step's global batch, on the host, and by default counts its targets."""
        assert batch.targets is not None
        return int((batch.targets != IGNORE).sum())

    def tokens(self, batch: Batch) -> int:
        """Counts the positions that the model reads."""
        return batch.inputs.numel()

    def examples(self, rows: Batch) -> Examples:
        """Takes some rows of the global batch, on the host. The result is moved to the device."""
        return Examples(rows)

    def largest(self, rows: int, length: int, isolates: bool) -> Examples:
        """Returns zeros in the shapes of the costliest micro-batch, for `plan`."""
        ids = [torch.zeros(rows, length, dtype=torch.int64) for _ in range(2 + isolates)]
        return Examples(Batch(*ids))

    def guessing_loss(self, vocab_size: int) -> float:
        """Returns the loss of a model that has learnt nothing, for the check on divergence."""
        return math.log(vocab_size)

    @property
    def is_cross_entropy(self) -> bool:
        """Whether its loss is the targets' surprise in nats, and so converts to bits per byte."""
        return type(self).loss is CrossEntropy.loss

    def for_validation(self) -> Objective:
        return self

    def state(self) -> list[Shard]:
        """Returns what a checkpoint must keep, which is the same on all ranks."""
        return []

    def load_state(self, saved: TensorSource) -> None:
        pass


class CrossEntropy(Objective):
    needs_head = False

    def loss(self, logits: Logits, examples: Examples) -> tuple[Tensor, Metrics]:
        return logits.cross_entropy(), {}


def apply(
    objective: Objective, examples: Examples, run_model: Callable[[], Output]
) -> tuple[Output, Metrics]:
    """Runs the model so that its `Output.loss` is the objective's."""
    metrics: Metrics = {}

    def loss(logits: Logits) -> Tensor:
        total, own = objective.loss(logits, examples)
        metrics.update({name: value.detach() for name, value in own.items()})
        if total.ndim or any(value.ndim for value in own.values()):
            name = type(objective).__name__
            raise UserError(f"objective: {name}.loss must sum its loss and each of its metrics.")
        return total.float()

    with scoring(loss) as head:
        output = run_model()
    if objective.needs_head and head.calls != 1:
        raise UserError(
            f"objective: {type(objective).__name__} needs the model's head to be called once in a "
            f"pass, and it was called {head.calls} times. Switch off any extra heads, and in a "
            "model of your own compute the loss with fsdp_trainer.models.loss.Head."
        )
    return output, metrics
