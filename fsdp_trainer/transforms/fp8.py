"""The blocks' linear layers with fp8 matrix products, through torchao. Weights stay as they are."""

from __future__ import annotations

from torch import nn

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.errors import UserError

# Rounding in a router would send tokens to other experts.
_ROUTERS = ("gate", "router")


def use_fp8(model: LanguageModel, config: Config) -> None:
    if config.precision == config.base_precision:
        return
    from fsdp_trainer.transforms.fp8_linear import ALIGNMENT, Fp8Linear

    def suits(name: str, layer: nn.Module) -> bool:
        # By exact class: a subclass computes something else.
        plain = type(layer) is nn.Linear and min(layer.weight.shape) >= ALIGNMENT
        return plain and name not in _ROUTERS

    parents = [module for block in model.blocks() for module in block.modules()]
    layers = [(p, name, m) for p in parents for name, m in p.named_children() if suits(name, m)]
    if not layers:
        raise UserError(
            f"precision={config.precision} has no layer to work on: this model's blocks have no "
            f"plain nn.Linear of width {ALIGNMENT} or more. Set precision={config.base_precision}."
        )
    for parent, name, layer in layers:
        setattr(parent, name, Fp8Linear.from_float(layer))
