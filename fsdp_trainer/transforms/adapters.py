"""LoRA and DoRA. peft inserts the linear layers' adapters, and a stack or a router holds its own
factors. Their initial and merged weights are made here, one matrix at a time, because the model is
sharded before it has any."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.contracts import LanguageModel, Shape, TensorSource
from fsdp_trainer.runtime.private.peft import MAGNITUDE, keep_input_dtype
from fsdp_trainer.tensors import (
    Computed,
    Draw,
    Layered,
    Seeded,
    constant,
    factor_keys,
    named_parameters,
    read_whole,
    uniform,
)
from fsdp_trainer.transforms.adapter_targets import Target, adapted, chosen
from fsdp_trainer.transforms.dora import install_dora
from fsdp_trainer.transforms.token_rows import OFFSETS, WithOffsets, add_token_rows


def lora_config(config: AdapterConfig, targets: Sequence[Target], **others: Any) -> Any:
    from peft import LoraConfig

    return LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        use_dora=config.kind == "dora",
        fan_in_fan_out=any(target.transposed for target in targets if target.kind == "layer"),
        **others,
    )


def factor_shapes(target: Target, weight: Shape, rank: int) -> tuple[Shape, Shape]:
    outputs, inputs = weight[-2:][:: -1 if target.transposed else 1]
    return (*weight[:-2], rank, inputs), (*weight[:-2], outputs, rank)


def _adapt_layers(model: LanguageModel, config: AdapterConfig, layers: list[Target]) -> None:
    from peft import inject_adapter_in_model

    # peft sees the blocks alone, so that it draws no conclusions from a model's config.
    blocks = nn.ModuleList(model.blocks())
    paths = {module: path for path, module in blocks.named_modules()}
    sizes = {"^" + re.escape(paths[layer.module]): layer.size(config) for layer in layers}
    own = {
        key: size
        for key, size in sizes.items()
        if size != (config.rank, config.alpha / config.rank)
    }
    lora = lora_config(
        config,
        layers,
        target_modules="|".join(sizes),
        rank_pattern={key: rank for key, (rank, _) in own.items()},
        alpha_pattern={key: rank * scale for key, (rank, scale) in own.items()},
    )
    with torch.device("meta"):
        inject_adapter_in_model(lora, blocks)
    wrappers = [blocks.get_submodule(paths[layer.module]) for layer in layers]
    for wrapper in wrappers:
        keep_input_dtype(wrapper)
    if config.kind == "dora":
        install_dora(model, wrappers)


class _AdaptedRouter:
    """Stands for a router during one call. Its matrix is small, so the adapter is added to it."""

    def __init__(self, module: Any) -> None:
        a, b = (getattr(module, key) for key in factor_keys("weight"))
        self._module = module
        self.weight = module.weight + (b @ a * module.lora_scales["weight"]).to(module.weight.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _route(module: Any, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(_AdaptedRouter(module), *args, **kwargs)


def _add_factors(target: Target, config: AdapterConfig) -> None:
    """They are the module's own parameters, so that whatever gathers or cuts it takes them too."""
    module, (rank, scale) = target.module, target.size(config)
    shapes = factor_shapes(target, tuple(module.get_parameter(target.key).shape), rank)
    for key, shape in zip(factor_keys(target.key), shapes, strict=True):
        module.register_parameter(key, nn.Parameter(torch.empty(shape, device="meta")))
    vars(module).setdefault("lora_scales", {})[target.key] = scale
    if target.kind == "router":
        module.forward = MethodType(_route, module)
    else:
        module.lora_dropout = config.dropout


def add_adapters(model: LanguageModel, config: AdapterConfig) -> None:
    """Adds adapters to the meta model, and freezes all else but the rows of some tokens."""
    if config.kind == "none":
        return
    targets = chosen(model, config)
    model.requires_grad_(False)
    if model.has_grown_vocabulary:  # Or the added tokens could not be learned.
        in_blocks = {value for block in model.blocks() for value in block.parameters()}
        for value in set(model.parameters()) - in_blocks:
            value.requires_grad_(value.shape[:1] == (model.vocab_size,))
    elif config.token_ids:
        add_token_rows(model, config.token_ids)
    if layers := [target for target in targets if target.kind == "layer"]:
        _adapt_layers(model, config, layers)
    for target in targets:
        if target.kind != "layer":
            _add_factors(target, config)


