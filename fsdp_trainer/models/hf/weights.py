"""Maps saved weights to the model's weights in memory, and back, one tensor or stack at a time.

Saved names may lack a prefix, be older, or hold each expert apart. transformers' own table of
conversions says how they map.
"""

from __future__ import annotations

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.common.vocabulary import can_grow, grown
from fsdp_trainer.models.hf.files import summary, weight_files
from fsdp_trainer.models.hf.folder import Folder, open_folder, stacked
from fsdp_trainer.packed.sources import Saved, SavedParts, Unpacked
from fsdp_trainer.runtime.private.transformers import (
    Conversions,
    as_saved,
    ignored_on_load,
    natural_order,
)
from fsdp_trainer.storage.mapping import file_identity
from fsdp_trainer.tensors import (
    PIECE,
    Computed,
    Extent,
    Layered,
    extent,
    read_whole,
    stored_name,
    weight_shapes,
)

log = logging.getLogger(__name__)

# Older files hold these buffers, which are computed now.
_DERIVED = (r"\.inv_freq$", r"\.position_ids$", r"\.masked_bias$")


@dataclass(frozen=True)
class Link:
    """Joins saved tensors to the weights that they give: one for one, unless they are converted."""

    keys: list[str]
    shapes: dict[str, Shape]
    """By the model's names; a tied weight has its first. Empty if the model has no use for it."""
    convert: Callable[[Callable[[str], Tensor]], dict[str, Tensor]] | None = None


def links(model: nn.Module, saved: Mapping[str, Shape]) -> Iterator[Link]:
    needed, first = weight_shapes(model), dict[nn.Parameter, str]()
    tied_to = {
        stored_name(path): first.setdefault(value, stored_name(path))
        for path, value in model.named_parameters(remove_duplicate=False)
    }
    table = Conversions(model) if hasattr(model, "base_model_prefix") else None
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(saved, key=natural_order if table else None):
        name, pattern = table.route(key) if table else (key, None)
        if pattern is None:
            name = tied_to.get(name, name)
            yield Link([key], {name: saved[key]} if name in needed else {})
        else:
            groups[name][key] = pattern
    for name, patterns in groups.items():
        assert table is not None
        convert = partial(table.convert, name, patterns)
        try:
            made = convert(lambda key: torch.empty(saved[key], device="meta"))
        except (RuntimeError, ValueError) as error:
            raise UserError(f"its weights do not fit this model: {summary(error)}.") from error
        shapes = {name: tuple(value.shape) for name, value in made.items() if name in needed}
        yield Link(list(patterns), shapes, convert)


def checked_links(model: nn.Module, saved: Mapping[str, Shape], vocab_size: int) -> list[Link]:
    """Returns links that give every weight its shape, but for rows up to `vocab_size`."""
    needed = {name: s for name, s in weight_shapes(model).items() if ".lora_" not in name}
    found = list(links(model, saved))
    for link in found:
        for name, shape in link.shapes.items():
            if shape != needed[name] and not can_grow(shape, needed[name], vocab_size):
                raise UserError(
                    f"{name} has the shape {list(shape)}, but the model needs "
                    f"{list(needed[name])}. Give the model the sizes of these weights."
                )
    given = {name for link in found for name in link.shapes}
    if missing := [name for name in needed if name not in given]:
        raise UserError(
            f"lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "Its files are incomplete, or belong to another model."
        )
    return found


def _check_tie(files: TensorSource, one: str, other: str) -> None:
    size = math.prod(files.shapes[one])
    for start in range(0, size, 8 * PIECE):
        a, b = (files.read(key, start, min(size, start + 8 * PIECE)) for key in (one, other))
        if not torch.equal(a, b.to(a.dtype)):
            raise UserError(
                f"{one} and {other} differ, but the model ties them. Set "
                "model.config.tie_word_embeddings (for gpt, model.tie_embeddings) to false."
            )


class _Saved:
    """Shows a folder's tensors under the model's names."""

    def __init__(self, files: TensorSource, found: list[Link]) -> None:
        self.shapes = {name: shape for link in found for name, shape in link.shapes.items()}
        self._files, self._keys = files, dict[str, str]()
        converters = {name: link.convert for link in found for name in link.shapes if link.convert}
        self._converted = Computed(
            self.shapes, lambda name: converters[name](partial(read_whole, files))[name]
        )
        for link in found:
            for name in () if link.convert else link.shapes:
                if self._keys.setdefault(name, link.keys[0]) != link.keys[0]:
                    _check_tie(files, self._keys[name], link.keys[0])

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name in self._keys:
            return self._files.read(self._keys[name], start, stop)
        return self._converted.read(name, start, stop)

    def extent(self, name: str) -> Extent | None:
        return extent(self._files, self._keys[name]) if name in self._keys else None


