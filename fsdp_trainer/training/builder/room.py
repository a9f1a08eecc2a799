"""Refuses a model that cannot fit however it is split, before any of it is allocated.

Linux grants more memory than it has, and then kills the process without a word.
"""

from __future__ import annotations

import psutil

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.costs import weight_bytes
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import hardware

_FROZEN_BYTES = 0.5
"""The least that a weight under an adapter takes."""


def require_room(config: Config, model: LanguageModel, world: World) -> None:
    """Counts only the weights and AdamW's moments, against all memory of all ranks."""
    copies = 3 if config.optim.name == "adamw" else 1
    each = copies * weight_bytes(config) if config.adapter.kind == "none" else _FROZEN_BYTES
    params = list(model.parameters())
    needed = sum(p.numel() * (each if p.requires_grad else _FROZEN_BYTES) for p in params)
    card = hardware.gpu(world.device)
    host = psutil.virtual_memory().total + psutil.swap_memory().total
    memory = sum(world.gather(host / world.local_size + (card.memory if card else 0)))
    if needed > memory:
        raise UserError(
            f"model: its {sum(p.numel() for p in params):,} parameters take at least "
            f"{needed / 2**30:,.0f} GiB to train, and this run's devices and hosts have "
            f"{memory / 2**30:,.0f} GiB in all. Check the model's sizes, or ask `plan`."
        ) from MemoryError()
