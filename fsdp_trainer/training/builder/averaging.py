"""Opens the mean of a run's last checkpoints as one model."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fsdp_trainer.contracts import TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.bucket import run_folder
from fsdp_trainer.storage.checkpoint.folder import step_of
from fsdp_trainer.training.builder.loading import Opened, open_model

logger = logging.getLogger(__name__)


class _Mean:
    def __init__(self, sources: Sequence[TensorSource]) -> None:
        self.shapes, self._sources = sources[-1].shapes, sources

    def read(self, name: str, start: int, stop: int) -> Tensor:
        newest = self._sources[-1].read(name, start, stop)
        if not newest.is_floating_point():  # Counts and indices have no mean.
            return newest
        # A running mean leaves a frozen weight exactly as it is, which a sum would not.
        mean = newest.to(torch.float32, copy=True)
        for count, source in enumerate(self._sources[:-1], 2):
            mean.lerp_(source.read(name, start, stop).float(), 1 / count)
        return mean


def open_average(name: str, overrides: Sequence[str], count: int) -> Opened:
    """Adapters are merged first, since the mean of their factors is not that of their products."""
    if count < 1:
        raise UserError(f"--average: {count} is not a number of checkpoints. Give 1 or more.")
    saved = run_folder(remote.place(name)).saved()
    if not saved:
        raise UserError(f"--average: {name} is not a run folder with checkpoints. Name one.")
    newest = open_model(str(saved[-1]), overrides)
    assert newest.stored.checkpoint is not None
    # An older one was spared as the best, and may be from long before.
    saved = saved[-newest.stored.checkpoint.config.checkpoint.keep :]
    if len(saved) < count:
        raise UserError(
            f"--average: {name} has only {len(saved)} checkpoint(s) that checkpoint.keep kept. "
            f"Average fewer, or train with checkpoint.keep={count} and a checkpoint.every that "
            "saves that many."
        )
    logger.info("Averaging steps %s.", ", ".join(str(step_of(path)) for path in saved[-count:]))
    earlier = [open_model(str(path), overrides).weights for path in saved[-count:-1]]
    return replace(newest, weights=_Mean([*earlier, newest.weights]))
