"""The `hf` kind: any causal language model of transformers."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fsdp_trainer.config.models import HFConfig
from fsdp_trainer.registry import MODELS, ModelKind

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.contracts import Json, LanguageModel
    from fsdp_trainer.models.hf.model import HFModel


class HFKind(ModelKind):
    section = HFConfig

    def build(self, section: HFConfig, module: nn.Module | None) -> LanguageModel:
        from fsdp_trainer.models.hf.model import HFModel

        return HFModel(section)

    def describe(self, model: HFModel) -> Json:
        return model.describe()

    def tokenizer(self, section: HFConfig) -> str | None:
        return section.path if section.path and not Path(section.path).is_file() else None

    def inherit(self, old: HFConfig, new: HFConfig) -> HFConfig:
        return new if new.path else new.changed(path=old.path, config=old.config | new.config)


MODELS.register(HFKind())
