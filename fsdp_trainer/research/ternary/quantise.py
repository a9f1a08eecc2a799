"""Quantises weights and activations. Exports carry this file, so it needs only torch."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FLOOR = 1e-5


def ternarise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 codes in -1, 0, 1, and their fp32 scale gamma."""
    # Summed in fp64 so that gamma, and with it each code, does not depend on the order of the sum.
    gamma = (weight.abs().sum(dtype=torch.float64) / weight.numel()).float().clamp(min=FLOOR)
    return (weight.float() / gamma).round_().clamp_(-1, 1).to(torch.int8), gamma


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 8, 2, dtype=torch.uint8, device=device)


def to_bytes(codes: Tensor) -> Tensor:
    """Returns each code plus one, four to a byte, lowest bits first."""
    digits = F.pad(codes.flatten() + 1, (0, -codes.numel() % 4)).to(torch.uint8).view(-1, 4)
    return (digits << _shifts(codes.device)).sum(1, dtype=torch.uint8)


def from_bytes(data: Tensor, count: int) -> Tensor:
    return ((data[:, None] >> _shifts(data.device)).flatten()[:count] & 3).to(torch.int8) - 1


class _EightBits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        # Two reductions allocate nothing, where abs() would copy the input.
        peak = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))
        scale = 127 / peak.float().clamp(min=FLOOR)
        return x.to(torch.float32, copy=True).mul_(scale).round_().div_(scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def eight_bits(x: Tensor) -> Tensor:
    """Rounds each token to 255 levels that span its largest magnitude."""
    out: Tensor = _EightBits.apply(x)
    return out
