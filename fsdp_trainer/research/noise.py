"""Computes on the device random numbers that are a function of a seed and a position.

torch's generators give other numbers on other devices, and even on other models of one card, and
cannot start in the middle. This is SplitMix64, whose n-th word is a hash of n, followed by a
look-up in a table. Integer arithmetic is the same everywhere, so any rank can draw any range.
"""

from __future__ import annotations

import torch
from torch import Tensor

# SplitMix64's constants as signed integers, since torch multiplies those and lets them wrap.
_INCREMENT = 0x9E3779B97F4A7C15 - (1 << 64)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))


def _fold(x: Tensor, shift: int) -> Tensor:
    # The mask turns torch's arithmetic shift into a logical one.
    return x.bitwise_xor_((x >> shift).bitwise_and_((1 << (64 - shift)) - 1))


def splitmix64(seed: int, positions: Tensor) -> Tensor:
    x = (positions + 1).mul_(_INCREMENT).add_(seed)
    for shift, factor in _ROUNDS:
        _fold(x, shift).mul_(factor)
    return _fold(x, 31)


class Noise:
    """Each 16 bits of a word pick one of the table's 65,536 rows."""

    def __init__(self, table: Tensor) -> None:
        self._table = table
        self._copies: dict[torch.device, Tensor] = {}
        self.per_word = 4 * table[0].numel()

    def table(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = self._table.to(device, non_blocking=True)
        return self._copies[device]

    def words(self, seed: int, positions: Tensor) -> Tensor:
        """Returns fp32 [..., n * per_word] for the int64 word positions [..., n]."""
        rows = splitmix64(seed, positions).flatten().view(torch.int16).int().add_(1 << 15)
        return self.table(positions.device).index_select(0, rows).view(*positions.shape[:-1], -1)

    def between(self, seed: int, start: int, stop: int, device: torch.device) -> Tensor:
        """Returns elements `start` to `stop` of the seed's endless stream."""
        first, skip = divmod(start, self.per_word)
        positions = torch.arange(first, -(-stop // self.per_word), device=device)
        return self.words(seed, positions)[skip : skip + stop - start]


def normal_table() -> Tensor:
    """Returns evenly spaced quantiles of the standard normal distribution."""
    levels = torch.arange(1 << 16, dtype=torch.float64, device="cpu")
    quantiles: Tensor = torch.special.ndtri((levels + 0.5) / (1 << 16))
    return quantiles.float()


def sign_table() -> Tensor:
    """Returns every row of 16 signs."""
    bits = torch.arange(1 << 16, device="cpu")[:, None] >> torch.arange(16, device="cpu")
    return (bits & 1).float() * 2 - 1
