"""Splits global batches into this rank's micro-batches.

One rank of a node reads the whole global batch, and hands it to the others. That keeps it
independent of the world size, and lets each rank count the step's targets by itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import TypeVar

import torch
from torch import Tensor

from fsdp_trainer.contracts import (
    Batch,
    Carry,
    DataSource,
    Interrupted,
    Json,
    MicroBatch,
    Output,
    StepPlan,
    Totals,
)
from fsdp_trainer.distributed.mesh import CONTEXT, DATA
from fsdp_trainer.distributed.node import any_on_node, shared_items
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels import documents
from fsdp_trainer.objectives.base import CrossEntropy, Examples, Objective, apply
from fsdp_trainer.runtime import hardware
from fsdp_trainer.tensors import derive_seed

BATCHES_AHEAD = 2

T = TypeVar("T")


class BadData(UserError):
    """The next batch cannot be read. The steps before it are sound."""


def _as_bad_data(batches: Iterable[T]) -> Iterator[T]:
    try:
        yield from batches
    except UserError as error:
        raise BadData(str(error)) from error


@contextmanager
def reading_ahead(
    batches: Iterable[T], world: World, stopping: Callable[[], bool]
) -> Iterator[Iterator[T]]:
    """Yields the batches of the node's first rank. Ranks vote to stop in each's `Accumulator`."""

    def stop_waiting() -> None:
        # A read may be retried for minutes, which is longer than a launcher waits for a save.
        if any_on_node(world, stopping()):
            world.any(True)
            raise Interrupted

    with shared_items(_as_bad_data(batches), world, BATCHES_AHEAD, stop_waiting) as ahead:
        yield ahead
    if world.any(False):  # Another rank stopped before it could see that no batch is left.
        raise Interrupted


def fetch(
    data: DataSource,
    plans: Iterable[StepPlan],
    skips: Mapping[int, int],
    lock: AbstractContextManager,
) -> Iterator[tuple[StepPlan, Batch, Json, Json]]:
    """Yields each step's plan with its batch, and the cursor and metrics after it, until either
    runs out.

    `skips` says how many batches to drop before a step's own.
    """
    for plan in plans:
        with lock:
            for _ in range(1 + skips.get(plan.step, 0)):
                if (batch := data.read(plan.rows, plan.length)) is None:
                    return
            cursor, metrics = data.cursor(), data.metrics()
        assert batch is not None
        yield plan, batch, cursor, metrics


def own_rows(rows: int, world: World) -> range:
    place = world.mesh.index(*DATA)
    each, extra = divmod(rows, world.mesh.size(*DATA))
    first = place * each + min(place, extra)
    return range(first, first + each + (place < extra))


def _finite_rows(state: Tensor) -> Tensor:
    """One bad step must not poison its lane for ever."""
    finite = state.isfinite().reshape(len(state), -1).all(1)
    return torch.where(finite.view(-1, *[1] * (state.ndim - 1)), state, 0.0)


def _to_device(examples: Examples, device: torch.device) -> Examples:
    def move(tensor: Tensor) -> Tensor:
        return hardware.pin(tensor.contiguous(), device).to(device, non_blocking=True)

    batch, positions = examples.batch._replace(positions=None).map(move), examples.batch.positions
    if positions is not None:
        pinned = hardware.pin(positions.contiguous(), device)
        batch = batch._replace(positions=documents.to_device(pinned, device))
    return Examples(batch, {name: move(tensor) for name, tensor in examples.extras.items()})


@dataclass(frozen=True)
class Accumulator:
    """A `contracts.Accumulate` over one global batch."""

    world: World
    batch: Batch
    micro_rows: int
    carry: Carry | None
    seed: int
    stopping: Callable[[], bool] = lambda: False
    objective: Objective = field(default_factory=CrossEntropy)

    def _micro_batches(self) -> Iterator[tuple[MicroBatch, Examples, bool]]:
        """A rank that runs short repeats a row with no weight, since all must call in step."""
        rows, device = len(self.batch.inputs), self.world.device
        mine = own_rows(rows, self.world)
        count = -(-rows // (self.world.mesh.size(*DATA) * self.micro_rows))
        objective = self.objective
        weights = (1 / max(1, objective.denominator(self.batch)), objective.regularised / rows)
        for number in range(count):
            at = slice(number * self.micro_rows, (number + 1) * self.micro_rows)
            part = mine[at] or range(1)
            own = self.batch.map(itemgetter(slice(part.start, part.stop)))
            examples = _to_device(objective.examples(own), device)
            real = bool(mine[at])
            carry = self.carry and {
                key: value[at] if real else value.new_zeros(1, *value.shape[1:])
                for key, value in self.carry.items()
            }
            shares = weights if real else (0.0, 0.0)
            micro = MicroBatch(examples.batch, carry, *shares, number == count - 1, part.start)
            yield micro, examples, real

    def __call__(self, work: Callable[[MicroBatch], Output]) -> Totals:
        loss = torch.zeros((), device=self.world.device)
        aux: Tensor | None = None
        stats: dict[str, Tensor] = {}
        metrics: dict[str, Tensor] = {}
        carries: list[Carry] = []
        for micro, examples, real in self._micro_batches():
            if self.world.any(self.stopping()):
                raise Interrupted
            # Each stretch of a split row gets its own dropout.
            seed = derive_seed(self.seed, micro.first_row) + self.world.mesh.index(CONTEXT)
            hardware.seed(self.world.device, seed)
            output, measured = apply(self.objective, examples, partial(work, micro))
            assert output.loss is not None
            loss += output.loss.detach() * micro.loss_weight
            for key, value in measured.items():
                metrics[key] = value.double() * micro.loss_weight + metrics.get(key, 0)
            if output.aux is not None and self.objective.regularised:
                aux = output.aux.detach() * micro.aux_weight + (0.0 if aux is None else aux)
            for key, value in (output.stats or {}).items():
                stats[key] = value.detach() * real + stats.get(key, 0)
            if real and output.carry is not None:
                carries.append(output.carry)
        carry = self.carry
        if carries:
            carry = {
                k: _finite_rows(torch.cat([c[k].detach() for c in carries])) for k in carries[0]
            }
        return Totals(loss, aux, stats, carry, metrics)
