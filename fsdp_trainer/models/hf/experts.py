"""Runs transformers' stacked experts on our grouped products, which never wait for the GPU."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_trainer.kernels.grouped import grouped_product, work_dtype
from fsdp_trainer.kernels.routed import Routes
from fsdp_trainer.packed import packed_weight
from fsdp_trainer.packed.grouped import packed_product
from fsdp_trainer.runtime.private.transformers import apply_gate, experts_name, register_experts
from fsdp_trainer.tensors import compute_dtype, expert_stacks, factor_keys

_NAME = "fsdp_trainer"


def _product(module: Any, key: str, rows: Tensor, ends: Tensor) -> Tensor:
    """Multiplies the rows by their experts' matrices in a stack, which may be packed or adapted."""
    if (packed := packed_weight(module, key)) is not None:
        out = packed_product(rows, packed, ends, not module.is_transposed)
    else:
        out = grouped_product(rows, getattr(module, key), ends, not module.is_transposed)
    if key not in getattr(module, "lora_scales", ()):
        return out
    a, b = (getattr(module, factor) for factor in factor_keys(key))
    narrow = grouped_product(F.dropout(rows, module.lora_dropout, module.training), a, ends, True)
    return out + grouped_product(narrow * module.lora_scales[key], b, ends, True)


def grouped_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Implements transformers' ExpertsInterface. The module may hold only some experts."""
    up = "gate_up_proj" if module.has_gate else "up_proj"
    if (packed := packed_weight(module, up)) is not None:
        experts, dtype = packed.shape[0], compute_dtype(hidden_states)
    else:
        stack = getattr(module, up)
        experts, dtype = len(stack), work_dtype(stack, top_k_index.numel())
    routes = Routes(top_k_index, experts)
    with torch.autocast(hidden_states.device.type, enabled=False):
        gates = routes.sorted(top_k_weights).to(dtype)
        rows = _product(module, up, routes.spread(hidden_states.to(dtype)), routes.ends)
        if module.has_bias:
            bias = getattr(module, f"{up}_bias")[:, None]
            rows = rows + grouped_product(torch.ones_like(gates), bias, routes.ends, False)
        rows = apply_gate(module, rows) if module.has_gate else module.act_fn(rows)
        # Gated before the last product, so that the backward pass does not need its result.
        rows = _product(module, "down_proj", rows.to(dtype) * gates, routes.ends)
        if module.has_bias:
            rows = rows + grouped_product(gates, module.down_proj_bias[:, None], routes.ends, False)
        return routes.collect(rows).to(hidden_states.dtype)


def find_experts(model: nn.Module) -> list[Any]:
    """Returns those owners of stacks that transformers calls through its ExpertsInterface."""
    stacks = expert_stacks(model).values()
    owners = dict.fromkeys(owner for owner, key in stacks if key.startswith("down_proj"))
    return [owner for owner in owners if hasattr(owner, "has_gate")]


def runs_grouped(module: Any) -> bool:
    return experts_name(module.config) == _NAME


def use_grouped_experts(model: nn.Module) -> None:
    """Switches experts to `grouped_experts`, unless they end in a norm of their own."""
    modules = find_experts(model)
    if not any(getattr(module, "has_post_expert_norm", False) for module in modules):
        for module in modules:
            register_experts(module.config, _NAME, grouped_experts)
