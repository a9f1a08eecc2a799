"""Updates the blocks that stay on the GPU there, and the other weights wherever offload does."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fsdp_trainer.contracts import Shard, StepPlan

T = TypeVar("T")


def parted(values: Mapping[str, T], resident: Collection[str]) -> tuple[dict[str, T], dict[str, T]]:
    """Returns the values of the resident weights, and those of the streamed ones."""
    return (
        {name: value for name, value in values.items() if name in resident},
        {name: value for name, value in values.items() if name not in resident},
    )


@dataclass(frozen=True)
class Parted:
    """Two optimizers, or two gradient filters, that act as one."""

    names: Collection[str]
    """These weights are resident."""
    device: torch.device
    resident: Any
    streamed: Any

    def _calls(
        self, grads: Mapping[str, Tensor], *flags: Tensor
    ) -> Iterator[tuple[Any, Mapping[str, Tensor], tuple[Tensor, ...]]]:
        kept, others = parted(grads, self.names)
        if kept:  # First, so that the GPU works beside the host.
            yield self.resident, kept, tuple(f.to(self.device, non_blocking=True) for f in flags)
        if others:
            yield self.streamed, others, flags

    def update(
        self, grads: Mapping[str, Tensor], plan: StepPlan, divisor: Tensor, skip: Tensor
    ) -> None:
        for optimizer, own, flags in self._calls(grads, divisor, skip):
            optimizer.update(own, plan, *flags)

    def apply(self, grads: Mapping[str, Tensor], divisor: Tensor, skip: Tensor) -> None:
        for gradient_filter, own, flags in self._calls(grads, divisor, skip):
            gradient_filter.apply(own, *flags)

    def state(self) -> list[Shard]:
        return [*self.resident.state(), *self.streamed.state()]
