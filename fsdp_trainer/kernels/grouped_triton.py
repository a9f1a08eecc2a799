# mypy: ignore-errors
"""The grouped products in Triton. Programs find their group on the GPU, so the host never waits.

Weights are cast a tile at a time as they are loaded, and those of idle experts are never read.
"""

import triton
import triton.language as tl
from torch import Tensor

TILE = 64
# Two stages of the largest tiles fit the 64 KiB of shared memory of a T4 or a Radeon.
OPTIONS = {"num_warps": 4, "num_stages": 2, "enable_fp_fusion": True}


@triton.jit
def product_program(
    x,
    stack,
    ends,
    out,
    skipped,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
):
    # Each group is cut into tiles of ROWS rows, which are numbered through all groups.
    tile = tl.program_id(0)
    groups = tl.arange(0, PADDED_GROUPS)
    numbers = groups + skipped  # In `ends`, which also has the groups before the stack's.
    stops = tl.load(ends + numbers, groups < GROUPS, 0)
    starts = tl.load(ends + numbers - 1, (numbers > 0) & (groups < GROUPS), 0)
    tiles = (stops - starts + ROWS - 1) // ROWS
    place = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (place >= 0) & (place < tiles)
    start = tl.sum(tl.where(mine, starts + place * ROWS, 0), 0)
    stop = tl.sum(tl.where(mine, stops, 0), 0)
    if start < stop:
        matrix = stack + tl.sum(tl.where(mine, groups, 0), 0).to(tl.int64) * INNER * WIDTH
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
        total = tl.zeros((ROWS, TILE), tl.float32)
        for first in range(0, INNER, DEPTH):
            k = first + tl.arange(0, DEPTH)
            left = tl.load(x + rows * INNER + k[None, :], (rows < stop) & (k[None, :] < INNER), 0.0)
            at = columns * INNER + k[:, None] if TRANSPOSED else k[:, None] * WIDTH + columns
            right = tl.load(matrix + at, (k[:, None] < INNER) & (columns < WIDTH), 0.0)
            total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
        tl.store(out + rows * WIDTH + columns, total, (rows < stop) & (columns < WIDTH))


@triton.jit
def outer_program(
    a,
    b,
    ends,
    out,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
):
    group = tl.program_id(2)
    start, stop = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    i = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    j = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(start, stop, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        left = tl.load(a + rows[None, :] * HEIGHT + i, (rows[None, :] < stop) & (i < HEIGHT), 0.0)
        right = tl.load(b + rows[:, None] * WIDTH + j, (rows[:, None] < stop) & (j < WIDTH), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    matrix = out + group.to(tl.int64) * HEIGHT * WIDTH
    tl.store(matrix + i * WIDTH + j, total, (i < HEIGHT) & (j < WIDTH))


def product(
    x: Tensor, stack: Tensor, ends: Tensor, transposed: bool, out: Tensor, first: int, sparse: bool
) -> None:
    groups, width = len(stack), out.shape[1]
    # 16 is the least that `tl.dot` takes.
    rows, depth = (16, 64) if sparse else (64, 32)
    # Each group may end in a partial tile. Programs beyond the last tile do nothing.
    grid = (len(x) // rows + groups, triton.cdiv(width, TILE))
    sizes = (groups, triton.next_power_of_2(groups), x.shape[1], width)
    product_program[grid](
        x, stack, ends, out, first, *sizes, transposed, rows, depth, TILE, **OPTIONS
    )


def outer(a: Tensor, b: Tensor, ends: Tensor, out: Tensor, sparse: bool) -> None:
    groups, height, width = out.shape
    grid = (triton.cdiv(width, TILE), triton.cdiv(height, TILE), groups)
    outer_program[grid](a, b, ends, out, height, width, 16 if sparse else 32, TILE, **OPTIONS)
