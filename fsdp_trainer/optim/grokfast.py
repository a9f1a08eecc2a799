"""Grokfast: add a multiple of the gradients' running mean to them, to favour their slow part."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import Shard
from fsdp_trainer.optim.base import State
from fsdp_trainer.optim.pieces import Scratch, split


class Grokfast:
    """The mean is fp32 and free of the loss scale, which may change from step to step."""

    def __init__(self, config: OptimConfig, params: Mapping[str, Shard]) -> None:
        self._weight = config.grokfast
        self._decay = config.grokfast_decay
        self._state = State()
        for param in params.values():
            self._state.add_rows(param, "grokfast_mean", torch.float32)
            self._state.add_replicated(param, "grokfast_step")

    def state(self) -> list[Shard]:
        return self._state.shards()

    @torch.no_grad()
    def apply(self, grads: Mapping[str, Tensor], divisor: Tensor, skip: Tensor) -> None:
        scratch = Scratch(divisor.device)
        applied = ~skip
        for name, given in grads.items():
            count = self._state[name, "grokfast_step"].data
            share = torch.where(count == 0, 1.0, 1 - self._decay)
            count.add_(applied)
            grad = given.contiguous()
            for piece in split(grad, scratch):
                mean = piece.of(self._state[name, "grokfast_mean"].data)
                values = piece.load(grad, "grad")
                moved = torch.div(values, divisor, out=piece.buffer("moved"))
                torch.where(skip, mean, torch.lerp(mean, moved, share, out=moved), out=mean)
                piece.of(grad).copy_(values.addcmul_(mean, divisor, value=self._weight))
            if grad is not given:
                given.copy_(grad)
