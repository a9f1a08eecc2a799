"""What the optimizers share: state as named shards, and one call's rates and flags."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import ParamGroup, Shape, Shard, StepPlan
from fsdp_trainer.kernels.transfer import fetched, transfer
from fsdp_trainer.kernels.updates.rounding import noise_offset, noise_table
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.private.torch import foreach_add_

_VISITING = 1 << 27
"""Offloaded weights that a rank updates on its GPU at a time, unless one tensor has more."""


class State:
    """Zeroed tensors named `<parameter>/<key>`, in shapes that do not depend on the layout."""

    def __init__(self, device: torch.device | None = None) -> None:
        """With a `device`, they lie in pinned host memory between their visits to it."""
        self._shards: dict[tuple[str, str], Shard] = {}
        self._device = device

    def __getitem__(self, name_and_key: tuple[str, str]) -> Shard:
        return self._shards[name_and_key]

    def shards(self) -> list[Shard]:
        return list(self._shards.values())

    def _zeros(self, param: Shard, shape: Shape, dtype: torch.dtype) -> Tensor:
        if self._device is None:
            return param.data.new_zeros(shape, dtype=dtype)
        return hardware.pinned_zeros(shape, dtype, self._device)

    @contextmanager
    def on_device(self, names: Collection[str]) -> Iterator[None]:
        """Inside, these parameters' state is on the device, and no other can be read."""
        stored, device = self._shards, self._device
        if device is None:
            yield
            return
        self._shards = {
            key: replace(shard, data=fetched(shard.data, device))
            for key, shard in stored.items()
            if key[0] in names
        }
        try:
            yield
            for key, shard in self._shards.items():
                transfer(stored[key].data, shard.data)
        finally:
            self._shards = stored

    def add_rows(
        self, param: Shard, key: str, dtype: torch.dtype | None = None, row: Shape | None = None
    ) -> None:
        """Adds one `row`, by default like the parameter's, for each that this rank holds."""
        row = param.shape[1:] if row is None else row
        data = self._zeros(param, (*param.data.shape[:1], *row), dtype or param.data.dtype)
        start = param.start // math.prod(param.shape[1:]) * math.prod(row)
        shard = Shard(f"{param.name}/{key}", (*param.shape[:1], *row), start, data)
        self._shards[param.name, key] = shard

    def add_replicated(self, param: Shard, key: str, shape: Shape = ()) -> None:
        """Adds an fp32 tensor, whole even on a rank that holds none of the parameter."""
        data = self._zeros(param, shape, torch.float32)
        self._shards[param.name, key] = Shard(f"{param.name}/{key}", shape, 0, data)


@dataclass(frozen=True)
class Job:
    """One parameter's part in an update."""

    param: Shard
    grad: Tensor
    lr: float
    weight_decay: float

    @property
    def name(self) -> str:
        return self.param.name

    @property
    def fp32(self) -> bool:
        """Tells whether torch's multi-tensor kernels take the weight and its gradient."""
        return self.param.data.dtype == self.grad.dtype == torch.float32


@dataclass(frozen=True)
class Step:
    """What all weights share in one call of `update`."""

    number: int
    divisor: Tensor
    skip: Tensor
    seed: int
    noise: Tensor

    def rounding(self, *shards: Shard) -> tuple[Tensor, list[int]]:
        """Returns a kernel's `noise` and `offsets`, for these shards."""
        return self.noise, [noise_offset(self.seed, s.name, self.number, s.start) for s in shards]


def count_step(counters: Sequence[Tensor], skip: Tensor) -> None:
    """Adds one to each, unless the step is skipped."""
    foreach_add_(list(counters), [1 - skip.float()] * len(counters))


class ShardOptimizer:
    """The `Optimizer` contract, less the arithmetic."""

    def __init__(
        self,
        config: OptimConfig,
        groups: Sequence[ParamGroup],
        params: Mapping[str, Shard],
        seed: int,
        group: ProcessGroup | None,
        replicas: ProcessGroup | None,
        device: torch.device | None = None,
    ) -> None:
        self._config = config
        self._groups = groups
        self._params = params
        self._process_group = group
        self._replicas = replicas
        self._group_of = {name: at for at, each in enumerate(groups) for name in each.names}
        self._state, self._offloaded = State(device), device is not None
        for name, at in self._group_of.items():
            if params[name].data.dtype not in (torch.float32, torch.bfloat16):
                raise TypeError(f"{name} is {params[name].data.dtype}, not fp32 or bf16")
            self._allocate(params[name], groups[at])
        self._device = device or next(iter(params.values())).data.device
        self._seed, self._noise = seed, noise_table(seed, self._device)

    def _allocate(self, param: Shard, group: ParamGroup) -> None:
        raise NotImplementedError

    def _step(self, jobs: Sequence[Job], step: Step) -> None:
        raise NotImplementedError

    def state(self) -> list[Shard]:
        return self._state.shards()

    @torch.no_grad()
    def update(
        self, grads: Mapping[str, Tensor], plan: StepPlan, divisor: Tensor, skip: Tensor
    ) -> None:
        jobs = []
        for name, grad in grads.items():
            at = self._group_of[name]
            lr, decay = float(plan.rates[at]), float(self._groups[at].weight_decay)
            jobs.append(Job(self._params[name], grad.contiguous(), lr, decay))
        step = Step(plan.step, divisor, skip, self._seed, self._noise)
        # A step inside the backward pass may find autocast still on.
        with torch.autocast(self._device.type, enabled=False):
            if self._offloaded:
                for visit in self._visits(jobs):
                    self._step_offloaded(visit, step)
            elif jobs:
                self._step(jobs, step)

    def _visits(self, jobs: Sequence[Job]) -> list[list[Job]]:
        """Groups them by whole shapes, so that all ranks make the same calls."""
        limit = _VISITING * (self._process_group.size() if self._process_group else 1)
        visits: list[list[Job]] = []
        room = -1
        for job in jobs:
            if (size := math.prod(job.param.shape)) > room:
                visits.append([])
                room = limit
            visits[-1].append(job)
            room -= size
        return visits

    def _step_offloaded(self, jobs: Sequence[Job], step: Step) -> None:
        moved = [
            replace(
                job,
                param=replace(job.param, data=fetched(job.param.data, self._device)),
                grad=job.grad if self._config.in_backward else fetched(job.grad, self._device),
            )
            for job in jobs
        ]
        with self._state.on_device({job.name for job in jobs}):
            self._step(moved, step)
        for job, updated in zip(jobs, moved, strict=True):
            if job.lr:
                transfer(job.param.data, updated.param.data)


def fp32_batches(jobs: Iterable[Job]) -> list[list[Job]]:
    """Puts the fp32 jobs that hold anything in lists that one multi-tensor kernel can take."""
    batches: dict[tuple[float, float], list[Job]] = {}
    for job in jobs:
        if job.fp32 and job.grad.numel():
            batches.setdefault((job.lr, job.weight_decay), []).append(job)
    return list(batches.values())
