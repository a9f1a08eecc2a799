"""Optimizers that work on a rank's own rows as plain tensors, on every backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch.distributed import ProcessGroup

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import GradientFilter, Optimizer, ParamGroup, Shard
from fsdp_trainer.optim.adafactor import Adafactor
from fsdp_trainer.optim.adamw import AdamW
from fsdp_trainer.optim.adamw8bit import AdamW8bit
from fsdp_trainer.optim.base import ShardOptimizer
from fsdp_trainer.optim.grokfast import Grokfast
from fsdp_trainer.optim.groups import make_groups
from fsdp_trainer.optim.muon import Muon
from fsdp_trainer.optim.sgd import SGD

__all__ = ["make_filter", "make_groups", "make_optimizer"]

_OPTIMIZERS: dict[str, type[ShardOptimizer]] = {
    "adamw": AdamW,
    "adamw8bit": AdamW8bit,
    "sgd": SGD,
    "adafactor": Adafactor,
    "muon": Muon,
}


def make_optimizer(
    config: OptimConfig,
    groups: Sequence[ParamGroup],
    params: Mapping[str, Shard],
    *,
    seed: int,
    group: ProcessGroup | None,
    replicas: ProcessGroup | None = None,
    device: torch.device | None = None,
) -> Optimizer:
    """Rows are cut over `group`, as `Shard.sizes` says; None means that every shard is whole.

    `replicas` are ranks that hold the same whole weights and gradients, and can share out work.
    With a `device`, weights and state lie in pinned host memory, and visit it to be updated. So do
    gradients, unless `config.in_backward` has them there already.
    """
    return _OPTIMIZERS[config.name](config, groups, params, seed, group, replicas, device)


def make_filter(
    config: OptimConfig, params: Mapping[str, Shard], device: torch.device | None = None
) -> GradientFilter | None:
    """`params` are the trainable ones, since each gets state, which visits `device` if given."""
    return Grokfast(config, params, device) if config.grokfast else None
