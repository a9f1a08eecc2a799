"""Each kind of model is one folder here, with an entry in the registry."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsdp_trainer.errors import UserError
from fsdp_trainer.registry import MODELS, Described, HasSource

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Json, LanguageModel


def plain_model(config: Config, module: nn.Module | None = None) -> LanguageModel:
    """Builds the model with no storage or transforms. `module` is the user's own, if any."""
    if getattr(config.model, "vocab_size", 0) is None:
        raise UserError("model.vocab_size: is not set, and there is no data.tokenizer to give it.")
    return MODELS[config.model.kind].build(config.model, module)


def describe(config: Config, model: LanguageModel) -> Json | None:
    """Returns transformers' config for a model that its recipe alone does not define."""
    kind = MODELS[config.model.kind]
    return kind.describe(model) if isinstance(kind, Described) else None


def own_tokenizer(config: Config) -> str | None:
    """Returns the place where a pretrained model's tokenizer may be."""
    kind = MODELS[config.model.kind]
    return kind.tokenizer(config.model) if isinstance(kind, HasSource) else None
