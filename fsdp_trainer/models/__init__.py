"""The kinds of model: one folder each, with an entry in the registry."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsdp_trainer.errors import UserError
from fsdp_trainer.registry import MODELS

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import LanguageModel


def plain_model(config: Config, module: nn.Module | None = None) -> LanguageModel:
    """Without storage or transforms. `module` is the user's own, for `model.kind=custom`."""
    if getattr(config.model, "vocab_size", 0) is None:
        raise UserError("model.vocab_size: is not set, and there is no data.tokenizer to give it.")
    return MODELS[config.model.kind].build(config.model, module)
