"""LoRA and DoRA. peft inserts the layers. Their initial and merged weights are made here, one
tensor at a time, because the model is sharded before it has any."""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Container
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.contracts import Json, LanguageModel, Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.private.peft import MAGNITUDE, ROWS, A, B, keep_input_dtype, saved_key
from fsdp_trainer.tensors import (
    Computed,
    Draw,
    Layered,
    Seeded,
    constant,
    named_parameters,
    read_whole,
    stored_name,
    uniform,
)
from fsdp_trainer.transforms.dora import install_dora, is_transposed
from fsdp_trainer.transforms.token_rows import (
    OFFSETS,
    WithOffsets,
    add_token_rows,
    read_rows,
    token_tables,
)

logger = logging.getLogger(__name__)

# By exact class: a subclass may quantise or route, and merging would then change its function.
_LINEAR = {"Linear", "FalconLinear", "Conv1D"}
# What the parts of a stack of experts are called in model files and in other trainers' recipes.
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def linear_layers(model: LanguageModel) -> dict[str, nn.Module]:
    """Returns the blocks' linear layers by path, whether or not the adapters are in yet."""
    inside = {module for block in model.blocks() for module in block.modules()}
    return {
        path.removesuffix(".base_layer"): module
        for path, module in model.named_modules()
        if module in inside
        and type(module).__name__ in _LINEAR
        and ".lora_" not in path
        and not hasattr(module, "base_layer")
    }


@cache
def forward_code(module_class: Any) -> str:
    """Returns the source of its methods that have `forward` in their names.

    A trial on the CPU cannot stand in for it: it would miss the branches that only a GPU takes.
    """
    code = ""
    for name, method in inspect.getmembers(module_class, inspect.isfunction):
        with suppress(OSError, TypeError):
            code += inspect.getsource(method) if "forward" in name else ""
    return code


def _is_read_directly(model: nn.Module, path: str) -> bool:
    """Says whether its owner passes the layer's weight around, as fused GPU kernels need."""
    parent, _, name = path.rpartition(".")
    owner: Any = type(model.get_submodule(parent))
    read = r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))"
    return name in re.findall(read, forward_code(owner))


def _targets(model: LanguageModel, config: AdapterConfig) -> dict[str, nn.Module]:
    layers = linear_layers(model)
    bypassed = model.bypassed_layers()
    usable = [path for path in layers if stored_name(path) not in bypassed]
    for name in config.targets:
        if not any(path.endswith(f".{name}") for path in usable):
            exists = any(path.endswith(f".{name}") for path in layers)
            problem = (
                f"the model never calls {name}" if exists else f"no linear layer is named {name}"
            )
            names = ", ".join(sorted({path.rpartition(".")[2] for path in usable})) or "none"
            raise UserError(f"adapter.targets: {problem}. There are: {names}.")
    if config.targets:
        usable = [path for path in usable if path.endswith(tuple(f".{n}" for n in config.targets))]
    else:
        usable = [path for path in usable if not _is_read_directly(model, path)]
    if not usable:
        raise UserError(
            "adapter.kind: this model's blocks have no plain linear layer to adapt. "
            "Set adapter.kind=none."
        )
    return {path: layers[path] for path in usable}


def check_stacked_targets(model: LanguageModel, config: AdapterConfig) -> None:
    """Refuses a target that names stacked experts, which have no adapters."""
    stacks = [
        path.rpartition(".")
        for path, value in model.named_parameters()
        if value.ndim == 3 and "experts" in path
    ]
    paths = [
        f"{owner}.{name}" for owner, _, key in stacks for name in (key, *_STACKED.get(key, ()))
    ]
    paths += [owner for owner, _, _ in stacks]
    if named := [name for name in config.targets if any(p.endswith(f".{name}") for p in paths)]:
        others = {".".join(path.split(".")[-2:]) for path in linear_layers(model)}
        raise UserError(
            f"adapter.targets: {named[0]} names this model's stacked experts, which cannot be "
            "adapted. Set adapter.kind=none to train them, or name other layers: "
            f"{', '.join(sorted(others))}."
        )
    if stacks and not config.targets:
        logger.info("The stacked experts stay frozen, and the blocks' linear layers are adapted.")


def _peft_config(config: AdapterConfig, layers: dict[str, nn.Module], **others: Any) -> Any:
    from peft import LoraConfig

    return LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        use_dora=config.kind == "dora",
        fan_in_fan_out=any(map(is_transposed, layers.values())),
        **others,
    )


def add_adapters(model: LanguageModel, config: AdapterConfig) -> None:
    """Adds adapters to the meta model, and freezes all else but the rows of some tokens."""
    if config.kind == "none":
        return
    from peft import inject_adapter_in_model

    layers = _targets(model, config)
    model.requires_grad_(False)
    if model.has_grown_vocabulary:  # Or the added tokens could not be learned.
        in_blocks = {value for block in model.blocks() for value in block.parameters()}
        for value in set(model.parameters()) - in_blocks:
            value.requires_grad_(value.shape[:1] == (model.vocab_size,))
    elif config.token_ids:
        add_token_rows(model, config.token_ids)
    # peft sees the blocks alone, so that it draws no conclusions from a model's config.
    blocks, chosen = nn.ModuleList(model.blocks()), set(layers.values())
    pattern = "|".join(re.escape(path) for path, m in blocks.named_modules() if m in chosen)
    with torch.device("meta"):
        inject_adapter_in_model(_peft_config(config, layers, target_modules=pattern), blocks)
    adapted = [model.get_submodule(path) for path in layers]
    for layer in adapted:
        keep_input_dtype(layer)
    if config.kind == "dora":
        install_dora(model, adapted)


