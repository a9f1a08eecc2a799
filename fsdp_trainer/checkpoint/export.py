"""A Hugging Face folder: safetensors, config and tokenizer, written a file at a time."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fsdp_trainer.checkpoint.folder import writing
from fsdp_trainer.contracts import Export, Json, Tokenizer
from fsdp_trainer.errors import UserError
from fsdp_trainer.tensor_files import INDEX, write_tensors

VERSION = 1
SIDECAR = "fsdp_trainer.json"
_OURS = "fsdp_trainer"
FILE_BYTES = 256 << 20


def _files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    held: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if held and sum(t.nbytes for t in held.values()) + tensor.nbytes > FILE_BYTES:
            yield held
            held.clear()
        held[name] = tensor
    yield held


def _write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> torch.dtype:
    """Returns the widest floating-point type among them."""
    parts, size, widest = [], 0, torch.bfloat16
    for number, held in enumerate(_files(tensors)):
        write_tensors(folder / str(number), held)
        parts.append(list(held))
        size += sum(t.nbytes for t in held.values())
        types = [t.dtype for t in held.values() if t.is_floating_point()]
        widest = max([*types, widest], key=lambda dtype: dtype.itemsize)
    index: dict[str, str] = {}
    for number, names in enumerate(parts):
        suffix = f"-{number + 1:05d}-of-{len(parts):05d}" if len(parts) > 1 else ""
        file = (folder / str(number)).rename(folder / f"model{suffix}.safetensors")
        index |= dict.fromkeys(names, file.name)
    if len(parts) > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": index})
    return widest


def _write_json(path: Path, contents: Json) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")


def write_export(out: Path, export: Export, recipe: Json, tokenizer: Tokenizer | None) -> None:
    """`recipe` holds what we need to load the model again."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out: {out} is not empty. Choose a new folder.")
    out = out.resolve()
    draft = out.with_name(f".{out.name}.unfinished-{os.getpid()}")
    ours = {"model_type": _OURS, "version": VERSION, "recipe": recipe}
    try:
        with writing(out):
            draft.mkdir(parents=True)
            dtype = _write_weights(draft, export.tensors)
            for name, path in export.files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, draft / name)
            if tokenizer is not None:
                tokenizer.save(str(draft))
            if export.config is None:
                _write_json(draft / "config.json", ours)
            else:
                config = {**export.config, "dtype": str(dtype).removeprefix("torch.")}
                if tokenizer is not None and config.get("eos_token_id") is None:
                    config["eos_token_id"] = tokenizer.eos_id
                if config.get("max_position_embeddings", 0) is None:
                    config["max_position_embeddings"] = recipe["data"]["seq_len"]
                _write_json(draft / "config.json", config)
                _write_json(draft / SIDECAR, ours)
            draft.replace(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def exported_recipe(folder: Path) -> Json | None:
    """None for a folder that we did not write."""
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
        return recipe
    return None
