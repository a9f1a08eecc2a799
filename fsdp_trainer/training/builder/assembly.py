"""Joins a model, its optimizer and its gradient method on a backend, with no weights or data."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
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
from fsdp_trainer.errors import UserError
from fsdp_trainer.gradients.balance import Balanced
from fsdp_trainer.kernels import transfer
from fsdp_trainer.kernels.cpu.products import fp32_products
from fsdp_trainer.kernels.embedding import fp32_embedding_sums
from fsdp_trainer.models import plain_model
from fsdp_trainer.optim import make_filter, make_groups, make_optimizer
from fsdp_trainer.optim.schedule import Schedule
from fsdp_trainer.registry import BACKENDS, METHODS
from fsdp_trainer.runtime import device_spec, hardware, host_memory
from fsdp_trainer.storage.mapping import MappedTensors
from fsdp_trainer.transforms import transform

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    backend: Backend
    method: GradientMethod
    schedule: Schedule


def build_model(config: Config, module: nn.Module | None = None) -> LanguageModel:
    """Builds the model on the meta device, with its transforms."""
    return transform(plain_model(config, module), config)


def make_backend(model: LanguageModel, setup: Setup) -> Backend:
    return BACKENDS[setup.config.backend.name].make(model, setup)


def assemble(
    config: Config,
    model: LanguageModel,
    world: World,
    total_steps: int,
    balances: bool = True,
    mapped: MappedTensors | None = None,
) -> Parts:
    """Takes a resolved config and the result of its `build_model`."""
    groups = make_groups(model, config.optim)
    schedule = Schedule(config, total_steps, groups, len(model.blocks()))
    check_run(config, world.size, total_steps, schedule.warmup_steps)
    method_kind = METHODS[config.gradient.mode]
    method = method_kind.make(config, model, groups)
    if balances and (balancer := model.load_balancer()):
        method = Balanced(method, balancer, world)

    def optimizer(
        shards: Mapping[str, Shard], mesh: Mesh, resident: bool = False
    ) -> tuple[Optimizer, GradientFilter | None]:
        device = None if resident else transfer.update_device(config, world.device)
        own = [replace(g, names=tuple(n for n in g.names if n in shards)) for g in groups]
        places: Json = {"group": mesh.group(*WEIGHTS), "replicas": mesh.group(REPLICATE)}
        made = make_optimizer(config.optim, own, shards, seed=config.seed, device=device, **places)
        return made, make_filter(config.optim, shards, device)

    make = optimizer if method_kind.needs_optimizer else None
    setup = Setup(
        config, world, groups, make, total_steps, schedule.warmup_steps, mapped or MappedTensors()
    )
    return Parts(make_backend(model, setup), method, schedule)


@contextmanager
def device_settings(config: Config, device: torch.device) -> Iterator[None]:
    card = hardware.gpu(device)
    if config.kernels == "fused" and not hardware.can_compile(device):
        raise UserError(
            "kernels=fused needs a C++ compiler and Python's headers, and on a GPU Triton. "
            "Install them, or set kernels=auto."
        )
    if config.kernels == "auto" and card and not hardware.can_compile(device):
        logger.warning(
            "The fused kernels need a C++ compiler, Python's headers and Triton. Using the plain "
            "ones, which are slower."
        )
    if config.precision == "fp32" and card and card.has_bf16:
        logger.info(
            "precision=fp32 is exact, with no TF32, so it leaves the tensor cores idle. "
            "precision=bf16 keeps fp32 weights and is several times as fast."
        )
    with ExitStack() as stack:
        stack.enter_context(device_spec.choose(config.kernels, device))
        stack.enter_context(host_memory.cache(config.memory.host_cache_mib, card is not None))
        if config.precision != "fp32":
            stack.enter_context(fp32_products(device))
            stack.enter_context(fp32_embedding_sums(device))
        yield
