"""Every token layout comes down to integers at an offset in a file. This finds the offset."""

from __future__ import annotations

import os
import pickle
import struct
import zipfile
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import torch

from fsdp_trainer.data.files import DECOMPRESSORS, file_type, read_range, suffix
from fsdp_trainer.errors import UserError

TOKEN_SUFFIXES = (".bin", ".npy", ".pt", ".pth")

_LLMC_HEADER = 1024
_LLMC = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True, slots=True)
class Column:
    path: str
    offset: int
    dtype: np.dtype
    count: int

    def read(self, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        data = read_range(self.path, self.offset + start * size, (stop - start) * size)
        if len(data) != (stop - start) * size:
            raise UserError(f"{self.path}: was cut short while in use. Restore it, then resume.")
        return np.frombuffer(data, self.dtype)


@dataclass(frozen=True, slots=True)
class Bits:
    """Reads Arrow's booleans, eight to a byte."""

    packed: Column
    first: int

    def read(self, start: int, stop: int) -> np.ndarray:
        byte, bit = divmod(self.first + start, 8)
        packed = self.packed.read(byte, -(-(self.first + stop) // 8))
        return np.unpackbits(packed, bitorder="little")[bit : bit + stop - start]


@dataclass(frozen=True, slots=True)
class TokenShard:
    ids: Column
    labels: Column | None = None
    masks: tuple[Column | Bits, ...] = ()
    """A token is a target only where none of them is 0."""
    # Where a data set's rows begin: Arrow's offsets, or the length that they all have.
    rows: Column | int | None = None


def _filling(path: str, offset: int, dtype: np.dtype, count: int) -> Column:
    """Locates the tokens that a header promises, which must be exactly what follows it."""
    expected, size = offset + count * dtype.itemsize, os.path.getsize(path)
    if size != expected:
        raise UserError(
            f"{path}: should hold {count:,} tokens in {expected:,} bytes, but has {size:,}.\n"
            "It is cut short or damaged; copy it again."
        )
    return Column(path, offset, dtype, count)


def _check_vector(path: str, integers: bool, dtype: object, shape: tuple[int, ...]) -> None:
    if not integers:
        raise UserError(f"{path}: holds {dtype}, not token ids. Save them as plain integers.")
    if len(shape) != 1:
        raise UserError(f"{path}: has the shape {shape}. Save the ids in one dimension.")


def _npy(path: str, file: BinaryIO) -> Column:
    formats = np.lib.format
    try:
        old = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
        shape, _, dtype = read(file)
    except OSError:
        raise
    except Exception as error:  # The header is parsed as Python, which fails in many ways.
        raise UserError(f"{path}: is not a .npy file, or its header is damaged.") from error
    name = "pickled objects, which are never loaded" if dtype.hasobject else dtype
    _check_vector(path, dtype.kind in "iu", name, shape)
    return _filling(path, file.tell(), dtype, shape[0])


def _torch(path: str, file: BinaryIO) -> Column:
    zipped = file.read(4) == b"PK\x03\x04"
    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        old = "" if zipped else " Newer torch also refuses its format from before zip archives."
        raise UserError(
            f"{path}: is damaged, or is a pickle that could run code, so it is refused.{old}\n"
            "Save the ids as one plain tensor, or as .npy."
        ) from error
    except Exception as error:
        raise UserError(f"{path}: is not a whole file from torch.save. Copy it again.") from error
    if isinstance(tensor, dict):
        tensors = [value for value in tensor.values() if isinstance(value, torch.Tensor)]
        tensor = tensors[0] if len(tensors) == 1 else tensor
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise UserError(f"{path}: holds a {type(tensor).__name__}. Save one tensor of token ids.")
    integers = str(tensor.dtype).startswith(("torch.int", "torch.uint"))
    _check_vector(path, integers, tensor.dtype, tuple(tensor.shape))
    # The old format ends with its storage; the new one keeps it uncompressed in a zip.
    start, plain = os.path.getsize(path) - tensor.untyped_storage().nbytes(), True
    if zipped:
        with zipfile.ZipFile(file) as archive:
            storage, *others = (i for i in archive.infolist() if i.filename.split("/")[1] == "data")
            with archive.open(storage):  # This leaves the file at the member's first byte.
                start = file.tell()
        plain = not others and storage.compress_type == zipfile.ZIP_STORED
    dtype = tensor.numpy().dtype
    column = Column(path, start + int(tensor.storage_offset()) * dtype.itemsize, dtype, len(tensor))
    head = tensor[:64].numpy()
    if not (plain and tensor.is_contiguous() and np.array_equal(column.read(0, len(head)), head)):
        raise UserError(f"{path}: its ids are not stored in one run. Save `ids.clone()` alone.")
    return column


def _megatron(path: str, index: str) -> Column:
    head = read_range(index, 0, _MEGATRON.size).ljust(_MEGATRON.size, b"\0")
    magic, version, code, count, _ = _MEGATRON.unpack(head)
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in _MEGATRON_TYPES:
        raise UserError(
            f"{index}: is not a version 1 Megatron index of integers. Write the pair again."
        )
    dtype = np.dtype(_MEGATRON_TYPES[code])
    if os.path.getsize(index) < _MEGATRON.size + 12 * count:
        raise UserError(f"{index}: is cut short. Copy it again.")
    if count == 0:
        return _filling(path, 0, dtype, 0)
    (length,) = struct.unpack("<i", read_range(index, _MEGATRON.size + 4 * count - 4, 4))
    (offset,) = struct.unpack("<q", read_range(index, _MEGATRON.size + 12 * count - 8, 8))
    return _filling(path, 0, dtype, offset // dtype.itemsize + length)


def _headerless(path: str, head: bytes, token_type: str) -> Column:
    dtype = np.dtype("uint16" if token_type == "auto" else token_type)
    count, rest = divmod(os.path.getsize(path), dtype.itemsize)
    if rest:
        raise UserError(
            f"{path}: its size is not a whole number of {dtype} tokens.\n"
            "Copy it again if it was cut short, or set data.token_type."
        )
    halves = np.frombuffer(head, "<u2", len(head) // 4 * 2)
    # Wider ids would pass for valid uint16, with a near-zero after each.
    if token_type == "auto" and len(halves) >= 32 and halves[1::2].max() < 4 <= halves[::2].max():
        wide = "uint32" if halves[2::4].any() else "int64"
        raise UserError(
            f"{path}: has no header, and looks like {wide} rather than the usual uint16.\n"
            f"Set data.token_type={wide}, or data.token_type=uint16 if that is right."
        )
    return Column(path, 0, dtype, count)


def read_header(path: str, token_type: str = "auto") -> TokenShard:
    with open(path, "rb") as file:
        head = file.read(4096)
        file.seek(0)
        if file_type(head) in DECOMPRESSORS and not path.lower().endswith(".bin"):
            raise UserError(f"{path}: token files are read in place. Decompress it first.")
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{path}: is a Git LFS pointer. Run `git lfs pull`.")
        if head.startswith(b"\x93NUMPY") or suffix(path) == ".npy":
            return TokenShard(_npy(path, file))
        if suffix(path) != ".bin" or (head.startswith(b"PK\x03\x04") and b"data.pkl" in head):
            return TokenShard(_torch(path, file))
    if os.path.exists(index := os.path.splitext(path)[0] + ".idx"):
        return TokenShard(_megatron(path, index))
    magic, version, count = struct.unpack("<iiI", head[:12].ljust(12, b"\0"))
    if magic not in _LLMC:
        return TokenShard(_headerless(path, head, token_type))
    known, dtype = _LLMC[magic]
    if version != known:
        raise UserError(f"{path}: has llm.c's header version {version}; only {known} is known.")
    return TokenShard(_filling(path, _LLMC_HEADER, np.dtype(dtype), count))
