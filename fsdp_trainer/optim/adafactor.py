"""Adafactor as `transformers.Adafactor(scale_parameter=False, relative_step=False)` defines it.

With row and column statistics R and C, the update is U = g * sqrt(mean(R) / (R_i * C_j)), scaled
down to an RMS of at most 1. Its squared norm is mean(R) * sum_j (sum_i g_ij² / R_i) / C_j, and a
row's R_i needs that row alone. So one pass over the gradient and one all-reduce for the whole
model give every statistic, and a second pass applies U, which never exists in full.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_trainer.contracts import ParamGroup, Shard
from fsdp_trainer.optim.base import Job, ShardOptimizer, Step
from fsdp_trainer.optim.pieces import Piece, row_size, split
from fsdp_trainer.optim.sgd import descend

EPS = 1e-30
DECAY_RATE = -0.8

Passes = Generator[Tensor, None, None]
"""Yields a 1-D tensor after its first pass, and resumes once that is summed over ranks."""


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
        counters = [self._state[job.name, "step"].data for job in jobs]
        step.count(counters)
        # The weight of this step's squares in each running mean: 1 on the first step.
        shares = torch.stack(counters).pow_(DECAY_RATE).unbind()
        kinds = {0: self._vector, 1: self._vector, 2: self._matrix}
        running = [
            kinds.get(len(job.param.shape), self._stack)(job, step, share)
            for job, share in zip(jobs, shares, strict=True)
        ]
        sums = [next(passes) for passes in running]
        if self._process_group is not None:
            packed = torch.cat(sums)
            dist.all_reduce(packed, group=self._process_group)
            torch._foreach_copy_(sums, packed.split([len(each) for each in sums]))
        for passes in running:
            next(passes, None)

    def _vector(self, job: Job, step: Step, share: Tensor) -> Passes:
        mean = self._state[job.name, "exp_avg_sq"].data
        grad = job.grad.float() / step.divisor
        _blend(mean, grad.square(), share, step)
        direction = grad.mul_(mean.rsqrt())
        norm = direction.square().sum().view(1)
        yield norm
        direction = direction.view(-1) * _clip(norm, job)
        for piece in split(direction, step.scratch):
            descend(job, step, piece, piece.of(direction))

    def _matrix(self, job: Job, step: Step, share: Tensor) -> Passes:
        """Its rows are sharded, so sums down the columns cross ranks."""
        height, width = job.param.shape
        rows = self._state[job.name, "exp_avg_sq_row"].data
        columns = self._state[job.name, "exp_avg_sq_col"].data
        sums = rows.new_zeros(2 * width + 1)
        by_column, row_total = sums[:-1].view(2, width), sums[-1]
        for piece in split(job.grad, step.scratch, width):
            by_column += _measure(job, step, piece, rows[piece.units(width)], share)
        row_total.copy_(rows.sum())
        yield sums
        _blend(columns, by_column[0] / height, share, step)
        row_mean = row_total / height
        norm = (by_column[1] * row_mean / columns).sum()
        row_scale = (rows / row_mean).rsqrt_().mul_(_clip(norm, job) / step.divisor)
        column_scale = columns.rsqrt()
        for piece in split(job.grad, step.scratch, width):
            _apply(job, step, piece, row_scale[piece.units(width)], column_scale)

    def _stack(self, job: Job, step: Step, share: Tensor) -> Passes:
        """Each matrix lies on one rank, so only the update's norm crosses ranks."""
        height, unit = job.param.shape[-2], row_size(job.param)
        rows = self._state[job.name, "exp_avg_sq_row"].data
        columns = self._state[job.name, "exp_avg_sq_col"].data
        weighted = torch.empty_like(columns)
        for piece in split(job.grad, step.scratch, unit):
            at = piece.units(unit)
            squares, weighted[at] = _measure(job, step, piece, rows[at], share).unbind(-2)
            _blend(columns[at], squares / height, share, step)
        norm = weighted.mul_(rows.mean(-1, keepdim=True)).div_(columns).sum().view(1)
        del weighted
        yield norm
        row_scale = (rows / rows.mean(-1, keepdim=True)).rsqrt_()
        row_scale.mul_(_clip(norm, job) / step.divisor)
        column_scale = columns.rsqrt()
        for piece in split(job.grad, step.scratch, unit):
            at = piece.units(unit)
            _apply(job, step, piece, row_scale[at], column_scale[at])


def _blend(mean: Tensor, squares: Tensor, share: Tensor, step: Step) -> None:
    torch.where(step.skip, mean, mean.lerp(squares + EPS, share), out=mean)


def _measure(job: Job, step: Step, piece: Piece, rows: Tensor, share: Tensor) -> Tensor:
    """Update the piece's R, and return the column sums of g² and of g² / R as [..., 2, width]."""
    squares = torch.div(piece.load(job.grad, "grad"), step.divisor, out=piece.buffer("grad"))
    squares = squares.mul_(squares).view(*rows.shape, -1)
    _blend(rows, squares.mean(-1), share, step)
    return torch.stack([torch.ones_like(rows), rows.reciprocal()], -2) @ squares


def _clip(squared_norm: Tensor, job: Job) -> Tensor:
    """The factor that brings the whole update's RMS down to 1."""
    return (squared_norm / math.prod(job.param.shape)).clamp_(min=1.0).rsqrt_()


def _apply(job: Job, step: Step, piece: Piece, row_scale: Tensor, column_scale: Tensor) -> None:
    direction = piece.load(job.grad, "grad").view(*row_scale.shape, -1)
    direction.mul_(column_scale.unsqueeze(-2)).mul_(row_scale.unsqueeze(-1))
    descend(job, step, piece, direction)
