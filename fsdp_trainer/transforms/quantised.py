"""QLoRA: the blocks' frozen matrices and stacks of experts, held in NF4.

A weight becomes a plain parameter of bytes, with a row for each group of 64. A backend shards and
fills it like any other. A row depends on its own weights alone, so it is the same on every layout.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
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
from fsdp_trainer.packed import Format, PackedWeight, pack, packed_weight
from fsdp_trainer.packed.formats import NF4
from fsdp_trainer.tensors import PIECE, compute_dtype, stored_name, to_autocast, weight_shapes
from fsdp_trainer.transforms.adapters import forward_code, linear_layers
from fsdp_trainer.transforms.dora import is_transposed

# Ends a packed weight's name, so that code which reads the weight fails, and never gets bytes.
_PACKED = "_nf4"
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
    for path, value in model.named_parameters():
        if value in inside and value.ndim == 3 and "experts" in path:
            parent, _, key = path.rpartition(".")
            places[stored_name(path)] = model.get_submodule(parent), key
    uses = Counter(value for _, value in model.named_parameters(remove_duplicate=False))
    return {
        name: (module, key)
        for name, (module, key) in places.items()
        if uses[value := module.get_parameter(key)] == 1
        and math.prod(value.shape[-2:]) % GROUP == 0
        and name.rpartition(".")[0] not in model.bypassed_layers()
    }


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
    if config.adapter.base == "full":
        return
    flops = model.flops_per_token
    unpacked_flops = flops(1)
    if not (places := _quantisable(model).values()):
        raise UserError(
            "adapter.base=nf4 has no weight to work on: this model's blocks have no plain linear "
            f"layer whose size is a multiple of {GROUP}. Set adapter.base=full."
        )
    experts = _recomputed_experts if config.recompute == "none" else _experts
    for module, key in places:
        is_linear = module.get_parameter(key).ndim == 2
        pack(module, key, NF4())
        module.forward = MethodType(_linear if is_linear else experts, module)
    # A model counts its FLOPs from its parameters' sizes.
    miscounted = unpacked_flops - flops(1)
    vars(model)["flops_per_token"] = lambda length: flops(length) + miscounted


@dataclass(frozen=True)
class _Converted:
    """`source`, but with some tensors made from its own, a row from a row."""

    source: TensorSource
    shapes: Mapping[str, Shape]
    origins: Mapping[str, str]
    convert: Callable[[Tensor], Tensor]
    row_in: int
    row_out: int

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self.origins:
            return self.source.read(name, start, stop)
        first, end, step = start // self.row_out, -(-stop // self.row_out), PIECE // GROUP
        # Cut where seeded weights are, so that none is drawn twice.
        cuts = (first, *range(first - first % step + step, end, step), end)
        pieces = (
            self.source.read(self.origins[name], low * self.row_in, high * self.row_in)
            for low, high in pairwise(cuts)
        )
        made = torch.cat([self.convert(piece.view(-1, self.row_in)) for piece in pieces])
        return made.flatten()[start % self.row_out :][: stop - start]


def quantised(plain: LanguageModel, config: AdapterConfig, weights: TensorSource) -> TensorSource:
    """Returns the weights as `quantise_base` makes that model hold them.

    Each range is made when read.
    """
    if config.base == "full":
        return weights
    shapes, origins = dict(weights.shapes), {name + _PACKED: name for name in _quantisable(plain)}
    for packed, name in origins.items():
        shapes[packed] = NF4().parts(shapes.pop(name))["nf4"]
    return _Converted(weights, shapes, origins, quantise_nf4, GROUP, ROW)


def _in_fp32(packed: Tensor) -> Tensor:
    return dequantise_nf4(packed, level_pairs(), packed.new_empty(0, 0, dtype=torch.float32))


def dequantised(plain: LanguageModel, weights: TensorSource) -> TensorSource:
    """Returns what `quantised` gave, under that model's own names and shapes again."""
    whole = weight_shapes(plain)
    origins = {name: name + _PACKED for name in whole if name + _PACKED in weights.shapes}
    if not origins:
        return weights
    shapes = dict(weights.shapes)
    for name, packed in origins.items():
        del shapes[packed]
        shapes[name] = whole[name]
    return _Converted(weights, shapes, origins, _in_fp32, ROW, GROUP)
