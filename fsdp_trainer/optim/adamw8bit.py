"""AdamW with 8-bit moments. Blocks never cross a row, so the state is the same on any layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fsdp_trainer.contracts import ParamGroup, Shape, Shard
from fsdp_trainer.kernels.updates.adamw8bit import LARGEST_BLOCK, adamw8bit_update, code_tables
from fsdp_trainer.optim.adamw import MOMENTS, AdamW
from fsdp_trainer.optim.base import Job, Step

SMALLEST_TENSOR = 4096
BLOCK_SIZES = range(LARGEST_BLOCK, 31, -1)


def block_size(shape: Shape) -> int | None:
    """Returns the largest that divides a row, or None if the moments stay in fp32."""
    if math.prod(shape) < SMALLEST_TENSOR:
        return None
    return next((size for size in BLOCK_SIZES if math.prod(shape[1:]) % size == 0), None)


class AdamW8bit(AdamW):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._tables = list(code_tables(self._noise))

    def _allocate(self, param: Shard, group: ParamGroup) -> None:
        block = block_size(param.shape)
        for key in MOMENTS:
            if block is None:
                self._state.add_rows(param, key, torch.float32)
            else:
                blocks = (math.prod(param.shape[1:]) // block,)
                self._state.add_rows(param, f"{key}_codes", torch.uint8)
                self._state.add_rows(param, f"{key}_scales", torch.float32, blocks)
        self._state.add_replicated(param, "step")

    def _step_counted(self, jobs: Sequence[Job], step: Step) -> None:
        plain = []
        for job in jobs:
            block = block_size(job.param.shape)
            if block is None:
                plain.append(job)
                continue
            adamw8bit_update(
                job.param.data.view(-1, block),
                [self._state[job.name, f"{key}_codes"].data.view(-1, block) for key in MOMENTS],
                [self._state[job.name, f"{key}_scales"].data.view(-1) for key in MOMENTS],
                job.grad.view(-1, block),
                self._tables,
                self._state[job.name, "step"].data,
                step.divisor,
                step.skip,
                *step.rounding(job.param),
                self._settings(job),
            )
        super()._step_counted(plain, step)
