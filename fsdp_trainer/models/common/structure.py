"""Finds any module's blocks and cost from its structure, and copies it without weights."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from fsdp_trainer.tensors import self_contained

AnyModule = TypeVar("AnyModule", bound=nn.Module)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the members of the largest list of layers, if there is one."""
    lists = [
        module
        for module in model.modules()
        if isinstance(module, nn.ModuleList)
        or (isinstance(module, nn.Sequential) and len({type(layer) for layer in module}) == 1)
    ]
    if not lists:
        return []
    layers = max(lists, key=lambda module: sum(p.numel() for p in module.parameters()))
    # A block is gathered when it is called, so it must be callable and own its weights alone.
    return [
        layer
        for layer in self_contained(layers, model)
        if not isinstance(layer, _CONTAINERS) and list(layer.parameters())
    ]


def matrix_flops(weights: Iterable[nn.Parameter]) -> float:
    """Returns a token's forward and backward products; a frozen matrix needs no gradient of its
    own."""
    return sum((6.0 if p.requires_grad else 4.0) * p.numel() for p in weights if p.ndim >= 2)


def meta_copy(module: AnyModule) -> AnyModule:
    """Returns a deep copy with fp32 parameters on the meta device, and real buffers on the CPU."""
    memo: dict[int, Any] = {
        id(p): nn.Parameter(torch.empty(p.shape, device="meta"), p.requires_grad)
        for p in module.parameters()
    }
    memo.update({id(b): b.detach().to("cpu", copy=True) for b in module.buffers() if not b.is_meta})
    return copy.deepcopy(module, memo)
