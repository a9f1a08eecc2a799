"""The blocks' frozen matrices and stacks of experts, held in a quantised format.

Those of a quantised checkpoint stay as they are stored. Under `adapter.base=nf4`, which is QLoRA,
those of a plain one are rounded to NF4 as they load.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel, Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels.nf4 import GROUP, ROW, dequantise_nf4, level_pairs, quantise_nf4
from fsdp_trainer.packed import Format, PackedWeight, pack, packed_weight, part_name
from fsdp_trainer.packed.formats import NF4
from fsdp_trainer.packed.sources import Unpacked
from fsdp_trainer.tensors import (
    PIECE,
    Computed,
    Layered,
    compute_dtype,
    expert_stacks,
    read_whole,
    stored_name,
    to_autocast,
    weight_shapes,
)
from fsdp_trainer.transforms.adapter_targets import forward_code, linear_layers
from fsdp_trainer.transforms.dora import is_transposed

# Rounding in a router would send tokens to other experts.
_ROUTER = re.compile(r"(gate|router)(\.|$)")


def _quantisable(model: LanguageModel) -> dict[str, tuple[nn.Module, str]]:
    """Returns each weight's owner and key, by stored name, alike with and without adapters."""
    places = {}
    for path, layer in linear_layers(model).items():
        parent, _, name = path.rpartition(".")
        owner: Any = type(model.get_submodule(parent))
        if f"self.{name}.weight" not in forward_code(owner) and not _ROUTER.search(path):
            places[stored_name(f"{path}.weight")] = layer, "weight"
    inside = {value for block in model.blocks() for value in block.parameters()}
    for path, (module, key) in expert_stacks(model).items():
        if module.get_parameter(key) in inside:
            places[stored_name(path)] = module, key
    uses = Counter(value for _, value in model.named_parameters(remove_duplicate=False))
    return {
        name: (module, key)
        for name, (module, key) in places.items()
        if uses[module.get_parameter(key)] == 1
        and name.rpartition(".")[0] not in model.bypassed_layers()
    }


def _formats(model: LanguageModel, base: str) -> dict[str, Format]:
    """Returns the format of each weight to pack. What a checkpoint leaves unquantised stays so."""
    if stored := model.stored_formats:
        return {name: stored[name] for name in _quantisable(model) if name in stored}
    places = _quantisable(model) if base == "nf4" else {}
    shapes = {name: module.get_parameter(key).shape for name, (module, key) in places.items()}
    return {name: NF4() for name, shape in shapes.items() if math.prod(shape[-2:]) % GROUP == 0}


class _Product(torch.autograd.Function):
    """Keeps only the packed weight for the backward pass, which dequantises it again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, form: Format, shape: Shape, transposed: bool, *tensors: Any
    ) -> Tensor:
        bias, *parts = tensors
        ctx.save_for_backward(*parts)
        ctx.form, ctx.shape, ctx.transposed = form, shape, transposed
        weight = PackedWeight(form, shape, tuple(parts)).matrix(x)
        return F.linear(x, weight.T if transposed else weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = tuple(ctx.saved_tensors)
        weight = PackedWeight(ctx.form, ctx.shape, parts).matrix(grad)
        return grad @ (weight.T if ctx.transposed else weight), *[None] * (4 + len(parts))


def _linear(layer: Any, x: Tensor) -> Tensor:
    rows, weight = to_autocast(x).reshape(-1, x.shape[-1]), packed_weight(layer, "weight")
    assert weight is not None
    out: Tensor = _Product.apply(
        rows, weight.format, weight.shape, is_transposed(layer), layer.bias, *weight.parts
    )
    return out.view(*x.shape[:-1], out.shape[-1])


class _WithStacks:
    """Stands for a module of experts during one call. Setting the stacks on the module itself
    would be a side effect, which the compiler cannot recompute."""

    def __init__(self, module: Any, like: Tensor) -> None:
        self._module = module
        for key in module.packed_weights:
            if stack := packed_weight(module, key):
                setattr(self, key, stack.matrix(like))

    def __getattr__(self, name: str) -> Any:
        return {} if name == "packed_weights" else getattr(self._module, name)


def _experts(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    like = x.new_empty(0, 0, dtype=compute_dtype(x))
    return type(module).forward(_WithStacks(module, like), x, *args, **kwargs)


def _recomputed_experts(*args: Any, **kwargs: Any) -> Any:
    """Recomputes the experts, or every block's stacks would be kept for the backward pass."""
    return checkpoint(_experts, *args, use_reentrant=False, **kwargs)


def quantise_base(model: LanguageModel, config: Config) -> None:
    """Packs the meta model's frozen matrices, once the adapters are in."""
    if config.adapter.kind != "none":
        pack_blocks(model, config)


