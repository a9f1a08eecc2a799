"""Hugging Face folders as sources of tensors, under the names that the model has in memory.

The files' names may lack a prefix, be older, or hold each expert apart. transformers' own table
of conversions says how they map; we apply it to one tensor at a time.
"""

from __future__ import annotations

import copy
import json
import logging
import math
import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf.configs import summary
from fsdp_trainer.tensor_files import TensorFiles
from fsdp_trainer.tensors import PIECE, Computed, Layered, read_whole, stored_name, weight_shapes

log = logging.getLogger(__name__)

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# Older files hold these buffers, which are computed now.
_DERIVED = (r"\.inv_freq$", r"\.position_ids$", r"\.masked_bias$")


def _locate(where: str, name: str) -> Path | None:
    """A file of a folder, or of a repository, from which it is then downloaded."""
    if (folder := Path(where).expanduser()).is_dir():
        return folder / name if (folder / name).exists() else None
    from transformers.utils import cached_file

    try:
        found = cached_file(where, name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{where}: {name} cannot be fetched: {summary(error)}.") from error
    return Path(found) if found else None


def _weight_files(where: str) -> list[Path]:
    for name in _WEIGHT_FILES:
        if single := _locate(where, name):
            return [single]
        if index := _locate(where, f"{name}.index.json"):
            try:
                parts = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UserError(f"{index}: is not an index of weights: {error}.") from error
            found = {part: _locate(where, part) for part in parts}
            if absent := [part for part, path in found.items() if path is None]:
                raise UserError(f"{where}: lacks {absent[0]}, which {index.name} lists.")
            return [path for path in found.values() if path]
    raise UserError(
        f"{where}: has neither {' nor '.join(_WEIGHT_FILES)}. "
        "To start from random weights, set model.pretrained=false."
    )


def _torch_file(path: Path) -> TensorSource:
    def load() -> dict[str, Tensor]:
        try:
            # Files from before torch 1.6 are not archives, and cannot be mapped.
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            return {name: value for name, value in state.items() if isinstance(value, Tensor)}
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError) as error:
            raise UserError(
                f"{path}: is damaged, or holds more than tensors and so could run code. "
                "Use the model's safetensors."
            ) from error

    # Mapped anew for each tensor, because the pages of a live mapping stay resident.
    return Computed({name: tuple(t.shape) for name, t in load().items()}, lambda n: load()[n])


def _open(where: str) -> TensorSource:
    paths = _weight_files(where)
    if all(path.suffix == ".safetensors" for path in paths):
        return TensorFiles(paths)
    return Layered(*map(_torch_file, paths))


def _convert(
    model: Any, name: str, rule: Any, keys: Sequence[tuple[str, str]], get: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    rule = copy.deepcopy(rule)
    for key, pattern in keys:
        rule.add_tensor(name, key, pattern, partial(get, key))
    made = rule.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def _routes(model: Any, files: TensorSource) -> Iterator[tuple[str, TensorSource, str]]:
    """For everything in the files: its name in memory, a source, and its name in that source."""
    if not hasattr(model, "base_model_prefix"):
        yield from ((key, files, key) for key in files.shapes)
        return
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    table = get_model_conversion_mapping(model)
    state, prefix = model.state_dict(), model.base_model_prefix
    renames = [rule for rule in table if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in table if isinstance(rule, loading.WeightConverter)]
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for key in sorted(files.shapes, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renames, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if pattern is None or name not in state:
            yield name, files, key
        else:
            groups[name].append((key, pattern))

    rules = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    shapes, makers = {}, {}
    for name, keys in groups.items():
        make = partial(_convert, model, name, rules[keys[0][1]], keys)
        for made, value in make(lambda key: torch.empty(files.shapes[key], device="meta")).items():
            shapes[made], makers[made] = tuple(value.shape), make
    converted = Computed(shapes, lambda name: makers[name](partial(read_whole, files))[name])
    yield from ((name, converted, name) for name in shapes)


class Folder:
    """The weights that `model` needs. Nothing is opened or downloaded before the first read."""

    def __init__(self, model: nn.Module, where: str) -> None:
        self._model, self._where = model, where
        self.shapes: Mapping[str, Shape] = {
            name: shape for name, shape in weight_shapes(model).items() if ".lora_" not in name
        }
        first: dict[nn.Parameter, str] = {}
        self._tied_to = {
            stored_name(path): first.setdefault(value, stored_name(path))
            for path, value in model.named_parameters(remove_duplicate=False)
        }

    def read(self, name: str, start: int, stop: int) -> Tensor:
        source, key = self._found[name]
        return source.read(key, start, stop)

    @cached_property
    def _found(self) -> dict[str, tuple[TensorSource, str]]:
        found: dict[str, tuple[TensorSource, str]] = {}
        unused = []
        try:
            routes = list(_routes(self._model, _open(self._where)))
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"{self._where}: its weights do not fit this model: {summary(error)}."
            ) from error
        for alias, source, key in routes:
            name = self._tied_to.get(alias, alias)
            if name not in self.shapes:
                unused.append(key)
            elif source.shapes[key] != self.shapes[name]:
                raise UserError(
                    f"{self._where}: {key} has the shape {list(source.shapes[key])}, but the model "
                    f"needs {list(self.shapes[name])}. Give the model the sizes of these weights."
                )
            elif name in found:
                self._check_tie(found[name], (source, key), math.prod(self.shapes[name]))
            else:
                found[name] = source, key
        if missing := [name for name in self.shapes if name not in found]:
            raise UserError(
                f"{self._where}: lacks {len(missing)} of the model's weights, such as "
                f"{missing[0]}. Its files are incomplete, or belong to another model."
            )
        expected = (*_DERIVED, *getattr(self._model, "_keys_to_ignore_on_load_unexpected", ()))
        if unused := [key for key in unused if not any(re.search(p, key) for p in expected)]:
            log.warning(
                "%s: the model has no use for %d weights, such as %s.",
                self._where,
                len(unused),
                unused[0],
            )
        return found

    def _check_tie(
        self, one: tuple[TensorSource, str], other: tuple[TensorSource, str], size: int
    ) -> None:
        for start in range(0, size, 8 * PIECE):
            a, b = (
                source.read(key, start, min(size, start + 8 * PIECE))
                for source, key in (one, other)
            )
            if not torch.equal(a, b.to(a.dtype)):
                raise UserError(
                    f"{self._where}: {one[1]} and {other[1]} differ, but the model ties them. Set "
                    "model.config.tie_word_embeddings (for gpt, model.tie_embeddings) to false."
                )


def saved_tensors(model: Any, weights: TensorSource) -> Iterator[tuple[str, Tensor]]:
    """In the layout that `save_pretrained` writes, with at most one block in memory."""
    from transformers.core_model_loading import revert_weight_conversion

    groups = defaultdict(list)
    for name in weight_shapes(model):
        # A conversion may join several of a block's weights, so those go together.
        block = re.match(r".*?\.\d+\.", name)
        groups[block[0] if block else name.rpartition(".")[0]].append(name)
    for names in groups.values():
        saved = revert_weight_conversion(model, {n: read_whole(weights, n) for n in names})
        while saved:
            name, value = saved.popitem()
            # safetensors refuses tensors that share memory, as the experts of a stack do.
            is_part = value.untyped_storage().nbytes() != value.nbytes
            yield name, (value.clone() if is_part else value).contiguous()
