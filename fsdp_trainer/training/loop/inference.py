"""Evaluates through the backend, so that it works on a sharded model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import (
    Backend,
    Batch,
    Carry,
    LanguageModel,
    Tokenizer,
)
from fsdp_trainer.data.text_bytes import TextBytes
from fsdp_trainer.distributed.world import World
from fsdp_trainer.objectives import Objective
from fsdp_trainer.training.loop.batches import (
    Accumulator,
    BadData,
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
    objective: Objective,
    world: World,
    batches: Iterable[Batch],
    micro_rows: int,
    stopping: Callable[[], bool] = lambda: False,
    seen: Callable[[Batch], None] = lambda batch: None,
) -> tuple[dict[str, float], int]:
    """Returns the means of the loss and the metrics over all ranks, and their denominator."""
    sums: dict[str, Tensor] = {}
    carry, rows, total = None, 0, 0
    with evaluating(backend.model), reading_ahead(batches, world, stopping) as ready:
        for batch in ready:
            if len(batch.inputs) != rows:
                rows = len(batch.inputs)
                carry = zero_carry(backend.model, len(own_rows(rows, world)), world)
            accumulate = Accumulator(world, batch, micro_rows, carry, 0, stopping, objective)
            totals, count = accumulate(backend.forward), objective.denominator(batch)
            for name, mean in {"loss": totals.loss, **totals.metrics}.items():
                sums[name] = mean.double() * count + sums.get(name, 0)
            carry, total = totals.carry, total + count
            seen(batch)
    if not total:
        raise BadData("data.val: there is nothing to evaluate. Give more validation data.")
    return {name: float(world.sum(value)) / total for name, value in sums.items()}, total


def validate(
    backend: Backend,
    objective: Objective,
    world: World,
    sources: Validations,
    config: Config,
    max_tokens: int | None,
    stopping: Callable[[], bool] = lambda: False,
    tokenizer: Tokenizer | None = None,
) -> tuple[dict[str, float], int]:
    """Returns `val_loss`, `val_METRIC`, each source's `val_loss/NAME`, and their denominator.

    `val_bits_per_byte` is among them if the tokenizer knows every target's text.
    """
    results, objective, train = {}, objective.for_validation(), config.train
    text_bytes = TextBytes(tokenizer) if tokenizer and objective.is_cross_entropy else None
    sizes: list[float] = []

    def measure(batch: Batch) -> None:
        sizes.append(text_bytes(batch) if text_bytes else math.nan)

    for name, source in sources.items():
        batches = source.batches(train.global_batch, config.data.seq_len, max_tokens)
        results[name] = evaluate(
            backend, objective, world, batches, train.micro_batch, stopping, measure
        )
    total = sum(count for _, count in results.values())
    values: dict[str, float] = defaultdict(float)
    for means, count in results.values():
        for key, mean in means.items():
            values[f"val_{key}"] += mean * (count / total)
    if sum(sizes) > 0:
        values["val_bits_per_byte"] = values["val_loss"] * total / math.log(2) / sum(sizes)
    named = {f"val_loss/{name}": means["loss"] for name, (means, _) in results.items() if name}
    return {**values, **named}, total