def _matrix(weights: TensorSource, name: str, layer: nn.Module) -> Tensor:
    """Returns the layer's weight as [outputs, inputs], in fp32."""
    matrix = read_whole(weights, f"{name}.weight").float()
    return matrix.T if is_transposed(layer) else matrix


def _adapted(model: LanguageModel, names: Container[str]) -> dict[str, nn.Module]:
    """Returns the layers, by stored name, that have an adapter among these weights' names."""
    layers = {stored_name(path): layer for path, layer in linear_layers(model).items()}
    return {name: layer for name, layer in layers.items() if name + A in names}


def adapter_weights(
    model: LanguageModel, config: AdapterConfig, base: TensorSource, seed: int
) -> TensorSource:
    """Returns `base`, and weights for the model's adapters that leave its function unchanged."""
    if config.kind == "none":
        return base
    params = named_parameters(model)
    layers = _adapted(model, params)
    factors = {name: tuple(p.shape) for name, p in params.items() if name.endswith(OFFSETS)}
    magnitudes: dict[str, Shape] = {}
    for name, layer in layers.items():
        outputs, inputs = base.shapes[f"{name}.weight"][:: -1 if is_transposed(layer) else 1]
        factors |= {name + A: (config.rank, inputs), name + B: (outputs, config.rank)}
        if config.kind == "dora":
            magnitudes[name + MAGNITUDE] = (outputs,)

    def rule(name: str, shape: Shape) -> Draw:  # As peft draws them.
        return uniform(-(shape[1] ** -0.5), shape[1] ** -0.5) if name.endswith(A) else constant(0)

    def norms(name: str) -> Tensor:
        name = name.removesuffix(MAGNITUDE)
        return torch.linalg.vector_norm(_matrix(base, name, layers[name]), dim=1)

    return Layered(base, Seeded(factors, seed, rule), Computed(magnitudes, norms))


def merged(model: LanguageModel, config: AdapterConfig, weights: TensorSource) -> TensorSource:
    """Returns the plain model's weights with the adapters folded in; those matrices come
    in fp32."""
    if config.kind == "none":
        return weights
    layers = _adapted(model, weights.shapes)

    def merge(key: str) -> Tensor:
        name = key.removesuffix(".weight")
        a, b = (read_whole(weights, name + part).float() for part in (A, B))
        matrix = _matrix(weights, name, layers[name]).addmm(b, a, alpha=config.alpha / config.rank)
        if config.kind == "dora":
            magnitude = read_whole(weights, name + MAGNITUDE).float()
            matrix *= (magnitude / torch.linalg.vector_norm(matrix, dim=1)).unsqueeze(1)
        return matrix.T if is_transposed(layers[name]) else matrix

    changed = {f"{name}.weight": weights.shapes[f"{name}.weight"] for name in layers}
    source = Layered(Computed(changed, merge), WithOffsets(weights, config.token_ids))
    folded = (A, B, MAGNITUDE, OFFSETS)
    source.shapes = {n: s for n, s in weights.shapes.items() if not n.endswith(folded)}
    return source


def _trained_tables(model: LanguageModel, weights: TensorSource) -> list[str]:
    tables = {
        n: owners for n, owners in token_tables(model).items() if n + OFFSETS in weights.shapes
    }
    for name, (layer, *_) in tables.items():
        is_plain = type(layer).forward is nn.Embedding.forward or hasattr(layer, "embed_scale")
        if isinstance(layer, nn.Embedding) and not is_plain:
            raise UserError(
                f"--adapter: peft would leave out what {name} does to its trained rows. "
                "Leave the flag out to export the merged model."
            )
    return list(tables)


def for_peft(
    model: LanguageModel,
    config: AdapterConfig,
    weights: TensorSource,
    whole: TensorSource,
    base: str | None,
) -> tuple[Json, dict[str, Tensor]]:
    """Returns the contents of adapter_config.json and of adapter_model.safetensors.

    `weights` are the adapters', and `whole` those of the merged model.
    """
    layers = _adapted(model, weights.shapes)
    # Short names, unless peft would match them with other modules or with stacked experts too.
    short = {name.rpartition(".")[2] for name in layers}
    selected = {stored_name(p) for p, _ in model.named_modules() if p.rpartition(".")[2] in short}
    has_stacks = any(value.ndim > 2 for value in model.parameters())
    targets = sorted(short if selected == layers.keys() and not has_stacks else layers)
    tables, ids = _trained_tables(model, weights), list(config.token_ids)
    lora = _peft_config(
        config,
        layers,
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        trainable_token_indices=dict.fromkeys(tables, ids) or None,
    )
    tensors = {
        saved_key(name, part): read_whole(weights, name + part)
        for name in layers
        for part in (A, B, MAGNITUDE)
        if name + part in weights.shapes
    }
    tensors |= {saved_key(name, ROWS): read_rows(whole, f"{name}.weight", ids) for name in tables}
    return {**lora.to_dict(), "target_modules": targets, "inference_mode": True}, tensors
