"""Adafactor as `transformers.Adafactor(scale_parameter=False, relative_step=False)` defines it.

Every weight is measured first, so that one all-reduce carries the sums of the whole model.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_trainer.contracts import ParamGroup, Shard
from fsdp_trainer.kernels.updates import adafactor as kernels
from fsdp_trainer.optim.base import Job, ShardOptimizer, Step, count_step
from fsdp_trainer.optim.sgd import descend
from fsdp_trainer.runtime.private.torch import foreach_clamp_min_, foreach_copy_, foreach_sqrt_

Passes = Generator[Sequence[Tensor], None, None]
"""Yields tensors after its first pass, and resumes once they are summed over ranks."""


class Adafactor(ShardOptimizer):
    def _allocate(self, param: Shard, group: ParamGroup) -> None:
        shape = param.shape
        self._state.add_replicated(param, "step")
        if len(shape) < 2:
            self._state.add_rows(param, "exp_avg_sq", torch.float32)
            return
        self._state.add_rows(param, "exp_avg_sq_row", torch.float32, shape[1:-1])
        if len(shape) == 2:
            self._state.add_replicated(param, "exp_avg_sq_col", shape[1:])
        else:
            self._state.add_rows(param, "exp_avg_sq_col", torch.float32, shape[1:-2] + shape[-1:])

    def _step(self, jobs: Sequence[Job], step: Step) -> None:
        count_step([self._state[job.name, "step"].data for job in jobs], step.skip)
        vectors = [job for job in jobs if len(job.param.shape) < 2]
        running = [self._factored(job, step) for job in jobs if len(job.param.shape) >= 2]
        if vectors:
            running.append(self._vectors(vectors, step))
        sums = [each for passes in running for each in next(passes)]
        if self._process_group is not None:
            flat = [each.view(-1) for each in sums]
            packed = torch.cat(flat)
            dist.all_reduce(packed, group=self._process_group)
            foreach_copy_(flat, packed.split([len(each) for each in flat]))
        for passes in running:
            next(passes, None)

    def _vectors(self, jobs: Sequence[Job], step: Step) -> Passes:
        directions, sizes = [], []
        for job in jobs:
            mean, count = (self._state[job.name, key].data for key in ("exp_avg_sq", "step"))
            elements = math.prod(job.param.shape)
            direction, mean_square = kernels.adafactor_vector(
                job.grad, mean, count, step.divisor, step.skip, elements
            )
            directions.append(direction)
            sizes.append(mean_square)
        yield sizes
        # Each update is divided by its RMS, where that exceeds 1.
        foreach_clamp_min_(sizes, 1.0)
        foreach_sqrt_(sizes)
        for job, direction, divisor in zip(jobs, directions, sizes, strict=True):
            descend(job, step, direction, divisor)

    def _factored(self, job: Job, step: Step) -> Passes:
        """A matrix's sums down its rows cross ranks. Of a stack, only the update's size does."""
        shape, weight, grad = job.param.shape, job.param.data, job.grad
        keys = "exp_avg_sq_row", "exp_avg_sq_col", "step"
        rows, columns, count = (self._state[job.name, key].data for key in keys)
        if len(shape) > 3:
            weight, grad = weight.flatten(0, -3), grad.flatten(0, -3)
            rows, columns = rows.flatten(0, -2), columns.flatten(0, -2)
        flags = step.divisor, step.skip
        sums = kernels.adafactor_measure(grad, rows, count, *flags)
        if len(shape) == 2:
            yield sums
        scale, mean_square = kernels.adafactor_columns(
            columns, *sums, count, step.skip, shape[-2], math.prod(shape)
        )
        del sums
        if len(shape) > 2:
            yield [mean_square]
        rounding, settings = step.rounding(job.param), [job.lr, job.weight_decay]
        kernels.adafactor_apply(weight, grad, rows, scale, mean_square, *flags, *rounding, settings)
