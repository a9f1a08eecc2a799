"""Weights for a model that no backend has taken."""

import torch

from fsdp_trainer.tensors import (
    fill,
    named_buffers,
    named_parameters,
    replace_parameters,
    whole_shard,
)


def materialise(model, source):
    """Turn a meta model into a plain fp32 one on the CPU. Packed weights stay bytes."""
    replace_parameters(
        model,
        lambda old: torch.empty(old.shape, dtype=None if old.is_floating_point() else old.dtype),
    )
    weights = {**named_parameters(model), **named_buffers(model)}
    fill([whole_shard(name, value) for name, value in weights.items()], source)
