"""The kinds of model. Each is built without storage, to be sharded first and filled afterwards."""

from __future__ import annotations

import torch
from torch import nn

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json, LanguageModel
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.custom import wrap
from fsdp_trainer.models.fractus import Fractus
from fsdp_trainer.models.gpt import GPT
from fsdp_trainer.models.hf import HFModel
from fsdp_trainer.models.ternary import Ternary
from fsdp_trainer.transforms.adapters import add_adapters

_BUILT_IN = {"gpt": GPT, "fractus": Fractus, "ternary": Ternary}


def plain_model(config: Config, module: nn.Module | None = None) -> LanguageModel:
    """Without adapters. `module` is the user's own, for `model.kind=custom`."""
    section = config.model
    if section.kind == "hf":
        return HFModel(section)
    if section.kind == "custom":
        if module is None:
            raise UserError(
                "model.kind=custom needs the module itself: fsdp_trainer.train(..., model=module)."
            )
        return wrap(module, fused_loss=section.fused_loss)
    if section.vocab_size is None:
        raise UserError("model.vocab_size: is not set, and there is no data.tokenizer to give it.")
    with torch.device("meta"):
        model: LanguageModel = _BUILT_IN[section.kind](section)
    return model


def build_model(config: Config, module: nn.Module | None = None) -> LanguageModel:
    model = plain_model(config, module)
    add_adapters(model, config.adapter)
    return model


def describe(model: LanguageModel) -> Json | None:
    """transformers' config, for a model that the recipe alone does not define."""
    return model.describe() if isinstance(model, HFModel) else None
