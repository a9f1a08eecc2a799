"""Finds and opens the files of a Hugging Face folder or repository."""

from __future__ import annotations

import json
import logging
import os
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from fsdp_trainer import remote
from fsdp_trainer.contracts import Json, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.private.transformers import download
from fsdp_trainer.tensor_files import TensorFiles, indexed_files
from fsdp_trainer.tensors import Computed

log = logging.getLogger(__name__)

Layout = dict[str, dict[str, Tensor]]
"""Meta tensors by name, for each weight file."""

# The recipes' models, so that planning and benchmarks need no download.
_SHIPPED = {
    "Qwen/Qwen3-1.7B-Base": "qwen3-1.7b-base.json",
    "Qwen/Qwen3-8B-Base": "qwen3-8b-base.json",
}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ANY_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|distcp|h5|keras|msgpack|npz|ot|gguf|tflite|mlmodel|nemo"
    r"|onnx(_data\w*|\.data)?)(\.index(\.json)?|\.data-\d+-of-\d+)?$"
)
# These describe the old weights, or a run that made them.
_STALE = ("config.json", "fsdp_trainer.json", "adapter_config.json", "trainer_state.json")
_LARGEST_FILE = 64 << 20


def summary(error: BaseException) -> str:
    """The start of a library's message, which may run to pages."""
    return " ".join(" ".join(str(error).strip().splitlines()[:2]).split())[:300].rstrip(".")


def read_config(where: str) -> Json:
    """config.json as it was saved."""
    file: Path | str | None = (path := Path(where).expanduser())
    try:
        if path.is_dir() or remote.is_url(where):
            file = remote.local(remote.place(where) / "config.json")
        elif where in _SHIPPED:
            file = Path(__file__).with_name(_SHIPPED[where])
        elif not (path.exists() or path.suffix == ".json" or where.startswith(("/", ".", "~"))):
            file = download(where, "config.json")
        if file and os.path.getsize(file) > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE >> 20} MiB, the limit for a config")
        return dict(json.loads(Path(file).read_bytes())) if file else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"model.path: no config can be read from {where}: {summary(error)}.\n"
            "Give a Hugging Face name, a folder that holds config.json, or that file. "
            "If a run's base model has moved, give its new place with model.path=PATH."
        ) from error


def locate(where: str, name: str) -> Path | None:
    """A file of a folder, or of a repository, from which it is then downloaded."""
    if remote.is_url(where) or Path(where).expanduser().is_dir():
        file = remote.local_if_there(remote.place(where) / name)
        return file if file.exists() else None
    try:
        found = download(where, name)
    except (OSError, ValueError) as error:
        raise UserError(f"{where}: {name} cannot be fetched: {summary(error)}.") from error
    return Path(found) if found else None


def weight_files(where: str) -> list[Path]:
    for name in _WEIGHT_FILES:
        if single := locate(where, name):
            return [single]
        if index := locate(where, f"{name}.index.json"):
            found = {part: locate(where, part) for part in indexed_files(index)}
            if absent := [part for part, path in found.items() if path is None]:
                raise UserError(f"{where}: lacks {absent[0]}, which {index.name} lists.")
            return [path for path in found.values() if path]
    return []


def _load_torch_file(path: Path) -> dict[str, Tensor]:
    try:
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError) as error:
        raise UserError(
            f"{path}: is damaged, or holds more than tensors and so could run code. "
            "Use the model's safetensors."
        ) from error


def open_weights(paths: list[Path]) -> tuple[TensorSource, Layout]:
    """The files' tensors, and their layout under the names that safetensors files would have."""
    if all(path.suffix == ".safetensors" for path in paths):
        files = TensorFiles(paths)
        return files, {path.name: tensors for path, tensors in files.layout.items()}
    layout = {path: {n: t.to("meta") for n, t in _load_torch_file(path).items()} for path in paths}
    homes = {name: path for path, tensors in layout.items() for name in tensors}
    shapes = {name: tuple(layout[path][name].shape) for name, path in homes.items()}
    # Mapped anew for each tensor, because the pages of a live mapping stay resident.
    source = Computed(shapes, lambda name: _load_torch_file(homes[name])[name])
    return source, {f"{p.stem.removeprefix('pytorch_')}.safetensors": t for p, t in layout.items()}


def _walk(folder: Path) -> Iterator[str]:
    for root, folders, names in os.walk(folder):
        is_run = root != str(folder) and ".lock" in names
        folders[:] = [name for name in folders if not (is_run or name.startswith((".", "__")))]
        if not is_run:
            yield from (Path(root, name).relative_to(folder).as_posix() for name in names)


def _worth_keeping(names: Iterable[str]) -> list[str]:
    """Not weights in any format, nor subfolders that hold some (onnx/, checkpoint-500/)."""
    paths = [PurePosixPath(name) for name in names]
    stale = {path.parts[0] for path in paths if _ANY_WEIGHTS.search(path.name)}.union(_STALE)
    return [
        str(path)
        for path in paths
        if path.parts[0] not in stale and (path.name[0] != "." or path.name == ".gitattributes")
    ]


def other_files(where: str) -> dict[str, Path]:
    """What stays true of a model when its weights change: tokenizer, licence, code and so on."""
    if remote.is_url(where):
        names = _worth_keeping(remote.objects(url := remote.Url.parse(where)))
        folder = remote.local(url, names.__contains__)
        found = {name: folder / name for name in names}
    elif (folder := Path(where).expanduser()).is_dir():
        found = {name: folder / name for name in _worth_keeping(_walk(folder))}
    else:
        from huggingface_hub import hf_hub_download, list_repo_files

        try:
            names = _worth_keeping(list_repo_files(where))
            found = {name: Path(hf_hub_download(where, name)) for name in names}
        except Exception as error:  # Its HTTP client raises types of its own.
            log.warning("%s: only its cached files are kept: %s.", where, summary(error))
            cached = locate(where, "config.json")
            return other_files(str(cached.parent)) if cached else {}
    found = {name: path for name, path in found.items() if path.is_file()}
    if large := [name for name, path in found.items() if path.stat().st_size > _LARGEST_FILE]:
        log.warning("%s: files over 64 MiB are left out of exports: %s.", where, ", ".join(large))
    return {name: path for name, path in found.items() if name not in large}
