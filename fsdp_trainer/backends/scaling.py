"""Computes the gradient norm and fp16's loss scale, without synchronising with the GPU."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Shard
from fsdp_trainer.kernels.base import Cost, operator
from fsdp_trainer.kernels.updates.common import multi_tensor_cost
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.runtime.private.torch import foreach_norm
from fsdp_trainer.tensors import whole_shard

GROWTH_INTERVAL = 1000
SCALE, GOOD_STEPS = "loss_scale/scale", "loss_scale/good_steps"


def squared_norm(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    filled = [tensor for tensor in tensors if tensor.numel()]
    return sum_of_squares(filled) if filled else torch.zeros((), device=device)


def each_norm(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the norm of each tensor that is not empty."""
    filled = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    if filled and spec(next(iter(filled.values())).device).asynchronous:
        return dict(zip(filled, foreach_norm([*filled.values()], 2, torch.float32), strict=True))
    return {name: sum_of_squares([tensor]).sqrt() for name, tensor in filled.items()}


def _cost(tensors: list[Tensor]) -> Cost:
    cost, device = multi_tensor_cost(tensors, passes=1), spec(tensors[0].device)
    if device.asynchronous:
        return replace(cost, launches=cost.launches + 5)
    launches = traffic = scratch = 0
    for tensor in tensors:
        size = tensor.numel()
        pieces = -(-size // device.piece)
        launches += 2 * pieces
        traffic += 4 * size
        if tensor.dtype != torch.float32:  # Each piece is first widened.
            launches += pieces
            traffic += (4 + tensor.itemsize) * size
            scratch = max(scratch, 4 * min(size, device.piece))
    return Cost(launches, traffic, scratch=scratch)


@operator(fake=lambda tensors: tensors[0].new_empty((), dtype=torch.float32), cost=_cost)
def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    device = spec(tensors[0].device)
    if device.asynchronous:
        return torch.stack(foreach_norm(tensors, 2, torch.float32)).square().sum()
    # On a CPU, torch's norm sums naively and first widens a whole 16-bit tensor.
    total = torch.zeros((), dtype=torch.float64)
    buffer = torch.empty(_cost(tensors).scratch // 4)
    for tensor in tensors:
        for piece in tensor.reshape(-1).split(device.piece):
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
