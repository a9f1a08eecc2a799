"""AdamW with moments in torchao's 8-bit format: a dynamic map, and one scale for each block.

torchao finds a code by a binary search that is only fast when compiled. Here its answers are
tabulated once, by a value's leading bits, so a step needs one look-up for each moment.
"""

from __future__ import annotations

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost, operator
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.pieces import Number, Split
from fsdp_trainer.kernels.updates import common
from fsdp_trainer.kernels.updates.adamw import EXAMPLE_SETTINGS, stepped
from fsdp_trainer.kernels.updates.rounding import store
from fsdp_trainer.runtime.private.torch import assume

LARGEST_BLOCK = 256
DROPPED_BITS = 13
"""Ten bits of mantissa remain, which places a value to within 0.05%."""
KEYS = 1 << (32 - DROPPED_BITS)


@functools.cache
def _tables() -> tuple[Tensor, Tensor]:
    # Importing torchao logs each GPU kernel that it cannot load. We use none of them.
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        from torchao.optim.quant_utils import create_dynamic_map, quantize_8bit_with_qmap
    finally:
        logging.disable(before)
    with torch.device("cpu"):
        values = torch.tensor([create_dynamic_map(signed=signed) for signed in (True, False)])
        keys = torch.arange(KEYS, dtype=torch.int32)
        middles = ((keys << DROPPED_BITS) | (1 << DROPPED_BITS - 1)).view(torch.float32)
        codes = torch.stack([quantize_8bit_with_qmap(middles, each) for each in values])
    # A second moment rounded to zero would leave only epsilon under the first.
    codes[1, 1:].clamp_(min=1)
    return values, codes


@operator(
    fake=lambda like: (
        like.new_empty(2, 256, dtype=torch.float32),
        like.new_empty(2, KEYS, dtype=torch.uint8),
    ),
    cost=lambda like: Cost(2, 2 * KEYS),
)
def code_tables(like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns, for each moment, the codes' values and the codes by leading bits."""
    values, codes = _tables()
    return values.to(like.device, copy=True), codes.to(like.device, copy=True)


def _block_scales(moment: Tensor) -> Tensor:
    """The floor is torchao's."""
    return torch.maximum(moment.amax(1), -moment.amin(1)).clamp(min=1e-12)


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten()).view(index.shape)


def _example(device: torch.device) -> tuple[Any, ...]:
    weight, grad, *drawn = example_values(device, 4, 520, 192)
    codes = [each.mul(60).abs().clamp(max=255).to(torch.uint8) for each in drawn]
    scales = [each[:, 0].float().abs() for each in drawn]
    step, noise = common.example_step(device), common.example_noise(device, 1)
    return weight, codes, scales, grad, list(code_tables(weight)), *step, *noise, EXAMPLE_SETTINGS


def _cost(weight: Tensor, codes: list[Tensor], scales: list[Tensor], grad: Tensor, *_: Any) -> Cost:
    return common.one_pass([weight, *codes, *scales], [grad])


@fusable(
    split=Split(["weight", "codes", "scales", "grad"]),
    example=_example,
    cost=_cost,
    mutates=["weight", "codes", "scales"],
)
def adamw8bit_update(
    weight: Tensor,
    codes: list[Tensor],
    scales: list[Tensor],
    grad: Tensor,
    tables: list[Tensor],
    count: Tensor,
    divisor: Tensor,
    skip: Tensor,
    noise: Tensor,
    offsets: list[int],
    settings: list[Number],
) -> None:
    """Updates a weight viewed as [blocks, block size], and both moments' codes and scales."""
    # Told this, the compiler keeps a block's moments in registers, and not in two fp32 tensors.
    assume(weight.shape[1] <= LARGEST_BLOCK)
    values, lookup = tables
    first, second = (_look_up(values[at], codes[at].int()) * scales[at][:, None] for at in range(2))
    wide, *moments = stepped(weight.float(), first, second, grad.float() / divisor, count, settings)
    store(weight, wide, skip, noise, offsets[0])
    for at, moment in enumerate(moments):
        scale = _block_scales(moment)
        keys = ((moment / scale[:, None]).view(torch.int32) >> DROPPED_BITS) & (KEYS - 1)
        codes[at].copy_(torch.where(skip, codes[at], _look_up(lookup[at], keys)))
        scales[at].copy_(torch.where(skip, scales[at], scale))
