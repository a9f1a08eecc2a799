"""NF4: each group of 64 weights is a row of 34 bytes, its 4-bit codes and its largest magnitude.

The levels and the codes are torchao's. Its tensor class is not used: it compresses the scales by
their mean over a whole matrix, which no rank has, and it takes no stack of experts.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from fsdp_trainer.costs import NF4_GROUP as GROUP
from fsdp_trainer.costs import NF4_ROW as ROW
from fsdp_trainer.kernels.base import Cost
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.dequantise import look_up
from fsdp_trainer.kernels.pieces import Split

_CODES = GROUP // 2
_AT_ONCE = 1 << 11
"""Groups that are quantised at a time, so that temporaries stay in a CPU's cache."""


@cache
def _levels() -> Tensor:
    from torchao.quantization import to_nf4

    levels: Tensor = to_nf4(torch.ones(GROUP, dtype=torch.bfloat16, device="cpu"), GROUP, 1).nf4
    return levels


@cache
def _code_table() -> Tensor:
    """Maps a bf16 number's bits to its code. torchao's search is too slow for every weight."""
    from torchao.quantization import NF4Tensor

    numbers = torch.arange(1 << 16, device="cpu").to(torch.uint16).view(torch.bfloat16)
    codes: Tensor = NF4Tensor.quantize_tensor_nearest(numbers, _levels())
    return codes.to(torch.uint8)


@cache
def level_pairs() -> Tensor:
    """Returns [256, 2]: the two levels that each byte of codes stands for."""
    return torch.cartesian_prod(_levels(), _levels()).float()


def quantise_nf4(weights: Tensor) -> Tensor:
    """Packs whole groups of weights on the CPU, read as bf16, into [groups, 34] bytes."""
    groups = weights.reshape(-1, GROUP)
    packed = groups.new_empty(len(groups), ROW, dtype=torch.uint8)
    for part, rows in zip(groups.split(_AT_ONCE), packed.split(_AT_ONCE), strict=True):
        part = part.bfloat16()
        scales = part.abs().amax(1, keepdim=True)
        ratios = (part / scales).view(torch.uint16).int().flatten()
        codes = _code_table().index_select(0, ratios).view(-1, _CODES, 2)
        rows[:, :_CODES] = torch.add(codes[..., 1], codes[..., 0], alpha=16)
        rows[:, _CODES:] = scales.view(torch.uint8)
    return packed


def _example(device: torch.device) -> tuple[Tensor, ...]:
    (weights,) = example_values(torch.device("cpu"), 1, 5003, GROUP)
    arguments = (quantise_nf4(weights), level_pairs(), weights[:3, :5])
    return tuple(each.to(device, copy=True) for each in arguments)


@fusable(
    split=Split(["packed"], row=GROUP),
    example=_example,
    cost=lambda packed, _, like: Cost(1, packed.nbytes + len(packed) * GROUP * like.itemsize),
    mutates=(),
    fake=lambda packed, _, like: like.new_empty(len(packed), GROUP),
)
def dequantise_nf4(packed: Tensor, pairs: Tensor, like: Tensor) -> Tensor:
    """Returns [groups, 64] weights in the type of the matrix `like`.

    Give the matrix that they will multiply. A compiler then cannot merge the backward pass's call
    with the forward pass's, which would keep the weights in between.
    """
    # With these sizes known, the kernel's indices divide by constants.
    packed, pairs = packed.unflatten(1, [ROW]), pairs.unflatten(1, [2])
    # The compiler would copy the scales to view their two bytes as one number.
    low, high = packed[:, -2:-1].int(), packed[:, -1:].int()
    scales = (high << 24 | low << 16).view(torch.float32)
    levels = look_up(packed[:, :-2], pairs)
    return levels.mul_(scales).to(like.dtype)
