"""Gives a linear layer ternary weights and 8-bit inputs. Gradients pass straight through both.

A layer multiplies by int8 codes that were made earlier, and reads its real weight only to hand it
a gradient. The codes are widened for each product and never kept wide, since 16-bit copies that
wait for the backward pass would add up to the whole model on every rank.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.models.common.layers import RMSNorm
from fsdp_trainer.research.ternary.quantise import eight_bits, ternarise
from fsdp_trainer.tensors import compute_dtype


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, codes: Tensor, gamma: Tensor) -> Tensor:
        ctx.save_for_backward(x, codes, gamma)
        # Transposed first, or the compiler finds the same expression below and keeps the result.
        return x @ codes.T.to(x.dtype).mul_(gamma.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, codes, gamma = ctx.saved_tensors
        d_x = d_weight = None
        if ctx.needs_input_grad[0]:
            d_x = grad @ codes.to(x.dtype).mul_(gamma.to(x.dtype))
        if ctx.needs_input_grad[1]:
            d_weight = grad.flatten(0, -2).T @ x.flatten(0, -2)
        return d_x, d_weight, None, None


class BitLinear(nn.Module):
    # Plain attributes, because backends broadcast and cast buffers.
    codes: Tensor
    gamma: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.rounds_input = True

    def quantise(self) -> None:
        """Makes the codes. The weight must be whole."""
        # Codes made during an evaluation also serve the next training step.
        with torch.inference_mode(False), torch.no_grad():
            # Sharded backends show only 16-bit weights; rounding here gives all the same codes.
            self.codes, self.gamma = ternarise(self.weight.to(compute_dtype(self.weight)))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(compute_dtype(self.weight))
        out: Tensor = _Product.apply(
            eight_bits(x) if self.rounds_input else x, self.weight, self.codes, self.gamma
        )
        return out


class BitNorm(RMSNorm):
    """Rounds its output to 8 bits, once for all the projections that read it."""

    def forward(self, x: Tensor) -> Tensor:
        return eight_bits(super().forward(x))
