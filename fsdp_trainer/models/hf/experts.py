"""transformers' stacked experts on our grouped products, which never wait for the GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.kernels.grouped import grouped_product, work_dtype
from fsdp_trainer.kernels.routed import Routes
from fsdp_trainer.runtime.private.transformers import apply_gate, experts_name, register_experts

_NAME = "fsdp_trainer"


def grouped_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Implements transformers' ExpertsInterface. The module may hold only some experts."""
    up = module.gate_up_proj if module.has_gate else module.up_proj
    transposed, routes = not module.is_transposed, Routes(top_k_index, len(up))
    dtype = work_dtype(up, top_k_index.numel())
    with torch.autocast(hidden_states.device.type, enabled=False):
        gates = routes.sorted(top_k_weights).to(dtype)
        rows = routes.spread(hidden_states.to(dtype), up, transposed)
        if module.has_bias:
            bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
            rows = rows + grouped_product(torch.ones_like(gates), bias[:, None], routes.ends, False)
        rows = apply_gate(module, rows) if module.has_gate else module.act_fn(rows)
        # Gated before the last product, so that the backward pass does not need its result.
        out = routes.collect(rows.to(dtype) * gates, module.down_proj, transposed)
        if module.has_bias:
            out = out + routes.collect(gates, module.down_proj_bias[:, None], False)
    return out.to(hidden_states.dtype)


def find_experts(model: nn.Module) -> list[Any]:
    """Returns the modules that transformers calls through its ExpertsInterface."""
    marks = ("has_gate", "has_bias", "is_transposed", "down_proj")
    return [module for module in model.modules() if all(hasattr(module, m) for m in marks)]


def runs_grouped(module: Any) -> bool:
    return experts_name(module.config) == _NAME


def use_grouped_experts(model: nn.Module) -> None:
    """Switches experts to `grouped_experts`, unless they end in a norm of their own."""
    modules = find_experts(model)
    if not any(getattr(module, "has_post_expert_norm", False) for module in modules):
        for module in modules:
            register_experts(module.config, _NAME, grouped_experts)
