"""A model, its optimizer and its gradient method, joined on a backend. No weights, no data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.config.deepspeed import check_run
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import (
    Backend,
    GradientFilter,
    GradientMethod,
    Json,
    LanguageModel,
    Optimizer,
    Shard,
)
from fsdp_trainer.distributed.mesh import REPLICATE, WEIGHTS, Mesh
from fsdp_trainer.distributed.world import World
from fsdp_trainer.gradients import make_method
from fsdp_trainer.gradients.balance import Balanced
from fsdp_trainer.kernels import transfer
from fsdp_trainer.models import plain_model
from fsdp_trainer.optim import make_filter, make_groups, make_optimizer
from fsdp_trainer.optim.schedule import Schedule
from fsdp_trainer.registry import BACKENDS
from fsdp_trainer.transforms import transform


@dataclass(frozen=True)
class Parts:
    backend: Backend
    method: GradientMethod
    schedule: Schedule


def build_model(config: Config, module: nn.Module | None = None) -> LanguageModel:
    """On the meta device, with its transforms."""
    return transform(plain_model(config, module), config)


def make_backend(model: LanguageModel, setup: Setup) -> Backend:
    return BACKENDS[setup.config.backend.name].make(model, setup)


def assemble(config: Config, model: LanguageModel, world: World, total_steps: int) -> Parts:
    """For a resolved config and its `build_model`."""
    groups = make_groups(model, config.optim)
    schedule = Schedule(config, total_steps, groups, len(model.blocks()))
    check_run(config, world.size, total_steps, schedule.warmup_steps)
    method = make_method(config.gradient, model, groups, config.seed)
    if balancer := model.load_balancer():
        method = Balanced(method, balancer, world)

    def optimizer(
        shards: Mapping[str, Shard], mesh: Mesh
    ) -> tuple[Optimizer, GradientFilter | None]:
        device = transfer.update_device(config, world.device)
        places: Json = {"group": mesh.group(*WEIGHTS), "replicas": mesh.group(REPLICATE)}
        made = make_optimizer(
            config.optim, groups, shards, seed=config.seed, device=device, **places
        )
        return made, make_filter(config.optim, shards, device)

    make = None if config.gradient.mode == "mezo" else optimizer
    setup = Setup(config, world, groups, make, total_steps, schedule.warmup_steps)
    return Parts(make_backend(model, setup), method, schedule)
