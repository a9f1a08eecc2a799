"""Random weights as the model's own `_init_weights` draws them, one tensor at a time."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.tensors import Computed, derive_seed, named_buffers, weight_shapes


def random_weights(blank: Any, seed: int) -> TensorSource:
    return Computed(weight_shapes(blank), partial(_draw, blank, seed))


@torch.no_grad()
def _draw(blank: Any, seed: int, name: str) -> Tensor:
    *path, key = name.split(".")
    # A parent may redraw its child's weight (GPT-2 does, by depth), so each ancestor has its turn,
    # with the rule of the nearest transformers model around it.
    turns = [(blank, blank._init_weights)]
    for part in path:
        module = turns[-1][0].get_submodule(part)
        turns.append((module, getattr(module, "_init_weights", turns[-1][1])))
    owner = turns[-1][0]
    meta = getattr(owner, key)
    if not isinstance(meta, nn.Parameter):
        return named_buffers(blank)[name]
    # Only this tensor is real, and NaN shows whatever the rules leave untouched.
    setattr(owner, key, nn.Parameter(torch.full(meta.shape, torch.nan)))
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, name))
            for module, rule in reversed(turns):
                rule(module)
            if getattr(owner, key).sum().isnan() and hasattr(owner, "reset_parameters"):
                owner.reset_parameters()
        value: Tensor = getattr(owner, key).detach()
    finally:
        setattr(owner, key, meta)
    if value.is_meta or value.sum().isnan():
        raise UserError(
            f"model.pretrained: {type(blank).__name__} does not say how to initialise {name}. "
            "Start from saved weights, or pass a model that you built to fsdp_trainer.train."
        )
    return value
