"""Reads safetensors files in ranges, and writes them in pieces.

The library parses and validates headers. It does not move the data: its torch reader cannot map a
file larger than the host's memory, and its writer needs all of a file's tensors on the host.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fsdp_trainer.errors import UserError
from fsdp_trainer.storage.mapping import file_identity
from fsdp_trainer.tensors import Extent

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_WRITE_BYTES = 16 << 20
INDEX = "model.safetensors.index.json"


def _meta_tensors(path: Path) -> dict[str, Tensor]:
    """Returns tensors in the order of their data, which has no gaps and ends with the file."""
    try:
        with safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.offset_keys()}
            return {
                name: torch.empty(part.get_shape(), dtype=_DTYPES[part.get_dtype()], device="meta")
                for name, part in parts.items()
            }
    except KeyError as error:
        raise UserError(f"{path}: has weights of type {error}, which cannot be trained.") from error
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: cannot be read as safetensors: {error}.") from error


class TensorFiles:
    """Serves one or more files as a TensorSource."""

    def __init__(self, paths: Iterable[Path | str]) -> None:
        self.layout = {Path(path): _meta_tensors(Path(path)) for path in paths}
        self.shapes = {n: tuple(t.shape) for file in self.layout.values() for n, t in file.items()}
        self._places: dict[str, tuple[Path, int]] = {}
        for path, tensors in self.layout.items():
            offset = path.stat().st_size
            for name, tensor in reversed(tensors.items()):
                offset -= tensor.nbytes
                self._places[name] = path, offset

    def extent(self, name: str) -> Extent:
        path, offset = self._places[name]
        return Extent(path, offset, self.layout[path][name].dtype)

    def origin(self) -> object:
        return [file_identity(path) for path in self.layout]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        path, offset = self._places[name]
        out = torch.empty(stop - start, dtype=self.layout[path][name].dtype)
        if stop > start:
            with path.open("rb") as file:
                file.seek(offset + start * out.itemsize)
                if file.readinto(out.view(torch.uint8).numpy().data) != out.nbytes:
                    raise UserError(f"{path}: was truncated while it was being read.")
        return out


def indexed_files(index: Path) -> list[str]:
    """Returns the weight files that a Hugging Face index lists."""
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{index}: is not an index of weights: {error}.") from error


def folder_tensors(folder: Path) -> TensorFiles:
    """Opens the weights of a Hugging Face folder, in one file or several."""
    names = indexed_files(folder / INDEX) if (folder / INDEX).exists() else ["model.safetensors"]
    return TensorFiles(folder / name for name in names)


def _header(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """Returns a file's first bytes, and where each tensor starts after them."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # Widest first keeps every tensor aligned, which readers that map the file need.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + tensor.nbytes
        header[name] = {
            "dtype": _NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, starts


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    for piece in tensor.detach().reshape(-1).view(torch.uint8).split(_WRITE_BYTES):
        yield piece.cpu().numpy().data


def file_pieces(
    layout: Mapping[str, Tensor], parts: Callable[[str], Iterable[Tensor]]
) -> Iterator[bytes | memoryview]:
    """Yields a file's bytes in order. `parts` gives each tensor of the layout, cut in any way."""
    header, starts = _header(layout)
    yield header
    for name in starts:
        for part in parts(name):
            yield from _pieces(part)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Writes through to the disk, and returns the file's SHA-256."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in file_pieces(tensors, lambda name: [tensors[name]]):
            file.write(piece)
            digest.update(piece)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def write_layout(
    layout: Mapping[Path, Mapping[str, Tensor]], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Fills files whose contents are given as meta tensors, holding one real tensor at a time."""
    places: dict[str, tuple[Path, int]] = {}
    for path, planned in layout.items():
        header, starts = _header(planned)
        path.write_bytes(header)
        places |= {name: (path, len(header) + start) for name, start in starts.items()}
    for name, tensor in tensors:
        path, offset = places.pop(name)
        if (tensor.shape, tensor.dtype) != (layout[path][name].shape, layout[path][name].dtype):
            raise RuntimeError(f"{name} differs from its planned shape or dtype.")
        with path.open("r+b") as file:
            file.seek(offset)
            file.writelines(_pieces(tensor))
    if places:
        raise RuntimeError(f"Planned tensors were not written: {list(places)}")
    for path in layout:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
