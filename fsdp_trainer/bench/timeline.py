"""Times ours and the references on one clock. Laps follow each other with no gap."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import torch

from fsdp_trainer.runtime import hardware


class Timeline:
    def __init__(self, device: torch.device, *, split: bool) -> None:
        """`split` also times each micro-batch, which makes a GPU wait after each."""
        self.device, self._split = device, split
        self.setup_seconds = 0.0
        self.steps: list[dict[str, Any]] = []
        self._micro: list[float] = []
        self._last = perf_counter()

    def lap(self) -> float:
        hardware.synchronize(self.device)
        then, self._last = self._last, perf_counter()
        return self._last - then

    def built(self) -> None:
        self.setup_seconds = self.lap()

    def micro_batch(self) -> None:
        if self._split:
            self._micro.append(self.lap())

    def step(self, loss: float, **values: Any) -> None:
        parts, self._micro = self._micro, []
        step = {"seconds": sum(parts) + self.lap(), "loss": loss, **values}
        self.steps.append(step | {"micro_seconds": parts} if parts else step)
