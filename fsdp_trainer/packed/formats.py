"""The formats. In each, a matrix has a row for each output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_trainer.contracts import Shape
from fsdp_trainer.kernels.dequantise import dequantise_awq, dequantise_indexed, dequantise_levels
from fsdp_trainer.kernels.nf4 import GROUP, ROW, dequantise_nf4, level_pairs
from fsdp_trainer.packed.base import Format


@dataclass(frozen=True, kw_only=True)
class NF4(Format):
    """Our own, for `adapter.base=nf4`. A group depends on its own weights alone, so it is the same
    on every layout of ranks."""

    name = "NF4"

    def matrix_parts(self, rows: int, columns: int) -> dict[str, Shape]:
        return {"nf4": (rows * columns // GROUP, ROW)}

    def matrices(self, parts: Sequence[Tensor], rows: int, columns: int, like: Tensor) -> Tensor:
        groups, pairs = parts
        weights: Tensor = dequantise_nf4(groups.flatten(0, 1), pairs, like)
        return weights

    def table(self) -> Tensor:
        return level_pairs()


def _pairs(levels: Tensor, low_first: bool) -> Tensor:
    """Returns [256, 2]: the two levels that each byte stands for."""
    pairs = torch.cartesian_prod(levels, levels)
    return pairs.flip(1) if low_first else pairs


def _powers_of_two(exponents: Tensor) -> Tensor:
    """Reads E8M0 bytes, which are an fp32 number's exponent. The least is not a normal number."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)


def _scales(part: Tensor, dtype: torch.dtype) -> Tensor:
    return _powers_of_two(part) if dtype.itemsize == 1 else part.view(dtype).float()


def _repeated(values: Tensor, times: int, size: int, dim: int) -> Tensor:
    """Repeats each value along a dimension, whose last block may be short."""
    return values.repeat_interleave(times, dim).narrow(dim, 0, size) if times > 1 else values


