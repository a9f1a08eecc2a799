"""Keeps the model that a run started from, less its trained weights, to rebuild an export on.

A run keeps a copy, so that the original may move, change or go offline. The copy has the source's
small files, and in `.weights/` the layout of its weight files and the tensors that are not trained.
"""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.contracts import Export, Json, Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf import files
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.configs import build_meta_model, config_json, parse_values
from fsdp_trainer.models.hf.folder import open_folder
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.models.hf.quantised import unquantised
from fsdp_trainer.models.hf.saved_config import config_like, differences
from fsdp_trainer.models.hf.weights import checked_links, linked_tensors, links, saved_tensors
from fsdp_trainer.storage.tensor_files import TensorFiles, write_layout
from fsdp_trainer.tensors import Computed, InMemory, read_whole

log = logging.getLogger(__name__)

_LAYOUT, _UNTRAINED = ".weights/layout.json", ".weights/untrained.safetensors"


@dataclass(frozen=True)
class Source:
    section: HFConfig
    """Where it is, and whether its own code may run."""
    config: Json
    others: Mapping[str, Path] = field(default_factory=dict)
    layout: files.Layout = field(default_factory=dict)
    """Empty for a run that started from random weights."""
    untrained: TensorSource = field(default_factory=lambda: InMemory({}))
    """What the language model has no use for: a vision tower, multi-token prediction layers."""

    def meta_model(self, config: Json) -> Any:
        return build_meta_model(parse_values(config, self.section), self.section.trust_remote_code)

    def keep(self, folder: Path) -> None:
        """Writes the copy that `open_source` reads."""
        (folder / _LAYOUT).parent.mkdir(parents=True)
        for name, path in self.others.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        layout = {
            file: {n: [str(t.dtype).removeprefix("torch."), t.shape] for n, t in tensors.items()}
            for file, tensors in self.layout.items()
        }
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        (folder / _LAYOUT).write_text(json.dumps(layout))
        planned = {n: t for n, t in _merged(self.layout).items() if n in self.untrained.shapes}
        tensors = ((name, read_whole(self.untrained, name)) for name in planned)
        write_layout({folder / _UNTRAINED: planned}, tensors)

    def changed_keys(self, model: Any) -> list[str]:
        """Returns the settings in which a model computes something else than the source does."""
        before = config_json(self.meta_model(self.config))
        return [".".join(path) for path, _ in differences(before, config_json(model))]

    def export(self, model: Any, vocab_size: int, weights: TensorSource) -> Export:
        """Exports in this source's form, or raises UserError if the meta `model` is not of it."""
        config = config_like(
            self.config, config_json(model), lambda c: config_json(self.meta_model(c))
        )
        if not self.layout:
            return Export(config, saved_tensors(model, weights), self.others)
        used = [
            link for link in checked_links(model, _shapes(self.layout), vocab_size) if link.shapes
        ]
        # A tensor that is neither trained nor untrained belongs to a layer that was cut off.
        saved, shapes = _shapes(self.layout), dict(self.untrained.shapes)
        for link in used:
            # Only the vocabulary can have grown, and no conversion touches that.
            name = next(iter(link.shapes))
            shapes |= {k: saved[k] if link.convert else weights.shapes[name] for k in link.keys}
        layout = {
            file: {key: t.new_empty(shapes[key]) for key, t in tensors.items() if key in shapes}
            for file, tensors in self.layout.items()
        }

        def tensors() -> Iterator[tuple[str, Tensor]]:
            trained = {key for link in used for key in link.keys}
            for link in used:
                yield from linked_tensors(model, link, weights)
            for key in self.untrained.shapes.keys() - trained:
                yield key, read_whole(self.untrained, key)

        return Export(config, tensors(), self.others, {f: t for f, t in layout.items() if t})


def export_on_source(
    model: HFModel, weights: TensorSource, find: Callable[[], Source | None]
) -> Export:
    """Exports in the source's form, or the language model alone if no source can be read."""
    try:
        if source := find():
            return source.export(model.meta_model(), model.vocab_size, weights)
    except UserError as error:
        log.warning(
            "The export lacks its source's other files, untrained parts and dtypes. If the source "
            "has moved, export again with model.path=PATH. The source: %s",
            str(error).partition("\n")[0],
        )
    return model.export(weights)


def _merged(layout: files.Layout) -> dict[str, Tensor]:
    return {name: tensor for tensors in layout.values() for name, tensor in tensors.items()}


def _shapes(layout: files.Layout) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in _merged(layout).items()}


def _read_layout(path: Path) -> files.Layout:
    try:
        return {
            Path(file).name: {
                name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
                for name, (dtype, shape) in tensors.items()
            }
            for file, tensors in json.loads(path.read_bytes()).items()
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: is damaged: {error}.") from error


def open_source(section: HFConfig) -> Source:
    """Opens `section.path`: a repository, a folder, a config file or a run's copy."""
    assert section.path is not None
    config, folder = unquantised(files.read_config(section.path)), Path(section.path).expanduser()
    if folder.is_file() or not section.pretrained:
        has_code = "auto_map" in config and not folder.is_file()
        return Source(section, config, files.other_files(section.path) if has_code else {})
    others = files.other_files(section.path)
    if (folder / _LAYOUT).is_file():
        kept = TensorFiles([folder / _UNTRAINED])
        return Source(section, config, others, _read_layout(folder / _LAYOUT), kept)
    model = Source(section, config).meta_model(config)
    opened = open_folder(model, section.path, files.weight_files(section.path))
    saved, layout = opened.plain, opened.layout
    found = links(model, saved.shapes)
    unused = {key: saved.shapes[key] for link in found if not link.shapes for key in link.keys}
    untrained = Computed(unused, lambda key: read_whole(saved, key))
    return Source(section, config, others, layout, untrained)
