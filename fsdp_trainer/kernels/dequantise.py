"""The codes of quantised checkpoints, as weights. Each is exact until it is cast to `like`'s type.

As for NF4, `like` is the matrix that the weights will multiply.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.pieces import Split


def _draw(device: torch.device, bound: int, dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(bound)
    return torch.randint(bound, shape, generator=generator, device="cpu").to(device, dtype)


def _floats(device: torch.device, *shape: int) -> Tensor:
    return example_values(device, 1, *shape)[0].float()


def _like(device: torch.device) -> Tensor:
    return example_values(device, 1, 3, 5)[0]


def _one_pass(weights: int, like: Tensor, *read: Tensor | None) -> Cost:
    return Cost(1, weights * like.itemsize + sum(t.nbytes for t in read if t is not None))


def look_up(codes: Tensor, table: Tensor) -> Tensor:
    """Returns a row of levels for each row of bytes. The fp32 table has those of each byte."""
    # A CPU copies a table's rows one call at a time, but a vector's elements in a plain loop.
    if not torch.compiler.is_compiling():
        table = table.view(torch.int64 if table.shape[1] == 2 else torch.int32).flatten()
        return table.index_select(0, codes.int().flatten()).view(torch.float32).view(len(codes), -1)
    return table[codes.int()].flatten(1)


@fusable(
    split=lambda codes: Split(["codes", "zeros", "scales"], row=2 * codes.shape[1]),
    example=lambda device: (
        _draw(device, 256, torch.uint8, 5003, 24),
        _draw(device, 16, torch.float32, 5003),
        _floats(device, 5003),
        _floats(device, 256, 2),
        _like(device),
    ),
    cost=lambda codes, zeros, scales, table, like: _one_pass(
        codes.numel() * table.shape[1], like, codes, zeros, scales
    ),
    mutates=(),
    fake=lambda codes, _, __, table, like: like.new_empty(
        len(codes), codes.shape[1] * table.shape[1]
    ),
)
def dequantise_levels(
    codes: Tensor, zeros: Tensor | None, scales: Tensor, table: Tensor, like: Tensor
) -> Tensor:
    """Takes a row of bytes for each scale. The table gives each byte's one or two levels."""
    levels = look_up(codes, table)
    if zeros is not None:
        levels.sub_(zeros[:, None])
    return levels.mul_(scales[:, None]).to(like.dtype)


@fusable(
    split=lambda codes: Split(["codes", "zeros", "scales", "owners"], row=2 * codes.shape[1]),
    example=lambda device: (
        _draw(device, 256, torch.uint8, 1003, 84),
        _draw(device, 16, torch.float32, 1003, 7),
        _floats(device, 1003, 7),
        _draw(device, 4, torch.int64, 1003),
        _draw(device, 7, torch.int64, 4, 84, 2),
        _floats(device, 256, 2),
        _like(device),
    ),
    cost=lambda codes, *others: _one_pass(2 * codes.numel(), others[-1], codes, *others[:4]),
    mutates=(),
    fake=lambda codes, *others: others[-1].new_empty(len(codes), 2 * codes.shape[1]),
)
def dequantise_indexed(
    codes: Tensor,
    zeros: Tensor,
    scales: Tensor,
    owners: Tensor,
    groups: Tensor,
    table: Tensor,
    like: Tensor,
) -> Tensor:
    """Takes a row of bytes, of zero points and of scales for each output.

    `groups` has, for each matrix, the groups of each byte's two inputs, and `owners` each row's
    matrix.
    """
    own = groups.index_select(0, owners)
    zeros, scales = (each.gather(1, own.flatten(1)).view(own.shape) for each in (zeros, scales))
    levels = look_up(codes, table).view(*codes.shape, table.shape[1])
    return levels.sub_(zeros).mul_(scales).flatten(1).to(like.dtype)


@fusable(
    split=lambda words: Split(["words", "zeros", "scales"], row=8 * words.shape[1:].numel()),
    example=lambda device: (
        _draw(device, 1 << 32, torch.int32, 203, 7, 24),
        _draw(device, 16, torch.float32, 203, 8, 7),
        _floats(device, 203, 8, 7),
        _draw(device, 29, torch.int32, 8),
        _like(device),
    ),
    cost=lambda words, zeros, scales, _, like: _one_pass(
        8 * words.numel(), like, words, zeros, scales
    ),
    mutates=(),
    fake=lambda words, zeros, *others: others[-1].new_empty(*zeros.shape, words.shape[2]),
)
def dequantise_awq(
    words: Tensor, zeros: Tensor, scales: Tensor, shifts: Tensor, like: Tensor
) -> Tensor:
    """Takes groups of words for each eight outputs, whose codes lie at these shifts in a word."""
    codes = (words[:, None] >> shifts[:, None, None]).bitwise_and_(15).float()
    return codes.sub_(zeros[..., None]).mul_(scales[..., None]).to(like.dtype)
