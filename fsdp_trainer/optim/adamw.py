"""AdamW on torch's fused kernel: fp32 weights all at once, bf16 ones a widened piece at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fsdp_trainer.contracts import ParamGroup, Shard
from fsdp_trainer.optim.base import Job, ShardOptimizer, Step, fused_batches
from fsdp_trainer.optim.pieces import Piece, split

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(ShardOptimizer):
    def _allocate(self, param: Shard, group: ParamGroup) -> None:
        for key in MOMENTS:
            self._state.add_rows(param, key)
        self._state.add_replicated(param, "step")

    def _step(self, jobs: Sequence[Job], step: Step) -> None:
        step.count([self._state[job.name, "step"].data for job in jobs])
        self._step_counted(jobs, step)

    def _step_counted(self, jobs: Sequence[Job], step: Step) -> None:
        for batch in fused_batches(jobs):
            weights, grads = [job.param.data for job in batch], [job.grad for job in batch]
            first, second = ([self._state[j.name, key].data for j in batch] for key in MOMENTS)
            self._kernel(batch, step, weights, grads, first, second)
        for job in jobs:
            if not job.fp32:
                for piece in split(job.grad, step.scratch):
                    moments = [piece.load(self._state[job.name, k].data, k) for k in MOMENTS]
                    self._step_piece(job, step, piece, *moments)
                    for key, values in zip(MOMENTS, moments, strict=True):
                        step.store(piece, values, self._state[job.name, key])

    def _step_piece(
        self, job: Job, step: Step, piece: Piece, first: Tensor, second: Tensor
    ) -> None:
        """Update the piece's weights, and the fp32 moments given."""
        weight, grad = piece.load(job.param.data, "weight"), piece.load(job.grad, "grad")
        self._kernel([job], step, [weight], [grad], [first], [second])
        step.store(piece, weight, job.param)

    def _kernel(
        self,
        jobs: Sequence[Job],
        step: Step,
        weights: list[Tensor],
        grads: list[Tensor],
        first: list[Tensor],
        second: list[Tensor],
    ) -> None:
        torch._fused_adamw_(
            weights,
            grads,
            first,
            second,
            [],
            [self._state[job.name, "step"].data for job in jobs],
            lr=jobs[0].lr,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            weight_decay=jobs[0].weight_decay,
            eps=self._config.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=step.divisor,
            found_inf=step.found_inf,
        )
