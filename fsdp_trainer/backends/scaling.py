"""The size of gradients: their norm, and fp16's loss scale. Neither waits for the device."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Shard
from fsdp_trainer.tensors import whole_shard

GROWTH_INTERVAL = 1000
SCALE, GOOD_STEPS = "loss_scale/scale", "loss_scale/good_steps"
# On a CPU, torch sums a norm naively and first widens all of a 16-bit tensor.
_CPU_PIECE = 1 << 18


def squared_norm(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    flat = [tensor.reshape(-1) for tensor in tensors if tensor.numel()]
    if not flat:
        return torch.zeros((), device=device)
    if device.type != "cpu":
        return torch.stack(torch._foreach_norm(flat, 2, torch.float32)).square().sum()
    # One buffer and one sum: small results kept between freed copies would fragment the heap.
    total, buffer = torch.zeros((), dtype=torch.float64), torch.empty(_CPU_PIECE)
    for tensor in flat:
        for piece in tensor.split(_CPU_PIECE):
            wide = piece if piece.dtype == torch.float32 else buffer[: len(piece)].copy_(piece)
            total += wide.dot(wide)
    return total.float()


def initial_scale_power(config: Config) -> int:
    """A mean over few tokens has large gradients, which would overflow in the first steps."""
    return min(16, (config.train.global_batch * config.data.seq_len).bit_length() + 3)


class LossScale:
    """Halves on each overflow and doubles after a run of good steps, as DeepSpeed's does."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self._enabled = config.precision == "fp16"
        power = initial_scale_power(config) if self._enabled else 0
        self.value = torch.full((), 2.0**power, device=device)
        self._good_steps = torch.zeros((), device=device)

    def update(self, skipped: Tensor) -> None:
        if self._enabled:
            skipped = skipped.to(self.value.device)
            good = torch.where(skipped, 0.0, self._good_steps + 1)
            grow = good >= GROWTH_INTERVAL
            self.value.mul_(torch.where(skipped, 0.5, torch.where(grow, 2.0, 1.0))).clamp_(min=1)
            self._good_steps.copy_(torch.where(grow, 0.0, good))

    def state(self) -> list[Shard]:
        if not self._enabled:
            return []
        return [whole_shard(SCALE, self.value), whole_shard(GOOD_STEPS, self._good_steps)]
