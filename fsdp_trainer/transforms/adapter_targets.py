"""Finds the weights that can have an adapter, and those among them that a config names."""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from torch import nn

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.private.peft import A, B
from fsdp_trainer.tensors import expert_stacks, factor_keys, stored_name
from fsdp_trainer.transforms.dora import is_transposed

logger = logging.getLogger(__name__)

# By exact class: a subclass may quantise or route, and merging would then change its function.
_LINEAR = {"Linear", "FalconLinear", "Conv1D"}

STACKED = {"gate_up_proj": ("gate_proj", "w1", "up_proj", "w3"), "down_proj": ("w2",)}
"""What the parts of a stack are called in model files and in other trainers' recipes, in order."""


@dataclass(frozen=True)
class Target:
    """A linear layer's matrix, a stack of experts, or the matrix of a router of another class."""

    kind: Literal["layer", "stack", "router"]
    owner: str
    """The module's stored name."""
    module: Any
    key: str = "weight"

    @property
    def weight(self) -> str:
        return f"{self.owner}.{self.key}"

    @property
    def name(self) -> str:
        """As peft knows it: a layer as a module, and the others as parameters."""
        return self.owner if self.kind == "layer" else self.weight

    @property
    def factors(self) -> tuple[str, str]:
        """The stored names of A and B."""
        a, b = (A, B) if self.kind == "layer" else (f".{key}" for key in factor_keys(self.key))
        return self.owner + a, self.owner + b

    @property
    def transposed(self) -> bool:
        """Whether a matrix is [inputs, outputs]."""
        if self.kind == "layer":
            return is_transposed(self.module)
        return getattr(self.module, "is_transposed", False)

    def is_named(self, name: str) -> bool:
        parts = (f"{self.owner}.{part}" for part in STACKED.get(self.key, ()))
        return any(f".{path}".endswith(f".{name}") for path in (self.owner, self.weight, *parts))

    def size(self, config: AdapterConfig) -> tuple[int, float]:
        """Returns its adapter's rank and scale."""
        for name, rank, alpha in config.sizes:
            if self.is_named(name):
                return rank, alpha / rank
        rank = config.expert_rank if self.kind == "stack" else config.rank
        return rank, config.alpha / config.rank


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


def _routers(model: LanguageModel) -> dict[nn.Module, str]:
    """Returns the modules that make up the mixtures' routers, with their stored names."""
    found: set[nn.Module] = set()
    for block in model.blocks():
        for parent in block.modules():
            children = dict(parent.named_children())
            names = ("router", "gate") if "experts" in children else ("router",)
            found.update(m for n in names if n in children for m in children[n].modules())
    return {module: stored_name(path) for path, module in model.named_modules() if module in found}


def candidates(model: LanguageModel) -> list[Target]:
    """Lists what the blocks could have adapters on, whether or not those are in yet."""
    layers = linear_layers(model)
    found = [Target("layer", stored_name(path), layer) for path, layer in layers.items()]
    inside = {module for block in model.blocks() for module in block.modules()}
    for path, (owner, key) in expert_stacks(model).items():
        if owner in inside:
            # A packed stack's parameters are its parts, whose names begin with its own.
            whole = next(filter(key.startswith, getattr(owner, "packed_weights", ())), key)
            found.append(Target("stack", stored_name(path).rpartition(".")[0], owner, whole))
    for module, name in _routers(model).items():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.ndim == 2 and type(module).__name__ not in _LINEAR:
            found.append(Target("router", name, module))
    return list(dict.fromkeys(found))


def adapted(model: LanguageModel, names: Container[str]) -> list[Target]:
    """Returns the targets that have an adapter among these weights' names."""
    return [target for target in candidates(model) if target.factors[0] in names]


def _obstacle(target: Target, config: AdapterConfig, grouped: Container[nn.Module]) -> str | None:
    """Says why a stack or a router can have no adapter."""
    if target.kind == "layer":
        return None
    if config.kind == "dora":
        return "peft defines DoRA for linear layers only"
    if target.kind == "router" and config.dropout:
        return "its adapter is added to its matrix, so adapter.dropout must be 0"
    if target.kind == "router":
        return "it is a subclass of Linear" if isinstance(target.module, nn.Linear) else None
    if target.module not in grouped or not hasattr(target.module, "has_gate"):
        return "they run on the model's own code, and not on the grouped products"
    return None


def _named(
    model: LanguageModel, config: AdapterConfig, name: str, among: list[Target]
) -> list[Target]:
    """Returns what one of `adapter.targets` names."""
    bypassed, grouped = model.bypassed_layers(), model.expert_layers()
    usable = [target for target in among if target.owner not in bypassed]
    if not (found := [target for target in usable if target.is_named(name)]):
        problem = f"no linear layer is named {name}"
        if any(target.is_named(name) for target in among):
            problem = f"the model never calls {name}"
        elif any(target.is_named(name) for target in candidates(model)):
            problem = f"{name} names stacked experts, and adapter.expert_rank is 0"
        leaves = {target.name.removesuffix(".weight").rpartition(".")[2] for target in usable}
        raise UserError(
            f"adapter.targets: {problem}. There are: {', '.join(sorted(leaves)) or 'none'}."
        )
    for target in found:
        if (cause := _obstacle(target, config, grouped)) and target.kind == "router":
            raise UserError(
                f"adapter.targets: {name} names a router, which cannot be adapted: {cause}. "
                "Leave it out."
            )
        if cause:
            raise UserError(
                f"adapter.targets: {name} names this model's stacked experts, which cannot be "
                f"adapted: {cause}. Set adapter.expert_rank=0 to leave them frozen."
            )
    return found


def chosen(model: LanguageModel, config: AdapterConfig) -> list[Target]:
    """Returns the targets that the config gives an adapter, in the plain model."""
    among = [target for target in candidates(model) if target.size(config)[0]]
    if config.targets:
        named = {target for name in config.targets for target in _named(model, config, name, among)}
        found = [target for target in among if target in named]
    else:
        read = {m for path, m in linear_layers(model).items() if _is_read_directly(model, path)}
        left_out, grouped = read | _routers(model).keys(), model.expert_layers()
        found = [
            target
            for target in among
            if target.module not in left_out
            and target.owner not in model.bypassed_layers()
            and not _obstacle(target, config, grouped)
        ]
    if not found:
        raise UserError(
            "adapter.kind: this model's blocks have no plain linear layer to adapt. "
            "Set adapter.kind=none."
        )
    for name, _, _ in config.sizes:
        if not any(target.is_named(name) for target in found):
            raise UserError(f"adapter.sizes: no layer with an adapter is named {name}.")
    return found


def announce_experts(model: LanguageModel, config: AdapterConfig) -> None:
    """Says what becomes of a mixture's stacks."""
    if not (stacks := [target for target in candidates(model) if target.kind == "stack"]):
        return
    if ranks := {target.size(config)[0] for target in set(stacks) & set(chosen(model, config))}:
        logger.info("Each expert's adapters have rank %s.", " or ".join(map(str, sorted(ranks))))
    elif config.expert_rank and not config.targets:
        cause = _obstacle(stacks[0], config, model.expert_layers())
        logger.info("The stacked experts stay frozen: %s.", cause)
