"""SGD on torch's fused kernel, which also applies the directions of Adafactor and Muon."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from fsdp_trainer.contracts import ParamGroup, Shard
from fsdp_trainer.optim.base import Job, ShardOptimizer, Step, fused_batches
from fsdp_trainer.optim.pieces import Piece, split


class SGD(ShardOptimizer):
    def _allocate(self, param: Shard, group: ParamGroup) -> None:
        if self._config.effective_momentum:
            self._state.add_rows(param, "momentum_buffer")

    def _step(self, jobs: Sequence[Job], step: Step) -> None:
        momentum = self._config.effective_momentum

        def buffers(jobs: Sequence[Job]) -> list[Shard]:
            return [self._state[job.name, "momentum_buffer"] for job in jobs] if momentum else []

        for batch in fused_batches(jobs):
            weights, grads = [job.param.data for job in batch], [job.grad for job in batch]
            kept = [shard.data for shard in buffers(batch)]
            _kernel(batch[0], step, weights, grads, kept, momentum, step.divisor)
        for job in jobs:
            if not job.fp32:
                shards = buffers([job])
                for piece in split(job.grad, step.scratch):
                    weight = piece.load(job.param.data, "weight")
                    grad = piece.load(job.grad, "grad")
                    kept = [piece.load(shard.data, "momentum") for shard in shards]
                    _kernel(job, step, [weight], [grad], kept, momentum, step.divisor)
                    for values, shard in zip([weight, *kept], [job.param, *shards], strict=True):
                        step.store(piece, values, shard)


def descend(job: Job, step: Step, piece: Piece, direction: Tensor) -> None:
    """Take `lr * (direction + decay * weight)` off a piece's weights, unless skipping."""
    weight = piece.load(job.param.data, "weight")
    _kernel(job, step, [weight], [direction.view(-1)], [], 0.0, None)
    step.store(piece, weight, job.param)


def _kernel(
    job: Job,
    step: Step,
    weights: list[Tensor],
    grads: list[Tensor],
    buffers: list[Tensor],
    momentum: float,
    divisor: Tensor | None,
) -> None:
    if isinstance(weights[0], FakeTensor):
        return  # torch cannot trace this kernel, which allocates nothing.
    torch._fused_sgd_(
        weights,
        grads,
        buffers,
        weight_decay=job.weight_decay,
        momentum=momentum,
        lr=job.lr,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        # Without dampening, a buffer of zeros gives the same first step.
        is_first_step=False,
        grad_scale=divisor,
        found_inf=step.found_inf,
    )