class Pretrained:
    """Gives the weights that `model` needs. Nothing is fetched before the first read."""

    def __init__(self, model: nn.Module, where: str, vocab_size: int = 0) -> None:
        """Grows saved embeddings that are shorter than `vocab_size` to it."""
        self._model, self._where, self._vocab_size = model, where, vocab_size
        self.shapes = {name: s for name, s in weight_shapes(model).items() if ".lora_" not in name}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._opened.read(name, start, stop)

    def extent(self, name: str) -> Extent | None:
        return extent(self._opened, name)

    def origin(self) -> object:
        """The model's class says how tensors are converted, and the config how they are packed."""
        files = [self._paths[0].with_name("config.json"), *self._paths]
        identities = [file_identity(path) for path in files if path.exists()]
        return [type(self._model).__qualname__, self._vocab_size, identities]

    @cached_property
    def _paths(self) -> list[Path]:
        if not (paths := weight_files(self._where)):
            raise UserError(
                f"{self._where}: has neither model.safetensors nor pytorch_model.bin. "
                "To start from random weights, set model.pretrained=false."
            )
        return paths

    @cached_property
    def _folder(self) -> Folder:
        return open_folder(self._model, self._where, self._paths)

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self._where}: {error}") from error

    @cached_property
    def _links(self) -> list[Link]:
        shapes = self._folder.plain.shapes
        with self._naming_the_folder():
            return checked_links(self._model, shapes, self._vocab_size)

    @cached_property
    def packed(self) -> dict[str, Saved]:
        """Returns the weights that can be held as they are saved. One that a conversion cuts or
        shuffles cannot."""
        found, quantised = {}, self._folder.quantised
        for link in self._links:
            if len(link.shapes) == 1 and all(key in quantised for key in link.keys):
                ((name, shape),) = link.shapes.items()
                saved: Saved | None = quantised[link.keys[0]]
                if link.convert:
                    saved = stacked({k: quantised[k] for k in link.keys}, link.convert, name, shape)
                if saved and shape == self.shapes[name]:
                    found[name] = saved
        return found

    def parts(self) -> SavedParts:
        return SavedParts(self._folder.files, self.packed)

    @cached_property
    def _opened(self) -> TensorSource:
        files, found = self._folder.plain, self._links
        with self._naming_the_folder():
            saved: TensorSource = _Saved(files, found)
        if self.packed:  # A stack is then made an expert at a time, and not converted whole.
            forms = {name: (each.format, each.shape) for name, each in self.packed.items()}
            saved = Layered(Unpacked(self.parts(), forms), saved)
        expected = re.compile("|".join((*_DERIVED, *ignored_on_load(self._model))))
        unused = [link.keys[0] for link in found if not link.shapes]
        if unused := [key for key in unused if not expected.search(key)]:
            message = "%s: the model has no use for %d weights, such as %s."
            log.warning(message, self._where, len(unused), unused[0])
        return grown(saved, self.shapes, self._vocab_size)


def linked_tensors(model: Any, link: Link, weights: TensorSource) -> Iterator[tuple[str, Tensor]]:
    """Yields the link's saved tensors, made from the model's weights."""
    tensors = {name: read_whole(weights, name) for name in link.shapes}
    if link.convert:
        tensors = as_saved(model, tensors)
    # The two sets of keys differ at most by a renaming that all share, so they sort alike.
    values = (tensors.pop(key) for key in sorted(tensors, key=natural_order))
    return zip(link.keys, values, strict=True)


def saved_tensors(model: Any, weights: TensorSource) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors as `save_pretrained` names them, with at most one block in memory."""
    groups = defaultdict(list)
    for name in weight_shapes(model):
        # A conversion may join several of a block's weights, so those go together.
        block = re.match(r".*?\.\d+\.", name)
        groups[block[0] if block else name.rpartition(".")[0]].append(name)
    for names in groups.values():
        saved = as_saved(model, {name: read_whole(weights, name) for name in names})
        while saved:
            name, value = saved.popitem()
            # A view would keep its whole stack of experts alive.
            is_view = value.untyped_storage().nbytes() != value.nbytes
            yield name, (value.clone() if is_view else value).contiguous()
