"""Shows a folder's tensors as a plain checkpoint would, and finds those that can stay packed."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.contracts import Json, Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf.files import Layout, locate, open_weights, read_config
from fsdp_trainer.models.hf.quantised import Method, Unreadable, find_quantised, method_of
from fsdp_trainer.packed import Format
from fsdp_trainer.packed.sources import Saved, SavedParts, Unpacked
from fsdp_trainer.runtime.private.transformers import Conversions
from fsdp_trainer.storage.mapping import file_identity
from fsdp_trainer.tensors import Layered

_PROBE = (2, 3)


@dataclass(frozen=True)
class Folder:
    files: TensorSource
    """The tensors as they are saved."""
    plain: TensorSource
    """Those, with each quantised weight's values in place of its parts."""
    layout: Layout
    """The files of a plain checkpoint of the same model."""
    quantised: Mapping[str, Saved]


def _conv_weights(model: Any) -> set[str]:
    """Returns the matrices that the model holds with a row for each input."""
    return {f"{path}.weight" for path, m in model.named_modules() if type(m).__name__ == "Conv1D"}


def _sixteen_bits(config: Json) -> torch.dtype:
    is_half = (config.get("dtype") or config.get("torch_dtype")) == "float16"
    return torch.float16 if is_half else torch.bfloat16


def _scan(
    paths: Sequence[Path], method: Method | None
) -> tuple[TensorSource, Layout, dict[str, Saved], dict[str, Tensor]]:
    files, layout = open_weights(list(paths))
    metas = {key: meta for tensors in layout.values() for key, meta in tensors.items()}
    return files, layout, *find_quantised(method, files, metas)


@lru_cache(maxsize=1)
def _scan_once(
    paths: tuple[Path, ...], config: str, identities: str
) -> tuple[TensorSource, Layout, dict[str, Saved], dict[str, Tensor]]:
    """A large mixture has 70,000 parts, and a run opens its files several times."""
    return _scan(paths, method_of(json.loads(config)))


def open_folder(model: Any, where: str, paths: list[Path]) -> Folder:
    """Opens the weight files of a folder or repository, for a meta model."""
    config = read_config(str(path)) if (path := locate(where, "config.json")) else {}
    try:
        if method := method_of(config):
            identities = json.dumps([file_identity(path) for path in paths])
            files, layout, found, others = _scan_once(tuple(paths), json.dumps(config), identities)
        else:
            files, layout, found, others = _scan(paths, None)
    except Unreadable as error:
        raise UserError(f"{where}: {error}") from error
    found, others = dict(found), dict(others)
    if method is None or not found:
        return Folder(files, files, layout, {})
    if method.owns_layout and (convs := _conv_weights(model)):
        table = Conversions(model)
        for key, saved in found.items():
            if table.route(key)[0] in convs:
                form = replace(saved.format, transposed=True)
                found[key] = Saved(form, saved.shape[::-1], saved.pieces)
    values = Unpacked(SavedParts(files, found), {k: (s.format, s.shape) for k, s in found.items()})
    plain = Layered(values, files)
    plain.shapes = {key: plain.shapes[key] for key in (*others, *found)}
    # Each weight takes the place of its first part.
    dtype, owners = _sixteen_bits(config), {s.first_piece: key for key, s in found.items()}
    others |= {key: torch.empty(s.shape, dtype=dtype, device="meta") for key, s in found.items()}
    layout = {
        file: {name: others[name] for key in keys if (name := owners.get(key, key)) in others}
        for file, keys in layout.items()
    }
    return Folder(files, plain, layout, found)


def stacked(weights: Mapping[str, Saved], convert: Any, name: str, shape: Shape) -> Saved | None:
    """Returns the weights as one stack, if converting them only lays them end to end.

    A trial on small matrices of distinct numbers shows whether it does, and in which order.
    """
    keys, first = list(weights), next(iter(weights.values()))
    alike = all((s.format, s.shape) == (first.format, first.shape) for s in weights.values())
    if not alike or first.format.transposed or (len(first.shape), len(shape)) != (2, 3):
        return None
    numbers = torch.arange(len(keys) * _PROBE[0] * _PROBE[1], device="cpu").view(-1, *_PROBE)
    try:
        made = convert(dict(zip(keys, numbers.double(), strict=True)).__getitem__)[name]
    except (RuntimeError, ValueError):  # The conversion needs the true sizes, so it does more.
        return None
    joined = len(keys) // shape[0]
    if made.shape != (shape[0], joined * _PROBE[0], _PROBE[1]):
        return None
    matrices = made.long().reshape(-1, *_PROBE)
    order = matrices[:, 0, 0] // numbers[0].numel()
    if not torch.equal(matrices, numbers[order]):
        return None
    in_order = [weights[keys[index]].pieces for index in order.tolist()]
    pieces = {suffix: [each[suffix][0] for each in in_order] for suffix in first.pieces}
    return Saved(replace(first.format, joined=joined), shape, pieces)


def promised_formats(model: Any, method: Method) -> dict[str, Format]:
    """Returns the formats that the config alone leads one to expect."""
    formats, convs = {}, _conv_weights(model)
    for name, value in model.named_parameters():
        module, is_conv = name.removesuffix(".weight"), name in convs and method.owns_layout
        shape = value.shape[::-1] if is_conv else value.shape
        if len(shape) > 1 and not method.skips(module) and (form := method.format(module, shape)):
            is_pair = len(shape) == 3 and "gate_up" in name and not form.transposed
            formats[name] = replace(form, transposed=form.transposed or is_conv, joined=1 + is_pair)
    return formats
