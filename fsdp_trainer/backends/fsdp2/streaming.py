"""Streams FSDP2's weights and gradients through the GPU, for `backend.offload=all`.

Every copy is ordered by the GPU's own streams, into pinned buffers that last for the whole run. So
the host may queue a step to its end, and waits once, before it may touch those buffers. Resident
blocks are left to FSDP2, and mapped weights stay in their files.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from fsdp_trainer.backends.fsdp2.backend import FSDP2
from fsdp_trainer.backends.fsdp2.parted import Parted, parted
from fsdp_trainer.backends.scaling import each_norm, squared_norm
from fsdp_trainer.backends.setup import MakeOptimizer, Setup
from fsdp_trainer.contracts import (
    GradientFilter,
    LanguageModel,
    MicroBatch,
    Optimizer,
    Output,
    Shard,
    StepPlan,
    Update,
)
from fsdp_trainer.distributed.mesh import WEIGHTS
from fsdp_trainer.kernels.transfer import Staging
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.private.fsdp2 import (
    Arrival,
    fetch_on_request,
    padded_shards,
    reallocate_shards,
    take_gradients,
)
from fsdp_trainer.tensors import self_contained

_PIECE = 1 << 24
"""This many elements of an accumulated gradient are on the GPU at a time."""


def separate_heads(model: nn.Module) -> list[nn.Module]:
    """An untied head need not be on the GPU while the blocks run, and nor does its gradient."""
    return self_contained((m for m in model.modules() if getattr(m, "runs_once", False)), model)


def _has_own_memory(device: torch.device) -> bool:
    """Returns False for a card that `plan` simulates, where a formula covers what depends on it."""
    return device != hardware.CPU


class StreamedFSDP2(FSDP2):
    def __init__(self, model: LanguageModel, setup: Setup) -> None:
        self._device, self._pending = setup.world.device, dict[Any, Arrival]()
        super().__init__(model, setup)
        self._names = {param: name for name, param in self._trainable.items()}
        _, streamed = parted(self._trainable, self._resident)
        if not self._streams_update:
            self._update_device = hardware.CPU if streamed else self._device
        summed = streamed if self._optimizer is not None and not self._in_backward else {}
        self._sums = {name: self._pinned_like(self._shards[name].data) for name in summed}
        self._begun: set[str] = set()
        self._squares: dict[str, Tensor] = {}
        take_gradients(model, self._take)

    def _pinned_like(self, tensor: Tensor) -> Tensor:
        return hardware.pinned_zeros(tensor.shape, tensor.dtype, self._device)

    def _head_units(self, model: LanguageModel) -> list[nn.Module]:
        return separate_heads(model)

    def _prepare_shards(
        self, blocks: Sequence[nn.Module], mapped: Collection[Tensor], setup: Setup
    ) -> None:
        if not _has_own_memory(device := self._device):
            return
        reallocate_shards(cast(nn.Module, self._root), self._pinned_like, but=mapped)
        if setup.world.mesh.size(*WEIGHTS) == 1:  # Otherwise the all-gather's own stream fetches.
            kept = setup.config.backend.resident_blocks
            staging = Staging((padded_shards(block, mapped) for block in blocks[kept:]), device)
            for block in blocks[kept:]:
                fetch_on_request(block, lambda data: staging.prefetched(data).wait, self._pending)
            for block, following in pairwise(cast(Sequence[Any], blocks[max(0, kept - 1) :])):
                block.set_modules_to_forward_prefetch([following])

    def _make_optimizer(
        self, make: MakeOptimizer, shards: Mapping[str, Shard]
    ) -> tuple[Optimizer, GradientFilter | None]:
        mesh, (kept, streamed) = self._world.mesh, parted(shards, self._resident)
        if not (kept and streamed):
            return make(shards, mesh, resident=not streamed)
        optimizers, filters = zip(make(kept, mesh, True), make(streamed, mesh), strict=True)
        join = partial(Parted, self._resident, self._device)
        return join(*optimizers), join(*filters) if all(filters) else None

    def _hook_gradients(self, params: Mapping[str, nn.Parameter]) -> None:
        """`_take` gets the streamed gradients sooner."""
        super()._hook_gradients(parted(params, self._resident)[0])

    def _take(self, param: nn.Parameter, grad: Tensor) -> Tensor | None:
        name = self._names[param]
        if self._in_backward:
            self._step_one(name, grad)
            return None
        total = self._sums[name]
        if name in self._begun:
            pieces = (tensor.view(-1).split(_PIECE) for tensor in (grad, total))
            for new, earlier in zip(*pieces, strict=True):
                new.add_(earlier.to(self._device, non_blocking=True))
        self._begun.add(name)
        total.copy_(grad, non_blocking=True)
        if self._streams_update:
            self._squares[name] = squared_norm([grad], self._device)
        return total

    def _squared_norm(self, grads: Mapping[str, Tensor]) -> Tensor:
        kept, streamed = parted(grads, self._resident)
        if self._streams_update and streamed:
            total = torch.stack([self._squares[name] for name in streamed]).sum()
        else:
            total = super()._squared_norm(streamed)
        return total + squared_norm(kept.values(), self._device).to(total.device) if kept else total

    def _each_norm(self, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
        kept, streamed = parted(grads, self._resident)
        if self._streams_update:
            return each_norm(kept) | {name: self._squares[name].sqrt() for name in streamed}
        return each_norm(kept) | each_norm(streamed)

    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        self._begun.clear()

    def forward(self, micro: MicroBatch) -> Output:
        output = super().forward(micro)
        self._pending.clear()
        hardware.synchronize(self._device)  # It still reads the weights, which MeZO changes next.
        return output

    def backward(self, micro: MicroBatch, plan: StepPlan) -> Output:
        output = super().backward(micro, plan)
        self._pending.clear()  # A block that did not run.
        return output

    def update(self, plan: StepPlan) -> Update:
        if not self._streams_update:
            hardware.synchronize(self._device)
        update = super().update(plan)
        if self._streams_update:
            hardware.synchronize(self._device)
        return update
