"""Streams FSDP2's weights and gradients through the GPU, for `backend.offload=all`.

Every copy is ordered by the GPU's own streams, into pinned buffers that last for the whole run. So
the host may queue a step to its end, and waits once, before it may touch those buffers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from fsdp_trainer.backends.fsdp2.backend import FSDP2
from fsdp_trainer.backends.scaling import squared_norm
from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.contracts import LanguageModel, MicroBatch, Output, StepPlan, Update
from fsdp_trainer.distributed.mesh import WEIGHTS
from fsdp_trainer.kernels.transfer import prefetched
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.private.fsdp2 import (
    Arrival,
    fetch_on_request,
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
        summed = self._trainable if self._optimizer is not None and not self._in_backward else {}
        self._sums = {name: self._pinned_like(self._shards[name].data) for name in summed}
        self._begun: set[str] = set()
        self._squares: dict[str, Tensor] = {}
        take_gradients(model, self._take)

    def _pinned_like(self, tensor: Tensor) -> Tensor:
        return hardware.pinned_zeros(tensor.shape, tensor.dtype, self._device)

    def _head_units(self, model: LanguageModel) -> list[nn.Module]:
        return separate_heads(model)

    def _prepare_shards(self, blocks: Sequence[nn.Module], setup: Setup) -> None:
        if not _has_own_memory(device := self._device):
            return
        reallocate_shards(cast(nn.Module, self._root), self._pinned_like)
        if setup.world.mesh.size(*WEIGHTS) == 1:  # Otherwise the all-gather's own stream fetches.
            for block in blocks:
                fetch_on_request(block, lambda data: prefetched(data, device).wait, self._pending)
            for block, following in pairwise(cast(Sequence[Any], blocks)):
                block.set_modules_to_forward_prefetch([following])

    def _hook_gradients(self) -> None:
        """Does nothing, since `_take` gets the gradients sooner."""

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
        if self._streams_update:
            return torch.stack([self._squares[name] for name in grads]).sum()
        return super()._squared_norm(grads)

    def _each_norm(self, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._streams_update:
            return {name: self._squares[name].sqrt() for name in grads}
        return super()._each_norm(grads)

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
