"""The blocks' linear layers with fp8 matrix products, through torchao. Weights stay as they are."""

from __future__ import annotations

import logging

from torch import nn

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

# Rounding in a router would send tokens to other experts.
_ROUTERS = ("gate", "router")


def use_fp8(model: LanguageModel, config: Config) -> None:
    if config.precision == config.base_precision:
        return
    from fsdp_trainer.transforms.fp8_linear import ALIGNMENT, Fp8Linear

    # By exact class: a subclass computes something else.
    layers = [
        (parent, name, layer)
        for block in model.blocks()
        for parent in block.modules()
        for name, layer in parent.named_children()
        if type(layer) is nn.Linear and name not in _ROUTERS
    ]
    unaligned: dict[str, None] = {}
    converted = 0
    for parent, name, layer in layers:
        if layer.in_features % ALIGNMENT or layer.out_features % ALIGNMENT:
            unaligned[f"{name} ({layer.in_features} to {layer.out_features})"] = None
        else:
            setattr(parent, name, Fp8Linear.from_float(layer))
            converted += 1
    setting, base = f"precision={config.precision}", config.base_precision
    cause = f"{ALIGNMENT} does not divide the sizes of {', '.join(unaligned)}"
    if not converted:
        cause = cause if layers else "this model's blocks have no plain nn.Linear"
        raise UserError(f"{setting} has no layer to work on: {cause}. Set precision={base}.")
    if unaligned:
        logger.warning("%s: %s, so those layers stay in bf16.", setting, cause)
