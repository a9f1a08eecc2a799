"""Defines what a backend is given, and the handling of weights and loss that all share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import (
    DTYPES,
    GradientFilter,
    LanguageModel,
    MicroBatch,
    Optimizer,
    Output,
    ParamGroup,
    Shard,
)
from fsdp_trainer.distributed.mesh import Mesh
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage.mapping import MappedTensors


class MakeOptimizer(Protocol):
    def __call__(
        self, shards: Mapping[str, Shard], mesh: Mesh, resident: bool = False
    ) -> tuple[Optimizer, GradientFilter | None]:
        """Takes some or all trained weights. `resident` ones are exempt from `backend.offload`."""


@dataclass(frozen=True)
class Setup:
    config: Config
    """It is resolved: no key is still `auto`."""
    world: World
    groups: Sequence[ParamGroup] = ()
    make_optimizer: MakeOptimizer | None = None
    """It is None for a run that takes no gradients."""
    total_steps: int = 1
    warmup_steps: int = 0
    mapped: MappedTensors = field(default_factory=MappedTensors)
    """A backend may keep these frozen weights in their files, and need not load them then."""

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.precision]

    def storage_dtype(self, param: nn.Parameter) -> torch.dtype:
        """A frozen weight needs no master copy, and a packed one stays bytes."""
        if not param.is_floating_point():
            return param.dtype
        has_master = param.requires_grad and self.config.base_precision != "bf16_pure"
        return torch.float32 if has_master else self.dtype


def place_buffers(model: nn.Module, device: torch.device) -> None:
    """Buffers keep their type. Those on the meta device are filled with the weights."""
    for module in model.modules():
        for key, value in list(module.named_buffers(recurse=False)):
            placed = torch.zeros_like(value, device=device) if value.is_meta else value.to(device)
            setattr(module, key, placed)


def objective(micro: MicroBatch, output: Output, world: World) -> Tensor:
    """Returns what to differentiate, for an engine that averages gradients over ranks.

    A loss can be infinite while its gradient is not. The second factor is NaN then and 1 otherwise,
    so the gradient itself tells every rank to skip the step.
    """
    value = micro.objective(output)
    return value * (value.detach() * 0 + 1) * world.size


class UsageCheck:
    """Refuses unused parameters. Ranks match gradients by position, so a gap corrupts others."""

    def __init__(self, model: LanguageModel) -> None:
        self._trainable = {p: name for name, p in model.named_parameters() if p.requires_grad}
        self._enabled = model.third_party

    def __call__(self, loss: Tensor) -> None:
        if not self._enabled:
            return
        reached, seen, stack = set(), set(), [loss.grad_fn]
        while stack:
            node = stack.pop()
            if node is not None and node not in seen:
                seen.add(node)
                stack += [following for following, _ in node.next_functions]
                if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                    reached.add(leaf)
        if len(reached) < len(self._trainable):
            # FSDP2 computes with gathered copies of the parameters, so only the count is known.
            known = reached <= self._trainable.keys()
            names = [name for p, name in self._trainable.items() if known and p not in reached]
            raise UserError(
                f"model: {len(self._trainable) - len(reached)} trainable parameters took no part "
                f"in a forward pass{f' (first, {names[0]})' if names else ''}, which would make "
                "the ranks' gradients wrong. Freeze them, stack experts into one tensor, or train "
                "in one process with backend.name=ddp."
            )
