"""Writes adapters as peft saves them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import Tensor, nn

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.contracts import Json, LanguageModel, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.private.peft import (
    MAGNITUDE,
    ROWS,
    A,
    B,
    flat_factors,
    saved_key,
    wrapper_names,
)
from fsdp_trainer.tensors import read_whole, stored_name
from fsdp_trainer.transforms.adapter_targets import Target, adapted, candidates
from fsdp_trainer.transforms.adapters import lora_config
from fsdp_trainer.transforms.token_rows import OFFSETS, read_rows, token_tables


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


def short_names(targets: Sequence[Target], among: Sequence[Target]) -> list[str]:
    """Names the targets by their last two parts, or in full where that would name others too."""
    names, own = set[str](), set(targets)
    for short in {".".join(target.name.split(".")[-2:]) for target in targets}:
        named = {target for target in among if target.is_named(short)}
        names |= {short} if named <= own else {target.name for target in named & own}
    return sorted(names)


def saved_names(targets: Sequence[Target]) -> dict[Target, str]:
    """Returns the name of the peft layer that holds each target's factors."""
    names = {target: target.owner for target in targets}
    for owner in {target.owner for target in targets if target.kind == "stack"}:
        own = [target for target in targets if target.owner == owner]
        names.update(zip(own, wrapper_names(owner, len(own)), strict=True))
    return names


def _patterns(config: AdapterConfig, targets: Sequence[Target]) -> Json:
    """Returns the ranks and alphas of the targets that differ from the config's."""
    sizes = {target: target.size(config) for target in targets}
    ranks, alphas = {}, {}
    for rank, scale in sorted(set(sizes.values()) - {(config.rank, config.alpha / config.rank)}):
        for name in short_names([t for t in targets if sizes[t] == (rank, scale)], targets):
            ranks[re.escape(name)], alphas[re.escape(name)] = rank, rank * scale
    return {"rank_pattern": ranks, "alpha_pattern": alphas}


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
    targets = adapted(model, weights.shapes)
    layers = {target.name for target in targets if target.kind == "layer"}
    bare = [target for target in targets if target.kind != "layer"]
    # Short names, unless peft would match them with other modules or with stacked experts too.
    short = {name.rpartition(".")[2] for name in layers}
    selected = {stored_name(p) for p, _ in model.named_modules() if p.rpartition(".")[2] in short}
    has_stacks = any(value.ndim > 2 for value in model.parameters())
    modules = sorted(short if selected == layers and not has_stacks else layers)
    tables, ids = _trained_tables(model, weights), list(config.token_ids)
    lora = lora_config(
        # peft refuses dropout beside adapters on parameters.
        config.model_copy(update={"dropout": 0.0}) if bare else config,
        targets,
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        trainable_token_indices=dict.fromkeys(tables, ids) or None,
        target_parameters=short_names(bare, candidates(model)) or None,
    )
    tensors = {saved_key(name, ROWS): read_rows(whole, f"{name}.weight", ids) for name in tables}
    for target, name in saved_names(targets).items():
        a, b = flat_factors(*(read_whole(weights, factor) for factor in target.factors))
        tensors |= {saved_key(name, A): a, saved_key(name, B): b}
        if config.kind == "dora":
            tensors[saved_key(name, MAGNITUDE)] = read_whole(weights, name + MAGNITUDE)
    stated = {"target_modules": modules, "inference_mode": True, **_patterns(config, targets)}
    return lora.to_dict() | stated, tensors
