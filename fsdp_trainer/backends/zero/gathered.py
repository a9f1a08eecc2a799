"""Lets ZeRO-3 really free a block's weights between its forward and its backward pass.

It frees a weight by pointing the parameter elsewhere, so a view that autograd saved keeps the
gathered copy alive. DeepSpeed's remedy replaces `F.linear`, which misses compiled blocks and
grouped products. Here any saved view of a weight is noted, and taken again when it is needed.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

_ALIGNMENT = 16


def _aligned(weight: Tensor) -> Tensor:
    """A lone rank's weights are slices of a flat buffer, and compiled code assumes alignment."""
    return weight.clone() if weight.data_ptr() % _ALIGNMENT else weight


def _unpack(saved: Any) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    param, size, stride, offset = saved
    weight = _aligned(param.data)
    return weight.as_strided(size, stride, weight.storage_offset() + offset)


def _track_input(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """DeepSpeed frees a block when its input gets a gradient, even above a frozen embedding."""
    if args and torch.is_grad_enabled() and not args[0].requires_grad:
        return (args[0].detach().requires_grad_(), *args[1:])
    return args


def save_weights_by_reference(block: nn.Module) -> None:
    """Call it after DeepSpeed has added its hooks, so that ours run on gathered weights."""
    params, call = list(block.parameters()), ExitStack()

    def begin(*_: Any) -> None:
        for param in params:
            param.data = _aligned(param.data)
        spans = [(p.data_ptr(), p.data_ptr() + p.nbytes, p) for p in params]

        def pack(tensor: Tensor) -> Any:
            address = tensor.data_ptr()
            for low, high, param in spans:
                if low <= address < high and tensor.dtype == param.dtype:
                    return param, tensor.size(), tensor.stride(), (address - low) // param.itemsize
            return tensor.detach()

        call.enter_context(saved_tensors_hooks(pack, _unpack))

    block.register_forward_pre_hook(_track_input, prepend=True)
    block.register_forward_pre_hook(begin)
    block.register_forward_hook(lambda *_: call.close(), prepend=True, always_call=True)
