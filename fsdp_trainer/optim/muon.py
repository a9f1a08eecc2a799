"""Muon for the blocks' matrices, as `torch.optim.Muon` defines it, and AdamW for the rest.

Momentum and the weight update stay on the shards. Only the orthogonalisation needs a whole
matrix: the ranks take one each per round, by an all-to-all there and another back, so nobody
holds more than a few matrices. The experts of a stack are whole where they lie. Replicas take
turns in the same way, and broadcast their results.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fsdp_trainer import hardware
from fsdp_trainer.contracts import ParamGroup, Shape, Shard
from fsdp_trainer.optim.adamw import AdamW
from fsdp_trainer.optim.base import Job, Step
from fsdp_trainer.optim.pieces import Piece, row_size, split
from fsdp_trainer.optim.sgd import descend

COEFFICIENTS = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
EPS = 1e-7


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz on one matrix or a batch of them, in their own type."""
    a, b, c = COEFFICIENTS
    add_product = torch.addmm if matrices.ndim == 2 else torch.baddbmm
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp_(min=EPS)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).contiguous()


class Muon(AdamW):
    def _allocate(self, param: Shard, group: ParamGroup) -> None:
        if group.block_matrices:
            self._state.add_rows(param, "momentum_buffer")
        else:
            super()._allocate(param, group)

    def _step(self, jobs: Sequence[Job], step: Step) -> None:
        # Emulated bf16 products are many times slower than fp32 ones.
        dtype = torch.bfloat16 if hardware.has_bf16(self._device) else torch.float32
        if self._process_group is None:
            team, share = self._replicas, _share_among_replicas
        else:
            team, share = self._process_group, _share_among_shards
        others, shared = [], []
        for job in jobs:
            if not self._groups[self._group_of[job.name]].block_matrices:
                others.append(job)
                continue
            self._look_ahead(job, step)
            if not job.lr:
                continue
            stack = len(job.param.shape) > 2
            if team is not None and not (stack and team is self._process_group):
                shared.append(job)
            elif stack:
                for piece in split(job.grad, step.scratch, row_size(job.param)):
                    experts = piece.of(job.grad).view(-1, *job.param.shape[-2:])
                    _apply(job, step, piece, orthogonalise(experts.to(dtype)).view(-1))
            else:
                _apply_all(job, step, orthogonalise(job.grad.to(dtype)))
        if team is not None:
            # A round lasts as long as its largest matrix, so like goes with like.
            shared.sort(key=lambda job: math.prod(job.param.shape) * min(job.param.shape[-2:]))
            for at in range(0, len(shared), team.size()):
                share(shared[at : at + team.size()], step, dtype, team)
        if others:
            super()._step(others, step)

    def _look_ahead(self, job: Job, step: Step) -> None:
        """Update the momentum, and turn the gradient into Nesterov's direction."""
        momentum = self._config.effective_momentum
        shard = self._state[job.name, "momentum_buffer"]
        for piece in split(job.grad, step.scratch):
            grad = piece.load(job.grad, "grad").div_(step.divisor)
            kept = piece.load(shard.data, "momentum")
            moved = torch.lerp(kept, grad, 1 - momentum, out=piece.buffer("moved"))
            piece.of(job.grad).copy_(grad.lerp_(moved, momentum))
            step.store(piece, torch.where(step.skip, kept, moved, out=kept), shard)


def _share_among_replicas(
    jobs: Sequence[Job], step: Step, dtype: torch.dtype, group: ProcessGroup
) -> None:
    """Rank i orthogonalises the matrix or stack of `jobs[i]`, and sends it to the others."""
    directions = [
        orthogonalise((job.grad if job.grad.ndim == 2 else job.grad.flatten(0, -3)).to(dtype))
        if rank == group.rank()
        else torch.empty_like(job.grad, dtype=dtype)
        for rank, job in enumerate(jobs)
    ]
    for rank, (job, direction) in enumerate(zip(jobs, directions, strict=True)):
        dist.broadcast(direction.view(-1), group=group, group_src=rank)
        _apply_all(job, step, direction)


def _share_among_shards(
    jobs: Sequence[Job], step: Step, dtype: torch.dtype, group: ProcessGroup
) -> None:
    """Rank i orthogonalises the matrix of `jobs[i]`, if there is one."""
    ranks, rank = group.size(), group.rank()
    held = [job.grad.numel() for job in jobs] + [0] * (ranks - len(jobs))
    shape = jobs[rank].param.shape if rank < len(jobs) else (0, 0)
    owned = _shard_sizes(shape, ranks)
    parts = torch.cat([job.grad.view(-1).to(dtype) for job in jobs])
    whole = parts.new_empty(sum(owned))
    dist.all_to_all_single(whole, parts, owned, held, group=group)
    if rank < len(jobs):
        whole = orthogonalise(whole.view(shape)).view(-1)
    dist.all_to_all_single(parts, whole, held, owned, group=group)
    for job, direction in zip(jobs, parts.split(held), strict=False):
        _apply_all(job, step, direction)


def _shard_sizes(shape: Shape, ranks: int) -> list[int]:
    """The elements on each rank, when rows are cut as `torch.chunk` cuts them."""
    rows, width = shape
    most = -(-rows // ranks)
    return [max(0, min(most, rows - rank * most)) * width for rank in range(ranks)]


def _apply_all(job: Job, step: Step, direction: Tensor) -> None:
    for piece in split(direction, step.scratch):
        _apply(job, step, piece, piece.of(direction))


def _apply(job: Job, step: Step, piece: Piece, direction: Tensor) -> None:
    rows, columns = job.param.shape[-2:]
    scale = math.sqrt(max(1, rows / columns))
    descend(job, step, piece, piece.buffer("grad").copy_(direction).mul_(scale))
