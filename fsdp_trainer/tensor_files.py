"""safetensors files, read in ranges and written in pieces.

safetensors' own reader maps a file, so every page read stays resident, and it slices by dimension
rather than by flat range. Its writer first copies every tensor to the host. The format is a JSON
header and raw bytes, which makes a seek enough.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fsdp_trainer.contracts import Shape
from fsdp_trainer.errors import UserError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_MAX_HEADER = 100_000_000
_WRITE_BYTES = 16 << 20
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class _Entry:
    path: Path
    offset: int
    dtype: torch.dtype
    shape: Shape


def _read_header(path: Path) -> dict[str, _Entry]:
    entries = {}
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            if size > _MAX_HEADER:
                raise ValueError("it has no valid header")
            header = json.loads(file.read(size))
        header.pop("__metadata__", None)
        length = path.stat().st_size
        for name, item in header.items():
            if item["dtype"] not in _DTYPES:
                raise ValueError(f"{name} has the type {item['dtype']}, which cannot be trained")
            offset = 8 + size + item["data_offsets"][0]
            entry = _Entry(path, offset, _DTYPES[item["dtype"]], tuple(item["shape"]))
            if offset + math.prod(entry.shape) * entry.dtype.itemsize > length:
                raise ValueError("it is cut short")
            entries[name] = entry
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: cannot be read as safetensors: {error}.") from error
    return entries


class TensorFiles:
    """A TensorSource over one or more files."""

    def __init__(self, paths: Iterable[Path | str]) -> None:
        self._entries = {
            name: entry for path in paths for name, entry in _read_header(Path(path)).items()
        }
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        entry = self._entries[name]
        out = torch.empty(stop - start, dtype=entry.dtype)
        if stop > start:
            with entry.path.open("rb") as file:
                file.seek(entry.offset + start * entry.dtype.itemsize)
                if file.readinto(out.view(torch.uint8).numpy().data) != out.nbytes:
                    raise UserError(f"{entry.path}: was cut short while it was being read.")
        return out


def folder_tensors(folder: Path | str) -> TensorFiles:
    """The weights of a Hugging Face folder, in one file or several."""
    folder = Path(folder)
    if not (folder / INDEX).exists():
        return TensorFiles([folder / "model.safetensors"])
    try:
        names = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / INDEX}: is not an index of weights: {error}.") from error
    return TensorFiles(folder / name for name in sorted(names))


def _encode(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    # Widest first keeps every tensor aligned, which readers that map the file need.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": _NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        for piece in tensor.detach().reshape(-1).view(torch.uint8).split(_WRITE_BYTES):
            yield piece.cpu().numpy().data


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Write through to the disk, and return the file's SHA-256."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in _encode(tensors):
            file.write(piece)
            digest.update(piece)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()
