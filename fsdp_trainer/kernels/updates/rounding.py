"""Stochastic rounding from fp32 to bf16, with no random numbers drawn per element.

Adding 16 uniform bits below bf16's last place and cutting them off rounds away from zero with
exactly the right probability. The bits come from one shuffled table, laid cyclically over the
whole tensor from an offset that is hashed anew for each tensor and step. So each element sees
independent, uniform noise over the steps, and the same noise on whichever rank holds it.
Whatever bf16 holds exactly comes through unchanged.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fsdp_trainer.tensors import derive_seed

PERIOD = (1 << 16) + 1
"""Prime, so that the elements that share their noise do not line up in a column."""


def noise_table(seed: int, device: torch.device) -> Tensor:
    """Two periods, so that a whole one can be read from any offset."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "rounding"))
    table = torch.randperm(PERIOD, generator=generator, dtype=torch.int32, device="cpu")
    # Every 16-bit value once, and the middle one in the spare place.
    return torch.where(table == PERIOD - 1, 1 << 15, table).repeat(2).to(device)


def noise_offset(seed: int, name: str, step: int, position: int) -> int:
    """For the element at `position` of a whole tensor. Never 0 or 1, which torch recompiles for."""
    return PERIOD + (derive_seed(seed, name, step) + position) % PERIOD


def round_into(out: Tensor, values: Tensor, noise: Tensor, offset: int) -> None:
    """The plain form, for flat tensors. It overwrites the fp32 `values`."""
    noise = noise[offset % PERIOD :][:PERIOD]
    bits = values.view(torch.int32)
    cycles, rest = divmod(len(bits), PERIOD)
    if cycles:
        bits[: cycles * PERIOD].view(cycles, PERIOD).add_(noise)
    bits[cycles * PERIOD :].add_(noise[:rest])
    bits.bitwise_and_(-(1 << 16))
    out.copy_(values)


def store(out: Tensor, values: Tensor, skip: Tensor, noise: Tensor, offset: int) -> None:
    """The form to compile: write fp32 `values` unless skipping, rounded if `out` is bf16."""
    if out.dtype != torch.float32:
        places = torch.arange(out.numel(), device=out.device).view(out.shape)
        bits = values.view(torch.int32) + noise[(places + offset) % PERIOD]
        values = (bits & -(1 << 16)).view(torch.float32)
    out.copy_(torch.where(skip, out, values))
