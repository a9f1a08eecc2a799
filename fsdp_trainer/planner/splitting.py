"""Decides whether `--fit` should split a run's experts or its sequences over ranks."""

from __future__ import annotations

from collections.abc import Collection

from fsdp_trainer.config.capabilities import CONTEXT, EXPERTS
from fsdp_trainer.config.schema import Config
from fsdp_trainer.costs import GPUS_A_NODE
from fsdp_trainer.planner import fitting
from fsdp_trainer.planner.fitting import Choice
from fsdp_trainer.planner.usage import Target


def _splits(config: Config, target: Target, key: str, stated: Collection[str]) -> list[Config]:
    """Returns those that `train` accepts, smallest first. An all-to-all should stay in a node."""
    if key in stated or config.at(key) > 1:
        return []
    node = min(target.world_size, GPUS_A_NODE)
    changes = [{key: size} for size in range(2, node + 1) if node % size == 0]
    return [config.changed(each) for each in changes if fitting.allowed(config, each, target)]


def fastest(
    config: Config, target: Target, stated: Collection[str], budget: float
) -> Choice | None:
    """Runs `fitting.fastest` over the splits that are worth a search of their own."""

    def better(best: Choice | None, split: Config) -> Choice | None:
        found = filter(None, (best, fitting.fastest(split, target, stated, budget)))
        return min(found, key=lambda choice: choice.plan.speed.seconds, default=None)

    best: Choice | None = None
    whole_rows = [config, *_splits(config, target, EXPERTS, stated)[-1:]]
    for each in whole_rows:
        best = better(best, each)
    for same_size in zip(*(_splits(c, target, CONTEXT, stated) for c in whole_rows), strict=False):
        # It only adds traffic, unless memory is short or some ranks have no row.
        is_full = best and best.config.data_ranks(target.world_size) <= config.train.global_batch
        if best and is_full and not fitting.offloads(best.config):
            break
        for split in same_size:
            best = better(best, split)
    return best
