"""The fp8 layer. It has a file of its own because importing torchao takes seconds."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

from fsdp_trainer.tensors import to_autocast

ALIGNMENT = 16


def _aligned(matrix: Tensor) -> Tensor:
    """Pads to sizes that 16 divides, for fp8. Zeros change neither a scale nor a sum."""
    rows, columns = (-size % ALIGNMENT for size in matrix.shape)
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


class Fp8Linear(Float8Linear):
    """Inputs and weights in e4m3 and gradients in e5m2, each tensor scaled by its largest value."""

    autocast_weights = ("weight",)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:  # So that validation scores the model that an export holds.
            return F.linear(x, self.weight, self.bias)
        tokens = to_autocast(x).reshape(-1, self.in_features)
        with torch.autocast(x.device.type, enabled=False):
            out: Tensor = matmul_with_hp_or_float8_args.apply(
                _aligned(tokens), _aligned(self.weight).T, self.linear_mm_config, self.config
            )
        out = out[: len(tokens), : self.out_features].contiguous().view(*x.shape[:-1], -1)
        return out if self.bias is None else out + self.bias.to(out.dtype)