def _matrix(weights: TensorSource, name: str, expert: int = 0) -> Tensor:
    """Returns a matrix, or one of a stack, in fp32."""
    height, width = weights.shapes[name][-2:]
    size = height * width
    return weights.read(name, expert * size, (expert + 1) * size).view(height, width).float()


def adapter_weights(
    model: LanguageModel, config: AdapterConfig, base: TensorSource, seed: int
) -> TensorSource:
    """Returns `base`, and weights for the model's adapters that leave its function unchanged."""
    if config.kind == "none":
        return base
    params = named_parameters(model)
    targets = adapted(model, params)
    drawn = {target.factors[0] for target in targets}
    names = [name for target in targets for name in target.factors]
    names += [name for name in params if name.endswith(OFFSETS)]
    layers = {target.owner + MAGNITUDE: target for target in targets if config.kind == "dora"}

    def rule(name: str, shape: Shape) -> Draw:  # As peft draws them.
        return uniform(-(shape[-1] ** -0.5), shape[-1] ** -0.5) if name in drawn else constant(0)

    def norms(name: str) -> Tensor:
        matrix = _matrix(base, layers[name].weight)
        norms: Tensor = torch.linalg.vector_norm(
            matrix.T if layers[name].transposed else matrix, dim=1
        )
        return norms

    factors = Seeded({name: tuple(params[name].shape) for name in names}, seed, rule)
    magnitudes = Computed({name: tuple(params[name].shape) for name in layers}, norms)
    return Layered(base, factors, magnitudes)


class _Merged:
    """The adapted weights, in fp32. Only the latest matrix is kept, and never a whole stack."""

    def __init__(self, targets: list[Target], config: AdapterConfig, weights: TensorSource) -> None:
        self._targets = {target.weight: target for target in targets}
        self.shapes = {name: weights.shapes[name] for name in self._targets}
        self._config, self._weights = config, weights
        self._latest: dict[tuple[str, int], Tensor] = {}

    def _merge(self, target: Target, expert: int) -> Tensor:
        matrix, a, b = (_matrix(self._weights, n, expert) for n in (target.weight, *target.factors))
        matrix = matrix.T if target.transposed else matrix
        matrix = matrix.addmm(b, a, alpha=target.size(self._config)[1])
        if self._config.kind == "dora":
            magnitude = read_whole(self._weights, target.owner + MAGNITUDE).float()
            matrix *= (magnitude / torch.linalg.vector_norm(matrix, dim=1)).unsqueeze(1)
        return matrix.T if target.transposed else matrix

    def read(self, name: str, start: int, stop: int) -> Tensor:
        size, out = math.prod(self.shapes[name][-2:]), torch.empty(stop - start)
        for expert in range(start // size, -(-stop // size)):
            if (matrix := self._latest.get((name, expert))) is None:
                self._latest = {}  # Replaced and never changed, since threads read side by side.
                matrix = self._merge(self._targets[name], expert).reshape(-1)
                self._latest = {(name, expert): matrix}
            low = max(start, expert * size)
            part = matrix[low - expert * size : stop - expert * size]
            out[low - start :][: len(part)] = part
        return out


def merged(model: LanguageModel, config: AdapterConfig, weights: TensorSource) -> TensorSource:
    """Returns the plain model's weights with the adapters folded in; those matrices come
    in fp32."""
    if config.kind == "none":
        return weights
    targets = adapted(model, weights.shapes)
    source = Layered(_Merged(targets, config, weights), WithOffsets(weights, config.token_ids))
    folded = {name for target in targets for name in target.factors}
    source.shapes = {
        name: shape
        for name, shape in weights.shapes.items()
        if name not in folded and not name.endswith((MAGNITUDE, OFFSETS))
    }
    return source
