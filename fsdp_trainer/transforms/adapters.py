"""LoRA and DoRA. peft puts in the layers; their first and merged weights are made here, one tensor
at a time, because the model is sharded before it has any."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.config.models import AdapterConfig
from fsdp_trainer.contracts import LanguageModel, Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.tensors import (
    Computed,
    Draw,
    Layered,
    Seeded,
    constant,
    read_whole,
    stored_name,
    uniform,
)
from fsdp_trainer.transforms.dora import Magnitude, is_transposed

_A, _B, _MAGNITUDE = (f".lora_{part}.default.weight" for part in ("A", "B", "magnitude_vector"))
# By exact class: a subclass may quantise or route, and merging would then change its function.
_LINEAR = {"Linear", "FalconLinear", "Conv1D"}


def _targets(model: LanguageModel, config: AdapterConfig) -> dict[str, nn.Module]:
    """The plain layers to adapt, by path, whether or not the adapters are in yet."""
    inside = {module for block in model.blocks() for module in block.modules()}
    layers = {
        path.removesuffix(".base_layer"): module
        for path, module in model.named_modules()
        if module in inside
        and type(module).__name__ in _LINEAR
        and ".lora_" not in path
        and not hasattr(module, "base_layer")
    }
    if not layers:
        raise UserError(
            "adapter.kind: this model's blocks have no plain linear layer to adapt. "
            "Set adapter.kind=none."
        )
    for name in config.targets:
        if not any(path.endswith(f".{name}") for path in layers):
            names = ", ".join(sorted({path.rpartition(".")[2] for path in layers}))
            raise UserError(
                f"adapter.targets: no linear layer is named {name}. There are: {names}."
            )
    endings = tuple(f".{name}" for name in config.targets)
    return {path: layer for path, layer in layers.items() if path.endswith(endings or "")}


def add_adapters(model: LanguageModel, config: AdapterConfig) -> None:
    """In place, on the meta device. Everything else is frozen."""
    if config.kind == "none":
        return
    from peft import LoraConfig, inject_adapter_in_model

    layers = _targets(model, config)
    model.requires_grad_(False)
    # peft sees the blocks alone, so that it draws no conclusions from a model's config.
    blocks = nn.ModuleList(model.blocks())
    chosen = set(layers.values())
    lora = LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        use_dora=config.kind == "dora",
        fan_in_fan_out=any(map(is_transposed, chosen)),
        target_modules="|".join(re.escape(p) for p, m in blocks.named_modules() if m in chosen),
    )
    with torch.device("meta"):
        inject_adapter_in_model(lora, blocks)
    for path in layers:
        layer: Any = model.get_submodule(path)
        # peft would cast the input up to fp32 adapters, and autocast would cast it down again.
        layer.cast_input_dtype_enabled = False
        if config.kind == "dora":
            magnitudes = layer.lora_magnitude_vector
            magnitudes["default"] = Magnitude(magnitudes["default"].weight)


def _matrix(weights: TensorSource, name: str, layer: nn.Module) -> Tensor:
    """[outputs, inputs], in fp32."""
    matrix = read_whole(weights, f"{name}.weight").float()
    return matrix.T if is_transposed(layer) else matrix


def adapter_weights(
    model: LanguageModel, config: AdapterConfig, base: TensorSource, seed: int
) -> TensorSource:
    """`base`, and adapters that leave its function unchanged, drawn as peft draws them."""
    if config.kind == "none":
        return base
    layers = {stored_name(path): layer for path, layer in _targets(model, config).items()}
    factors: dict[str, Shape] = {}
    magnitudes: dict[str, Shape] = {}
    for name, layer in layers.items():
        outputs, inputs = base.shapes[f"{name}.weight"][:: -1 if is_transposed(layer) else 1]
        factors |= {name + _A: (config.rank, inputs), name + _B: (outputs, config.rank)}
        if config.kind == "dora":
            magnitudes[name + _MAGNITUDE] = (outputs,)

    def rule(name: str, shape: Shape) -> Draw:
        return uniform(-(shape[1] ** -0.5), shape[1] ** -0.5) if name.endswith(_A) else constant(0)

    def norms(name: str) -> Tensor:
        name = name.removesuffix(_MAGNITUDE)
        return torch.linalg.vector_norm(_matrix(base, name, layers[name]), dim=1)

    return Layered(base, Seeded(factors, seed, rule), Computed(magnitudes, norms))


def merged(model: LanguageModel, config: AdapterConfig, weights: TensorSource) -> TensorSource:
    """The plain model's weights with the adapters folded in; those matrices come in fp32."""
    if config.kind == "none":
        return weights
    layers = {stored_name(path): layer for path, layer in _targets(model, config).items()}

    def merge(key: str) -> Tensor:
        name = key.removesuffix(".weight")
        a, b = (read_whole(weights, name + part).float() for part in (_A, _B))
        matrix = _matrix(weights, name, layers[name]).addmm(b, a, alpha=config.alpha / config.rank)
        if config.kind == "dora":
            magnitude = read_whole(weights, name + _MAGNITUDE).float()
            matrix *= (magnitude / torch.linalg.vector_norm(matrix, dim=1)).unsqueeze(1)
        return matrix.T if is_transposed(layers[name]) else matrix

    changed = {f"{name}.weight": weights.shapes[f"{name}.weight"] for name in layers}
    source = Layered(Computed(changed, merge), weights)
    added = {name + part for name in layers for part in (_A, _B, _MAGNITUDE)}
    source.shapes = {name: shape for name, shape in weights.shapes.items() if name not in added}
    return source