def pack_blocks(model: LanguageModel, config: Config) -> None:
    if config.adapter.base == "full" and not model.stored_formats:
        return
    flops = model.flops_per_token
    unpacked_flops = flops(1)
    places, formats = _quantisable(model), _formats(model, config.adapter.base)
    if not formats and not model.stored_formats:
        raise UserError(
            "adapter.base=nf4 has no weight to work on: this model's blocks have no plain linear "
            f"layer whose size is a multiple of {GROUP}. Set adapter.base=full."
        )
    experts = _recomputed_experts if config.recompute == "none" else _experts
    grouped = set(model.expert_layers())  # These dequantise a few experts at a time themselves.
    for name, form in formats.items():
        module, key = places[name]
        is_linear = module.get_parameter(key).ndim == 2
        pack(module, key, form)
        if module not in grouped:
            module.forward = MethodType(_linear if is_linear else experts, module)
    # A model counts its FLOPs from its parameters' sizes.
    miscounted = unpacked_flops - flops(1)
    vars(model)["flops_per_token"] = lambda length: flops(length) + miscounted


@dataclass(frozen=True)
class _InNF4:
    """The parts of some of `source`'s weights, each row made from its own group of weights."""

    source: TensorSource
    shapes: Mapping[str, Shape]
    origins: Mapping[str, str]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        first, end, step = start // ROW, -(-stop // ROW), PIECE // GROUP
        # Cut where seeded weights are, so that none is drawn twice.
        cuts = (first, *range(first - first % step + step, end, step), end)
        pieces = (
            self.source.read(self.origins[name], low * GROUP, high * GROUP)
            for low, high in pairwise(cuts)
        )
        made = torch.cat([quantise_nf4(piece) for piece in pieces])
        return made.flatten()[start % ROW :][: stop - start]


def _rounded(weights: TensorSource, names: Iterable[str]) -> TensorSource:
    """Returns NF4's values for those stacks whose groups straddle experts. They cannot be unpacked
    an expert at a time, so they are held as plain weights."""

    def make(name: str) -> Tensor:
        groups, like = quantise_nf4(read_whole(weights, name)), torch.empty(0, 0)
        values: Tensor = dequantise_nf4(groups, level_pairs(), like)
        return values.view(weights.shapes[name])

    shapes = {name: weights.shapes[name] for name in names}
    return Computed({name: s for name, s in shapes.items() if math.prod(s) % GROUP == 0}, make)


def _with_parts(
    weights: TensorSource, parts: TensorSource, formats: Mapping[str, Format]
) -> TensorSource:
    source = Layered(parts, weights)
    source.shapes = {name: shape for name, shape in weights.shapes.items() if name not in formats}
    for name, form in formats.items():
        for suffix, shape in form.parts(weights.shapes[name]).items():
            source.shapes[part_name(name, suffix)] = shape
    return source


def stored_only(plain: LanguageModel, weights: TensorSource) -> TensorSource:
    """Returns the model's first weights with nothing dequantised, which is quicker to hash."""
    parts = plain.stored_parts()
    return _with_parts(weights, parts, plain.stored_formats) if parts else weights


def packed(plain: LanguageModel, base: str, weights: TensorSource) -> TensorSource:
    """Returns the weights as `pack_blocks` makes that model hold them.

    Each range is made when read.
    """
    parts, formats = plain.stored_parts(), _formats(plain, base)
    if not formats:
        return weights
    if parts is None or not plain.stored_formats:  # Plain files may have a quantised config.
        origins = {part_name(name, "nf4"): name for name in formats}
        shapes = {key: NF4().parts(weights.shapes[name])["nf4"] for key, name in origins.items()}
        others = _quantisable(plain).keys() - formats.keys()
        parts = Layered(_InNF4(weights, shapes, origins), _rounded(weights, others))
    return _with_parts(weights, parts, formats)


def quantised(plain: LanguageModel, config: AdapterConfig, weights: TensorSource) -> TensorSource:
    """Returns the weights as `quantise_base` makes that model hold them."""
    return weights if config.kind == "none" else packed(plain, config.base, weights)


def as_sampled(plain: LanguageModel, config: AdapterConfig, weights: TensorSource) -> TensorSource:
    """Returns the weights as a manifest's `base_sample` covers them: with each stack packed as one
    matrix."""
    places = _quantisable(plain) if config.base == "nf4" else {}
    sizes = {name: math.prod(weights.shapes[name]) for name in places}
    origins = {part_name(name, "nf4"): name for name, size in sizes.items() if size % GROUP == 0}
    shapes = {key: (sizes[name] // GROUP, ROW) for key, name in origins.items()}
    source = Layered(_InNF4(weights, shapes, origins), weights)
    source.shapes = {name: s for name, s in source.shapes.items() if name not in origins.values()}
    return source


def dequantised(plain: LanguageModel, weights: TensorSource) -> TensorSource:
    """Returns what `quantised` gave, under that model's own names and shapes again."""
    absent = {name: s for name, s in weight_shapes(plain).items() if name not in weights.shapes}
    if not absent:
        return weights
    held = {name: (f, absent[name]) for name, f in _formats(plain, "nf4").items() if name in absent}
    parts = {part_name(name, each) for name, (f, shape) in held.items() for each in f.parts(shape)}
    source = Layered(Unpacked(weights, held), weights)
    source.shapes = {name: shape for name, shape in source.shapes.items() if name not in parts}
    return source
