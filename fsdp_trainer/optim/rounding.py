"""Stochastic rounding from fp32 to bf16, with no random numbers drawn per element.

Adding 16 uniform bits below bf16's last place and cutting them off rounds away from zero with
exactly the right probability. The bits come from one shuffled table, laid cyclically over the
whole tensor from an offset that is hashed anew for each tensor and step. So each element sees
independent, uniform noise over the steps, and the same noise on whichever rank holds it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fsdp_trainer.tensors import derive_seed

PERIOD = (1 << 16) + 1
"""Prime, so that the elements that share their noise do not line up in a column."""


class Rounder:
    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        generator = torch.Generator().manual_seed(derive_seed(seed, "rounding"))
        table = torch.randperm(PERIOD, generator=generator, dtype=torch.int32, device="cpu")
        # Every 16-bit value once, and the middle one in the spare place.
        table = torch.where(table == PERIOD - 1, 1 << 15, table)
        self._table = table.repeat(2).to(device)

    def round(self, values: Tensor, out: Tensor, name: str, step: int, position: int) -> None:
        """Write fp32 `values`, which begin at `position` in the tensor `name`, to bf16 `out`.

        `values` is overwritten. Whatever bf16 can hold exactly comes through unchanged.
        """
        offset = (derive_seed(self._seed, name, step) + position) % PERIOD
        noise = self._table[offset : offset + PERIOD]
        bits = values.view(-1).view(torch.int32)
        cycles, rest = divmod(len(bits), PERIOD)
        if cycles:
            bits[: cycles * PERIOD].view(cycles, PERIOD).add_(noise)
        bits[cycles * PERIOD :].add_(noise[:rest])
        bits.bitwise_and_(-(1 << 16))
        out.copy_(values)
