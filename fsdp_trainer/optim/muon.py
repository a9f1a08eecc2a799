"""Muon for the blocks' matrices, as `torch.optim.Muon` defines it, and AdamW for the rest.

Momentum and the weight update stay on the shards. Only the orthogonalisation needs a whole
matrix: the ranks take one each per round, by an all-to-all there and another back, so nobody
holds more than a few matrices. The experts of a stack are whole where they lie, and so are most
matrices under ZeRO-1 and 2. Replicas take turns in the same way, and broadcast their results.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fsdp_trainer.contracts import ParamGroup, Shard
from fsdp_trainer.kernels.updates.muon import muon_momentum, orthogonalise
from fsdp_trainer.optim.adamw import AdamW
from fsdp_trainer.optim.base import Job, Step
from fsdp_trainer.optim.sgd import descend
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.device_spec import spec

STACK_ELEMENTS = 1 << 22
"""Experts are orthogonalised in batches of about this size, which bounds the memory."""
FIRST_MOMENTUM = 0.8


class Muon(AdamW):
    def _allocate(self, param: Shard, group: ParamGroup) -> None:
        if group.block_matrices:
            self._state.add_rows(param, "momentum_buffer")
        else:
            super()._allocate(param, group)

    def _momentum(self, step: int) -> float:
        """Early gradients go stale within a few steps, so the average starts short."""
        last, warmup = self._config.effective_momentum, self._config.momentum_warmup
        if step >= warmup:
            return last
        return last - max(0.0, last - FIRST_MOMENTUM) * (1 - step / warmup)

    def _step(self, jobs: Sequence[Job], step: Step) -> None:
        # Emulated bf16 products are many times slower than fp32 ones.
        narrow = spec(self._device).bf16 or hardware.has_bf16(self._device)
        dtype = torch.bfloat16 if narrow else torch.float32
        if self._process_group is None:
            team, share = self._replicas, _share_among_replicas
        else:
            team, share = self._process_group, _share_among_shards
        momentum = self._momentum(step.number)
        settings = [momentum, 1 - momentum]
        others, shared = [], []
        for job in jobs:
            if not self._groups[self._group_of[job.name]].block_matrices:
                others.append(job)
                continue
            buffer = self._state[job.name, "momentum_buffer"]
            flat = buffer.data.view(-1), job.grad.view(-1)
            muon_momentum(*flat, step.divisor, step.skip, *step.rounding(buffer), settings)
            if not job.lr:
                continue
            stack = len(job.param.shape) > 2
            in_place = stack or math.prod(job.param.shape) in job.param.sizes
            if team is not None and not (in_place and team is self._process_group):
                shared.append(job)
            elif len(job.grad):
                for part in _batches(job) if stack else [job]:
                    _apply(part, step, orthogonalise(_direction(part, dtype)))
        if team is not None:
            # A round lasts as long as its largest matrix, so like goes with like.
            shared.sort(key=lambda job: math.prod(job.param.shape) * min(job.param.shape[-2:]))
            for at in range(0, len(shared), team.size()):
                share(shared[at : at + team.size()], step, dtype, team)
        if others:
            super()._step(others, step)


def _batches(job: Job) -> list[Job]:
    """Yields a stack's rows, a few at a time."""
    param, row = job.param, math.prod(job.param.shape[1:])
    rows = max(1, STACK_ELEMENTS // row)
    return [
        replace(
            job,
            param=replace(param, start=param.start + at * row, data=param.data[at : at + rows]),
            grad=job.grad[at : at + rows],
        )
        for at in range(0, len(job.grad), rows)
    ]


def _direction(job: Job, dtype: torch.dtype) -> Tensor:
    """Nesterov's direction, which has replaced the gradient, as a matrix or a batch of them.

    It has the weight's precision, whichever type the gradient came in and the iteration runs in.
    """
    direction = job.grad.to(job.param.data.dtype).to(dtype)
    return direction if direction.ndim == 2 else direction.flatten(0, -3)


def _share_among_replicas(
    jobs: Sequence[Job], step: Step, dtype: torch.dtype, group: ProcessGroup
) -> None:
    """Rank i orthogonalises the matrix or stack of `jobs[i]`, and sends it to the others."""
    directions = [
        orthogonalise(_direction(job, dtype))
        if rank == group.rank()
        else torch.empty_like(job.grad, dtype=dtype)
        for rank, job in enumerate(jobs)
    ]
    for rank, (job, direction) in enumerate(zip(jobs, directions, strict=True)):
        dist.broadcast(direction.view(-1), group=group, group_src=rank)
        _apply(job, step, direction)


def _share_among_shards(
    jobs: Sequence[Job], step: Step, dtype: torch.dtype, group: ProcessGroup
) -> None:
    """Rank i orthogonalises the matrix of `jobs[i]`, if there is one."""
    ranks, rank = group.size(), group.rank()
    held = [job.grad.numel() for job in jobs] + [0] * (ranks - len(jobs))
    owned = _shard_sizes(jobs[rank].param, ranks) if rank < len(jobs) else [0] * ranks
    parts = torch.cat([_direction(job, dtype).view(-1) for job in jobs])
    whole = parts.new_empty(sum(owned))
    dist.all_to_all_single(whole, parts, owned, held, group=group)
    if rank < len(jobs):
        whole = orthogonalise(whole.view(jobs[rank].param.shape)).view(-1)
    dist.all_to_all_single(parts, whole, held, owned, group=group)
    for job, direction in zip(jobs, parts.split(held), strict=False):
        _apply(job, step, direction)


def _shard_sizes(param: Shard, ranks: int) -> list[int]:
    """Counts a matrix's elements on each rank."""
    if param.sizes:
        return list(param.sizes)
    rows, width = param.shape
    most = -(-rows // ranks)
    return [max(0, min(most, rows - rank * most)) * width for rank in range(ranks)]


def _apply(job: Job, step: Step, direction: Tensor) -> None:
    rows, columns = job.param.shape[-2:]
    descend(job, step, direction, torch.full_like(step.divisor, max(1, rows / columns) ** -0.5))
