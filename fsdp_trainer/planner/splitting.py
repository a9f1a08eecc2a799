"""Decides whether `--fit` should split a run's experts or its sequences over ranks."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from fsdp_trainer.config.capabilities import CONTEXT, EXPERTS
from fsdp_trainer.config.schema import Config
from fsdp_trainer.costs import GPUS_A_NODE
from fsdp_trainer.planner import fitting
from fsdp_trainer.planner.fitting import Choice
from fsdp_trainer.planner.usage import Target


def _splits(config: Config, target: Target, key: str) -> Iterator[Config]:
    """Yields those that `train` accepts, smallest first. An all-to-all should stay in a node."""
    for size in range(2, min(target.world_size, GPUS_A_NODE) + 1):
        if fitting.allowed(config, {key: size}, target):
            yield config.changed({key: size})


def fastest(
    config: Config, target: Target, stated: Collection[str], budget: float
) -> Choice | None:
    """Runs `fitting.fastest` over the splits that are worth a search of their own."""

    def better(best: Choice | None, split: Config) -> Choice | None:
        found = filter(None, (best, fitting.fastest(split, target, stated, budget)))
        return min(found, key=lambda choice: choice.plan.speed.seconds, default=None)

    best = fitting.fastest(config, target, stated, budget)
    if config.backend.splits or EXPERTS in stated or CONTEXT in stated:
        return best
    for split in list(_splits(config, target, EXPERTS))[-1:]:
        best = better(best, split)
    for split in _splits(config, target, CONTEXT):
        # It only adds traffic, unless memory is short or some ranks have no row.
        is_full = best and best.config.data_ranks(target.world_size) <= config.train.global_batch
        if best and is_full and not fitting.offloads(best.config):
            break
        best = better(best, split)
    return best
