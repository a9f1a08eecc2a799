"""What the updates share: their costs, and the arguments of their examples."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost
from fsdp_trainer.kernels.updates.rounding import PERIOD, noise_table
from fsdp_trainer.runtime.device_spec import spec

EXAMPLE_SIZE = 2 * PERIOD + 1001
# torch's multi-tensor kernels take at most this much in a launch.
_TENSORS_PER_LAUNCH, _ELEMENTS_PER_LAUNCH = 36, 320 << 16


def one_pass(changed: Sequence[Tensor], read: Sequence[Tensor] = ()) -> Cost:
    return Cost(1, 2 * sum(t.nbytes for t in changed) + sum(t.nbytes for t in read))


def multi_tensor_cost(tensors: Sequence[Tensor], passes: int) -> Cost:
    """Counts one of torch's kernels over a list, which reads or writes its size `passes` times."""
    launches = len(tensors)
    if spec(tensors[0].device).asynchronous:
        elements = sum(tensor.numel() for tensor in tensors)
        launches = max(-(-launches // _TENSORS_PER_LAUNCH), -(-elements // _ELEMENTS_PER_LAUNCH))
    return Cost(launches, passes * sum(tensor.nbytes for tensor in tensors))


def example_step(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `count`, `divisor` and `skip`."""
    count, divisor, skip = (torch.tensor(value, device=device) for value in (3.0, 2.5, False))
    return count, divisor, skip


def example_noise(device: torch.device, tensors: int) -> tuple[Tensor, list[int]]:
    """Returns `noise` and `offsets`."""
    return noise_table(0, device), [PERIOD + 60_000 + 7 * at for at in range(tensors)]
