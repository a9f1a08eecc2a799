"""The trainers that `bench` measures ours against.

They take our initial weights, and none of our computation. fsdp_trainer/bench/runners.py lists
the settings that each implements.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fsdp_trainer.config.schema import Config
from fsdp_trainer.runtime import hardware


def resolved(config: Config, device: torch.device) -> Config:
    """Returns `config` with each `auto` decided. A reference compiles only when told to."""
    best = "bf16" if hardware.has_bf16(device) else "fp32"
    precision = best if config.precision == "auto" else config.precision
    backend = "ddp" if config.backend.name == "auto" else config.backend.name
    changes = {"precision": precision, "compile": config.compile is True, "backend.name": backend}
    return config.changed(changes)


class Sequences:
    """Reads a token file in order: sequence i is tokens i·T to i·T + T."""

    def __init__(self, config: Config) -> None:
        self._tokens = np.load(str(config.data.train), mmap_mode="r", allow_pickle=False)
        self._length = config.data.seq_len

    def rows(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        span = self._tokens[first * self._length : (first + count) * self._length + 1]
        tokens = torch.from_numpy(span.astype(np.int64))
        return tokens[:-1].view(count, -1), tokens[1:].view(count, -1)
