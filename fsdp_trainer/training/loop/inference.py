"""Evaluates through the backend, so that it works on a sharded model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import (
    Backend,
    Batch,
    Carry,
    LanguageModel,
)
from fsdp_trainer.distributed.world import World
from fsdp_trainer.training.loop.batches import (
    Accumulator,
    BadData,
    count_targets,
    own_rows,
    reading_ahead,
)
from fsdp_trainer.training.loop.run import Validations


@contextmanager
def evaluating(model: LanguageModel) -> Iterator[None]:
    training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(training)


def zero_carry(model: LanguageModel, rows: int, world: World) -> Carry | None:
    carry = model.initial_carry(rows)
    return carry and {key: value.to(world.device) for key, value in carry.items()}


def evaluate(
    backend: Backend,
    world: World,
    batches: Iterable[Batch],
    micro_rows: int,
    stopping: Callable[[], bool] = lambda: False,
) -> tuple[float, int]:
    """Returns the mean loss over all ranks, and the number of targets."""
    total, targets = torch.zeros((), dtype=torch.float64, device=world.device), 0
    carry, rows = None, 0
    with evaluating(backend.model), reading_ahead(batches, world, stopping) as ready:
        for batch in ready:
            if len(batch.inputs) != rows:
                rows = len(batch.inputs)
                carry = zero_carry(backend.model, len(own_rows(rows, world)), world)
            totals = Accumulator(world, batch, micro_rows, carry, 0, stopping)(backend.forward)
            carry, count = totals.carry, count_targets(batch)
            total += totals.loss.double() * count
            targets += count
    if not targets:
        raise BadData("data.val: there is nothing to evaluate. Give more validation data.")
    return float(world.sum(total)) / targets, targets


def validate(
    backend: Backend,
    world: World,
    sources: Validations,
    config: Config,
    max_tokens: int | None,
    stopping: Callable[[], bool] = lambda: False,
) -> tuple[dict[str, float], int]:
    """Returns `val_loss`, each source's `val_loss/NAME`, and the number of targets."""
    results = {}
    for name, source in sources.items():
        batches = source.batches(config.train.global_batch, config.data.seq_len, max_tokens)
        results[name] = evaluate(backend, world, batches, config.train.micro_batch, stopping)
    targets = sum(count for _, count in results.values())
    mean = sum(loss * (count / targets) for loss, count in results.values())
    named = {f"val_loss/{name}": loss for name, (loss, _) in results.items() if name}
    return {"val_loss": mean, **named}, targets
