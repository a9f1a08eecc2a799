"""A model, its optimizer and its gradient method, joined on a backend. No weights, no data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed import ProcessGroup

from fsdp_trainer.backends import Setup, make_backend
from fsdp_trainer.compat.deepspeed import check_run
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import (
    Backend,
    GradientFilter,
    GradientMethod,
    LanguageModel,
    Optimizer,
    Shard,
)
from fsdp_trainer.distributed.world import World
from fsdp_trainer.gradients import make_method
from fsdp_trainer.optim import make_filter, make_groups, make_optimizer
from fsdp_trainer.schedule import Schedule


@dataclass(frozen=True)
class Parts:
    backend: Backend
    method: GradientMethod
    schedule: Schedule


def assemble(config: Config, model: LanguageModel, world: World, total_steps: int) -> Parts:
    """For a settled config and a meta model."""
    groups = make_groups(model, config.optim)
    schedule = Schedule(config, total_steps, groups, len(model.blocks()))
    check_run(config, world.size, total_steps, schedule.warmup_steps)
    method = make_method(config.gradient, model, groups, config.seed)

    def optimizer(
        shards: Mapping[str, Shard], group: ProcessGroup | None
    ) -> tuple[Optimizer, GradientFilter | None]:
        replicas = dist.group.WORLD if config.backend.name == "ddp" and world.size > 1 else None
        made = make_optimizer(
            config.optim, groups, shards, seed=config.seed, group=group, replicas=replicas
        )
        return made, make_filter(config.optim, shards)

    takes_gradients = config.gradient.mode != "mezo"
    setup = Setup(
        config,
        world,
        groups,
        optimizer if takes_gradients else None,
        total_steps,
        schedule.warmup_steps,
    )
    return Parts(make_backend(model, setup), method, schedule)
