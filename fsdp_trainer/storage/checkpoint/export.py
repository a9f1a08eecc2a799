"""Writes a Hugging Face folder, holding at most 256 MiB of weights or one tensor at a time."""

from __future__ import annotations

import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from fsdp_trainer.config.migrations import upgrade_export
from fsdp_trainer.contracts import Export, Json, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.folder import writing
from fsdp_trainer.storage.tensor_files import INDEX, write_layout, write_tensors
from fsdp_trainer.tensors import PIECE

VERSION = 1
SIDECAR = "fsdp_trainer.json"
FILE_BYTES = 256 << 20
_OURS = "fsdp_trainer"
_DTYPE_KEYS = ("dtype", "torch_dtype")

Tensors = Iterable[tuple[str, Tensor]]
Layout = Mapping[str, Mapping[str, Tensor]]


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields a draft, which becomes `out` only if it is finished."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out: {out} is not empty. Choose a new folder.")
    out = out.resolve()
    draft = out.with_name(f".{out.name}.unfinished-{os.getpid()}")
    try:
        with writing(out):
            draft.mkdir(parents=True)
            yield draft
            draft.replace(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def staged(out: remote.Place) -> Iterator[Path]:
    """Yields a local name for a new folder.

    If `out` is in object storage, the folder is uploaded.
    """
    if isinstance(out, Path):
        yield out
        return
    if remote.objects(out):
        raise UserError(f"--out: {out} is not empty. Choose a new folder.")
    with remote.caching():
        remote.cache_folder().mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix="export-", dir=remote.cache_folder())
    with temporary:
        yield (folder := Path(temporary.name, "model"))
        # Nothing loads a folder that lacks its config, so that goes last.
        last = ("config.json", "adapter_config.json")
        for path in sorted(filter(Path.is_file, folder.rglob("*")), key=lambda p: p.name in last):
            remote.upload(path, out / path.relative_to(folder).as_posix())


def write_json(path: Path, contents: Json) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")


def cast(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Scalars keep their precision, and integers their type."""
    if dtype is None or not (tensor.is_floating_point() and tensor.ndim):
        return tensor
    out = tensor.to(dtype)
    if dtype == torch.float16 and not out.is_meta and out.isinf().sum() > tensor.isinf().sum():
        raise UserError(f"{name} has values too large for fp16. Export with --dtype bf16 or fp32.")
    return out


class CastStacks:
    """Casts stacks a piece at a time as they are read, so that none is ever whole in fp32."""

    def __init__(self, weights: TensorSource, stacks: Container[str], dtype: torch.dtype) -> None:
        self.shapes, self._weights = weights.shapes, weights
        self._stacks, self._dtype = stacks, dtype

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._stacks:
            return self._weights.read(name, start, stop)
        out, size = torch.empty(stop - start, dtype=self._dtype), math.prod(self.shapes[name][1:])
        step = size * max(1, PIECE // size)
        for at in range(start, stop, step):
            piece = self._weights.read(name, at, min(stop, at + step))
            out[at - start :][: len(piece)] = cast(name, piece, self._dtype)
        return out


def _batches(tensors: Tensors) -> Iterator[dict[str, Tensor]]:
    held: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if held and sum(t.nbytes for t in held.values()) + tensor.nbytes > FILE_BYTES:
            yield held
            held.clear()
        held[name] = tensor
    yield held


def _write_in_order(folder: Path, tensors: Tensors) -> Layout:
    parts = []
    for number, held in enumerate(_batches(tensors)):
        write_tensors(folder / str(number), held)
        parts.append({name: tensor.to("meta") for name, tensor in held.items()})
    layout = {}
    for number, part in enumerate(parts):
        suffix = f"-{number + 1:05d}-of-{len(parts):05d}" if len(parts) > 1 else ""
        layout[(folder / str(number)).rename(folder / f"model{suffix}.safetensors").name] = part
    return layout


def _wider_than_the_rest(layout: Layout) -> set[str]:
    """Returns what a 16-bit source holds in fp32, which its publisher did for a reason."""
    floats = {n: t for part in layout.values() for n, t in part.items() if t.is_floating_point()}
    wide = {name for name, tensor in floats.items() if tensor.dtype == torch.float32}
    narrow = sum(tensor.numel() for name, tensor in floats.items() if name not in wide)
    return wide if narrow > sum(floats[name].numel() for name in wide) else set()


def _write_weights(
    folder: Path, export: Export, dtype: torch.dtype | None, needs_fp32: Callable[[str], bool]
) -> list[Tensor]:
    """Returns what was written, as meta tensors."""
    wide = _wider_than_the_rest(export.layout or {})

    def typed(name: str, tensor: Tensor) -> Tensor:
        stays = dtype is not None and (name in wide or needs_fp32(name))
        return cast(name, tensor, torch.float32 if stays else dtype)

    if export.layout is None:
        layout = _write_in_order(folder, ((n, typed(n, t)) for n, t in export.tensors))
    else:
        layout = {
            file: {name: typed(name, tensor) for name, tensor in planned.items()}
            for file, planned in export.layout.items()
        }
        dtypes = {name: t.dtype for planned in layout.values() for name, t in planned.items()}
        tensors = ((n, cast(n, t, dtypes[n]).to(dtypes[n])) for n, t in export.tensors)
        write_layout({folder / file: planned for file, planned in layout.items()}, tensors)
    written = [tensor for planned in layout.values() for tensor in planned.values()]
    if list(layout) != ["model.safetensors"]:
        index = {name: file for file, planned in layout.items() for name in planned}
        size = sum(tensor.nbytes for tensor in written)
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": index})
    return written


def _with_dtype(config: Json, name: str) -> Json:
    """Sets the dtype under whichever key the config and its parts use for it."""
    parts = {k: _with_dtype(v, name) for k, v in config.items() if isinstance(v, dict)}
    return config | parts | {key: name for key in _DTYPE_KEYS if key in config}


def write_model(
    folder: Path,
    export: Export,
    recipe: Json,
    dtype: torch.dtype | None,
    needs_fp32: Callable[[str], bool] = lambda name: False,
) -> None:
    """`recipe` holds what we need to load the model again. With no `dtype`, nothing is cast."""
    written = _write_weights(folder, export, dtype, needs_fp32)
    for name, path in export.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    config, ours = export.config, {"model_type": _OURS, "version": VERSION, "recipe": recipe}
    if config is not None and (dtype or export.layout is None):
        floats = [tensor.dtype for tensor in written if tensor.is_floating_point()]
        widest = dtype or max([*floats, torch.bfloat16], key=lambda each: each.itemsize)
        stated = {} if config.keys() & _DTYPE_KEYS else {"dtype": None}
        config = _with_dtype(config | stated, str(widest).removeprefix("torch."))
    write_json(folder / "config.json", config or ours)
    if config is not None:
        write_json(folder / SIDECAR, ours)


def exported_recipe(folder: Path) -> Json | None:
    """Returns None for a folder that we did not write."""
    for path in (folder / SIDECAR, folder / "config.json"):
        if not path.is_file():
            continue
        try:
            contents = json.loads(path.read_bytes())
            if contents.get("model_type") != _OURS:
                continue
            version, recipe = int(contents["version"]), dict(contents["recipe"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path}: is damaged: {error}. Export the run again.") from error
        if version > VERSION:
            raise UserError(
                f"{folder} has export format {version}, and this fsdp-trainer reads up to "
                f"{VERSION}. Upgrade fsdp-trainer."
            )
        return upgrade_export(recipe)
    return None
