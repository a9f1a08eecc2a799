"""DoRA's forward pass."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's Conv1D holds [inputs, outputs]."""
    return not isinstance(layer, nn.Linear)


class Magnitude(nn.Module):
    """peft's DoRA term, with the same result. It takes the norms of W + BA in fp32 from the
    factors, where peft builds that matrix, and it keeps one activation fewer."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(
        self,
        x: Tensor,
        *,
        lora_A: nn.Linear,
        lora_B: nn.Linear,
        scaling: float,
        base_layer: Any,
        base_result: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        matrix = base_layer.weight.T if is_transposed(base_layer) else base_layer.weight
        # As in DoRA's paper, the norm is a constant to the backward pass.
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            a, b = lora_A.weight.float(), lora_B.weight.float() * scaling
            cross = (matrix @ a.T.to(matrix.dtype)).float()
            squares = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).square()
            norm = (squares + (b * (2 * cross + b @ (a @ a.T))).sum(1)).sqrt()
        if base_result is None:  # Dropout has changed the input.
            base_result = F.linear(x, matrix)
        elif base_layer.bias is not None:
            base_result = base_result - base_layer.bias.to(base_result.dtype)
        update = lora_B(lora_A(x) * scaling)
        # The ratio is near 1, so only its excess keeps its precision in 16 bits.
        excess = (self.weight.float() / norm - 1).to(update.dtype)
        return torch.addcmul(update, excess, base_result + update)
