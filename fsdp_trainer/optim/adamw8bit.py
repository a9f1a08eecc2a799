"""AdamW with moments in torchao's 8-bit format: a dynamic map, and one scale for each block.

Blocks never cross a row, so codes and scales mean the same on any layout. torchao finds a code by
a binary search that is only fast when compiled. Here its answers are tabulated once, by a value's
leading bits, so a step needs one look-up for each moment and no compiler.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fsdp_trainer.contracts import ParamGroup, Shape, Shard
from fsdp_trainer.optim.adamw import MOMENTS, AdamW
from fsdp_trainer.optim.base import Job, Step
from fsdp_trainer.optim.pieces import Piece, row_size, split

SMALLEST_TENSOR = 4096
BLOCK_SIZES = range(256, 31, -1)
SMALLEST_SCALE = 1e-12
"""As in torchao."""
DROPPED_BITS = 13
"""Ten bits of mantissa remain, which places a value to within 0.05%."""
KEYS = 1 << (32 - DROPPED_BITS)


def block_size(shape: Shape) -> int | None:
    """The largest that divides a row; None for a tensor whose moments stay in fp32."""
    if math.prod(shape) < SMALLEST_TENSOR:
        return None
    return next((size for size in BLOCK_SIZES if math.prod(shape[1:]) % size == 0), None)


@contextmanager
def _no_warnings() -> Iterator[None]:
    """Importing torchao logs each GPU kernel that it cannot load. We use none of them."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


@functools.cache
def _tables(signed: bool) -> tuple[list[float], bytes]:
    """The value of each code, and the code for each pattern of leading bits."""
    # These need real numbers even while a run is being traced with fake ones.
    with _disable_current_modes(), torch.device("cpu"), _no_warnings():
        from torchao.optim.quant_utils import create_dynamic_map, quantize_8bit_with_qmap

        values = create_dynamic_map(signed=signed)
        keys = torch.arange(KEYS, dtype=torch.int32)
        middles = ((keys << DROPPED_BITS) | (1 << DROPPED_BITS - 1)).view(torch.float32)
        codes = quantize_8bit_with_qmap(middles, torch.tensor(values))
        if not signed:
            # A second moment rounded to zero would leave only epsilon under the first.
            codes[1:].clamp_(min=1)
        return values, codes.numpy().tobytes()


class Codec:
    """Converts pieces between fp32 and codes with scales."""

    def __init__(self, signed: bool, device: torch.device) -> None:
        values, codes = _tables(signed)
        self._signed = signed
        self._values = torch.tensor(values, device=device)
        self._codes = torch.tensor(list(codes), dtype=torch.uint8, device=device)

    def decode(self, piece: Piece, codes: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        index = piece.buffer("index", torch.int32).copy_(codes)
        torch.index_select(self._values, 0, index, out=out)
        out.view(len(scales), -1).mul_(scales[:, None])
        return out

    def encode(self, piece: Piece, values: Tensor, block: int) -> tuple[Tensor, Tensor]:
        """Codes and scales. `values` is overwritten."""
        blocks = values.view(-1, block)
        scales = blocks.amax(1)
        if self._signed:
            scales = torch.maximum(scales, blocks.amin(1).neg_())
        blocks.div_(scales.clamp_(min=SMALLEST_SCALE)[:, None])
        keys = values.view(torch.int32).bitwise_right_shift_(DROPPED_BITS).bitwise_and_(KEYS - 1)
        codes = torch.index_select(self._codes, 0, keys, out=piece.buffer("codes", torch.uint8))
        return codes, scales


class AdamW8bit(AdamW):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._codecs = {key: Codec(key == "exp_avg", self._device) for key in MOMENTS}

    def _allocate(self, param: Shard, group: ParamGroup) -> None:
        block = block_size(param.shape)
        for key in MOMENTS:
            if block is None:
                self._state.add_rows(param, key, torch.float32)
            else:
                blocks = (row_size(param) // block,)
                self._state.add_rows(param, f"{key}_codes", torch.uint8)
                self._state.add_rows(param, f"{key}_scales", torch.float32, blocks)
        self._state.add_replicated(param, "step")

    def _step_counted(self, jobs: Sequence[Job], step: Step) -> None:
        plain = []
        for job in jobs:
            block = block_size(job.param.shape)
            if block is None:
                plain.append(job)
            else:
                for piece in split(job.grad, step.scratch, block):
                    self._step_coded(job, step, piece, block)
        super()._step_counted(plain, step)

    def _step_coded(self, job: Job, step: Step, piece: Piece, block: int) -> None:
        stored = {
            key: (
                piece.of(self._state[job.name, f"{key}_codes"].data),
                self._state[job.name, f"{key}_scales"].data.view(-1)[piece.units(block)],
            )
            for key in MOMENTS
        }
        moments = [self._codecs[k].decode(piece, *stored[k], piece.buffer(k)) for k in MOMENTS]
        self._step_piece(job, step, piece, *moments)
        for key, values in zip(MOMENTS, moments, strict=True):
            encoded = self._codecs[key].encode(piece, values, block)
            for old, new in zip(stored[key], encoded, strict=True):
                torch.where(step.skip, old, new, out=old)