@dataclass(frozen=True, kw_only=True)
class MXFP4(Format):
    """Each 32 weights are E2M1 numbers with one power of two, as in gpt-oss."""

    name = "MXFP4"
    exact_in = torch.bfloat16

    def matrix_parts(self, rows: int, columns: int) -> dict[str, Shape]:
        return {"blocks": (rows, columns // 32, 16), "scales": (rows, columns // 32)}

    def matrices(self, parts: Sequence[Tensor], rows: int, columns: int, like: Tensor) -> Tensor:
        blocks, exponents, pairs = parts
        scales = _powers_of_two(exponents.flatten())
        weights: Tensor = dequantise_levels(blocks.flatten(0, 2), None, scales, pairs, like)
        return weights

    def table(self) -> Tensor:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cpu")
        return _pairs(torch.cat([sizes, -sizes]), low_first=True)


@dataclass(frozen=True, kw_only=True)
class BlockFP8(Format):
    """E4M3 numbers with a scale for each block. A table reads them, since older GPUs cannot."""

    name = "block FP8"
    block: tuple[int, int]
    scale_type: torch.dtype = torch.float32

    def matrix_parts(self, rows: int, columns: int) -> dict[str, Shape]:
        down, across = -(-rows // self.block[0]), -(-columns // self.block[1])
        return {"codes": (rows, columns), "scales": (down, across * self.scale_type.itemsize)}

    def matrices(self, parts: Sequence[Tensor], rows: int, columns: int, like: Tensor) -> Tensor:
        codes, grid, table = parts
        run = math.gcd(columns, self.block[1])
        scales = _repeated(_scales(grid, self.scale_type), self.block[1] // run, columns // run, 2)
        scales = _repeated(scales, self.block[0], rows, 1)
        runs = codes.view(-1, run)
        weights: Tensor = dequantise_levels(runs, None, scales.flatten(), table, like)
        return weights

    def table(self) -> Tensor:
        every_byte = torch.arange(256, device="cpu").to(torch.uint8)
        return every_byte.view(torch.float8_e4m3fn).float()[:, None]


@dataclass(frozen=True, kw_only=True)
class Bitsandbytes(Format):
    """4-bit codes of the flattened matrix, with the largest magnitude of each block."""

    name = "bitsandbytes 4-bit"
    levels: tuple[float, ...]
    block: int = 64
    nested_block: int | None = None
    """Under double quantisation, the magnitudes are bytes in blocks of this many."""

    def matrix_parts(self, rows: int, columns: int) -> dict[str, Shape]:
        size, blocks = -(-rows * columns // 2), -(-rows * columns // self.block)
        run = math.gcd(size, self.block // 2)
        codes = (size // run, run)
        if self.nested_block is None:
            return {"codes": codes, "absmax": (4 * blocks,)}
        return {
            "codes": codes,
            "absmax": (blocks,),
            "nested_absmax": (4 * -(-blocks // self.nested_block),),
            "nested_quant_map": (4 * 256,),
            "nested_offset": (4,),
        }

    def matrices(self, parts: Sequence[Tensor], rows: int, columns: int, like: Tensor) -> Tensor:
        codes, absmax, *nested, pairs = parts
        if self.nested_block is None:
            scales = absmax.view(torch.float32)
        else:
            outer, levels, offset = (part.view(torch.float32) for part in nested)
            outer = _repeated(outer, self.nested_block, absmax.shape[1], 1)
            scales = levels.gather(1, absmax.long()) * outer + offset
        codes = codes.flatten(1)
        if short := -codes.shape[1] % (self.block // 2):
            codes = F.pad(codes, (0, short))
        blocks = codes.view(-1, self.block // 2)
        weights: Tensor = dequantise_levels(blocks, None, scales.flatten(), pairs, like)
        return weights.view(len(codes), -1)[:, : rows * columns]

    def table(self) -> Tensor:
        return _pairs(torch.tensor(self.levels, device="cpu"), low_first=False)


@dataclass(frozen=True, kw_only=True)
class _Integers(Format):
    """Eight 4-bit integers in a word. Each output has a zero point and a scale for each group of
    inputs."""

    group: int
    """The inputs in a group, or -1 for all."""
    scale_type: torch.dtype = torch.float16

    def group_parts(self, rows: int, columns: int) -> dict[str, Shape]:
        groups = -(-columns // self.group) if self.group > 0 else 1
        return {"qzeros": (groups, rows // 2), "scales": (groups, rows * self.scale_type.itemsize)}


@dataclass(frozen=True, kw_only=True)
class GPTQ(_Integers):
    name = "GPTQ"
    zeros_less_one: bool = True
    """The first version of the format stores each zero point less one, and so 0 as 15."""
    indexed: bool = False
    """Whether an index gives each input's group, as under `desc_act`."""

    def matrix_parts(self, rows: int, columns: int) -> dict[str, Shape]:
        index = {"g_idx": (4 * columns,)} if self.indexed else {}
        return {"qweight": (columns // 8, 4 * rows), **self.group_parts(rows, columns), **index}

    def matrices(self, parts: Sequence[Tensor], rows: int, columns: int, like: Tensor) -> Tensor:
        words, zeros, scales, *index, pairs = parts
        zeros = torch.stack([zeros, zeros >> 4], -1).flatten(2) + int(self.zeros_less_one)
        zeros = (zeros & 15).float()
        by_output = (words.view(torch.int32), zeros, _scales(scales, self.scale_type))
        words, zeros, scales = (each.mT.contiguous().flatten(0, 1) for each in by_output)
        codes = words.flatten().view(torch.uint8)
        if index:
            owners = torch.arange(len(words), device=words.device) // rows
            groups = index[0].view(torch.int32).long().unflatten(1, (-1, 2))
            codes = codes.view(len(words), -1)
            weights: Tensor = dequantise_indexed(codes, zeros, scales, owners, groups, pairs, like)
        else:
            runs = codes.view(scales.numel(), -1)
            weights = dequantise_levels(runs, zeros.flatten(), scales.flatten(), pairs, like)
        return weights

    def table(self) -> Tensor:
        return _pairs(torch.arange(16.0, device="cpu"), low_first=True)


@dataclass(frozen=True, kw_only=True)
class AWQ(_Integers):
    name = "AWQ"

    def matrix_parts(self, rows: int, columns: int) -> dict[str, Shape]:
        return {"qweight": (columns, rows // 2), **self.group_parts(rows, columns)}

    def matrices(self, parts: Sequence[Tensor], rows: int, columns: int, like: Tensor) -> Tensor:
        *integers, scales, shifts = parts
        words, zeros = (each.view(torch.int32).mT.contiguous().flatten(0, 1) for each in integers)
        zeros = (zeros[:, None] >> shifts[:, None] & 15).float()
        scales = _scales(scales, self.scale_type).mT.contiguous().view(zeros.shape)
        runs = words.unflatten(1, (zeros.shape[2], -1))
        weights: Tensor = dequantise_awq(runs, zeros, scales, shifts, like)
        return weights

    def table(self) -> Tensor:
        """Returns where each of eight outputs lies in a word: the even ones come first."""
        return torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32, device="cpu")
