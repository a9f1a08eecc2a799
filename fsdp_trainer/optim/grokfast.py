"""Grokfast: add a multiple of the gradients' running mean to them, to favour their slow part."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import Shard
from fsdp_trainer.kernels.updates.grokfast import grokfast_filter
from fsdp_trainer.optim.base import State, count_step


class Grokfast:
    def __init__(
        self, config: OptimConfig, params: Mapping[str, Shard], device: torch.device | None = None
    ) -> None:
        self._settings = [config.grokfast, config.grokfast_decay]
        self._state = State(device)
        for param in params.values():
            self._state.add_rows(param, "grokfast_mean", torch.float32)
            self._state.add_replicated(param, "grokfast_step")

    def state(self) -> list[Shard]:
        return self._state.shards()

    @torch.no_grad()
    def apply(self, grads: Mapping[str, Tensor], divisor: Tensor, skip: Tensor) -> None:
        with self._state.on_device(grads):
            self._filter(grads, divisor, skip)

    def _filter(self, grads: Mapping[str, Tensor], divisor: Tensor, skip: Tensor) -> None:
        counts = [self._state[name, "grokfast_step"].data for name in grads]
        if counts:
            count_step(counts, skip)
        for (name, given), count in zip(grads.items(), counts, strict=True):
            mean, grad = self._state[name, "grokfast_mean"].data, given.contiguous()
            grokfast_filter(mean.view(-1), grad.view(-1), count, divisor, skip, self._settings)
            if grad is not given:
                given.copy_(grad)
