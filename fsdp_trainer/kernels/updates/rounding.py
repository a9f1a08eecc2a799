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
    """Holds two periods, so that a whole one can be read from any offset."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "rounding"))
    table = torch.randperm(PERIOD, generator=generator, dtype=torch.int32, device="cpu")
    # Every 16-bit value once, and the middle one in the spare place.
    return torch.where(table == PERIOD - 1, 1 << 15, table).repeat(2).to(device)


def noise_offset(seed: int, name: str, step: int, position: int) -> int:
    """Returns a whole tensor's offset at `position`: never 0 or 1, which torch recompiles for."""
    return PERIOD + (derive_seed(seed, name, step) + position) % PERIOD


def _noise_for(out: Tensor, noise: Tensor, offset: int) -> Tensor:
    size = out.numel()
    if torch.compiler.is_compiling():
        return noise[(torch.arange(size, device=out.device).view(out.shape) + offset) % PERIOD]
    # The same numbers. Uncompiled, the index would cost more than the whole update.
    period = noise[offset % PERIOD :][:PERIOD]
    return torch.cat([*[period] * (size // PERIOD), period[: size % PERIOD]]).view(out.shape)


def store(out: Tensor, values: Tensor, skip: Tensor, noise: Tensor, offset: int) -> None:
    """Writes fp32 `values` unless skipping, rounded if `out` is bf16."""
    if out.dtype != torch.float32:
        bits = values.view(torch.int32) + _noise_for(out, noise, offset)
        values = bits.bitwise_and_(-(1 << 16)).view(torch.float32)
    out.copy_(torch.where(skip, out, values.to(out.dtype)))
