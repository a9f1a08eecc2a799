"""The fp8 layer. It has a file of its own because importing torchao takes seconds."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.float8.float8_linear import Float8Linear

from fsdp_trainer.tensors import to_autocast

ALIGNMENT = 16
"""fp8 products need sizes that this divides."""


class Fp8Linear(Float8Linear):
    """Inputs and weights in e4m3 and gradients in e5m2, each tensor scaled by its largest value."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:  # So that validation scores the model that an export holds.
            return F.linear(x, self.weight, self.bias)
        tokens = to_autocast(x).reshape(-1, self.in_features)
        count = len(tokens)
        if count % ALIGNMENT:  # Tokens are the inner size of the weight's gradient.
            tokens = F.pad(tokens, (0, 0, 0, -count % ALIGNMENT))
        with torch.autocast(x.device.type, enabled=False):
            out: Tensor = super().forward(tokens)
        out = out[:count] if count % ALIGNMENT else out
        return out.view(*x.shape[:-1], self.out_features)
