"""Finds and opens the files of a Hugging Face folder or repository."""

from __future__ import annotations

import json
import logging
import os
import pickle
import re
import zipfile
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fsdp_trainer.contracts import Json, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.private.transformers import download
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.tensor_files import TensorFiles, indexed_files
from fsdp_trainer.tensors import Computed

log = logging.getLogger(__name__)

Layout = dict[str, dict[str, Tensor]]
"""Meta tensors by name, for each weight file."""

# The recipes' models, so that planning and benchmarks need no download.
_SHIPPED = {
    "Qwen/Qwen3-1.7B": "qwen3-1.7b.json",
    "Qwen/Qwen3-8B": "qwen3-8b.json",
    "Qwen/Qwen3-1.7B-Base": "qwen3-1.7b-base.json",
    "Qwen/Qwen3-8B-Base": "qwen3-8b-base.json",
    "Qwen/Qwen3-30B-A3B": "qwen3-30b-a3b.json",
    "openai/gpt-oss-20b": "gpt-oss-20b.json",
}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# What a model is known to need. Its folder may be a user's own, and hold anything else too.
_KNOWN = re.compile(
    r"(generation|tokenizer|processor|(video_)?preprocessor)_config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|tekken|vocab)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|tiktoken|spiece|spm|ice_text|sentencepiece(\.bpe)?)\.model(\.v\d\w*)?"
    r"|[\w.-]+\.tiktoken|chat_template\.(jinja|json)|additional_chat_templates/\w[\w.-]*\.jinja"
    r"|(?i:(readme|notice|copying|us(ag)?e_policy|(model_)?licen[sc]e([-_](model|code|apache|mit))?)"
    r"(\.md|\.txt)?)|\.gitattributes"
)
_LARGEST_FILE = 64 << 20


def summary(error: BaseException) -> str:
    """Returns the start of a library's message, which may run to pages."""
    return " ".join(" ".join(str(error).strip().splitlines()[:2]).split())[:300].rstrip(".")


def read_config(where: str) -> Json:
    """Returns config.json as it was saved."""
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


def is_unknown_repository(name: str) -> bool:
    """Says whether only the Hub can tell what the name stands for."""
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists()
    return bool(is_name) and name not in _SHIPPED


def locate(where: str, name: str) -> Path | None:
    """Returns a file of a folder, or of a repository, from which it is then downloaded."""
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


def has_weights_here(where: str) -> bool:
    """Says whether `weight_files` would find them all with nothing to download."""
    folder = remote.copy_of(remote.place(where))
    if not (remote.is_url(where) or folder.is_dir()):
        from huggingface_hub import try_to_load_from_cache

        names = (name + index for name in _WEIGHT_FILES for index in ("", ".index.json"))
        cached = (try_to_load_from_cache(where, name) for name in names)
        folder = next((Path(path).parent for path in cached if isinstance(path, str)), folder)
    with suppress(UserError):
        return folder.is_dir() and bool(weight_files(str(folder)))
    return False


def _load_torch_file(path: Path) -> dict[str, Tensor]:
    try:
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError) as error:
        raise UserError(
            f"{path}: is damaged, or holds more than tensors and so could run code. Newer torch "
            "also refuses its format from before zip archives. "
            "Use the model's safetensors."
        ) from error


def open_weights(paths: list[Path]) -> tuple[TensorSource, Layout]:
    """Returns the files' tensors, and their layout under the names that safetensors files would
    have."""
    if all(path.suffix == ".safetensors" for path in paths):
        files = TensorFiles(paths)
        return files, {path.name: tensors for path, tensors in files.layout.items()}
    layout = {path: {n: t.to("meta") for n, t in _load_torch_file(path).items()} for path in paths}
    homes = {name: path for path, tensors in layout.items() for name in tensors}
    shapes = {name: tuple(layout[path][name].shape) for name, path in homes.items()}
    # Mapped anew for each tensor, because the pages of a live mapping stay resident.
    source = Computed(shapes, lambda name: _load_torch_file(homes[name])[name])
    return source, {f"{p.stem.removeprefix('pytorch_')}.safetensors": t for p, t in layout.items()}


def _listing(where: str) -> list[str]:
    if remote.is_url(where):
        return list(remote.objects(remote.Url.parse(where)))
    if (folder := Path(where).expanduser()).is_dir():
        paths = (*folder.glob("*"), *folder.glob("additional_chat_templates/*"))
        return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    from huggingface_hub import list_repo_files

    return list_repo_files(where)


def _named_modules(settings: object) -> Iterator[str]:
    """Yields the modules of every `auto_map`, whose entries are `module.Class` or lists of them."""
    if isinstance(settings, dict):
        yield from re.findall(r'"([\w-]+)\.\w+"', json.dumps(settings.get("auto_map")))
        for part in settings.values():
            yield from _named_modules(part)


def _own_code(where: str, names: Container[str], configs: Iterable[Path]) -> dict[str, Path]:
    """Returns the modules that the configs name, and those that they import."""
    from transformers.dynamic_module_utils import get_relative_imports

    wanted: list[str] = []
    for config in configs:
        with suppress(ValueError):  # Whatever needs a damaged file will say so.
            wanted += _named_modules(json.loads(config.read_bytes()))
    found: dict[str, Path] = {}
    while wanted:
        name = f"{wanted.pop()}.py"
        if name in names and name not in found and (path := locate(where, name)):
            found[name] = path
            wanted += get_relative_imports(path)
    return found


def other_files(where: str) -> dict[str, Path]:
    """Returns what stays true of a model when its weights change: tokenizer, licence, code and so
    on."""
    config = locate(where, "config.json")
    try:
        names = _listing(where)
    except Exception as error:  # The Hub's HTTP client raises types of its own.
        if config is None or remote.is_url(where) or Path(where).expanduser().is_dir():
            raise
        log.warning("%s: only its cached files are kept: %s.", where, summary(error))
        return other_files(str(config.parent))
    found = {
        name: path for name in names if _KNOWN.fullmatch(name) and (path := locate(where, name))
    }
    configs = [path for name, path in found.items() if name.endswith("_config.json")]
    return found | _own_code(where, names, [config, *configs] if config else configs)
