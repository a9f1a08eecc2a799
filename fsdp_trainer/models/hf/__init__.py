"""The `hf` kind: any causal language model of transformers."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fsdp_trainer.models.hf.config import HFConfig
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

    def build_v1(self, section: HFConfig, module: nn.Module | None) -> LanguageModel:
        from fsdp_trainer.models.hf.model import HFModel

        return HFModel(section, version=1)

    def describe(self, model: HFModel) -> Json:
        return model.describe()

    def tokenizer(self, section: HFConfig) -> str | None:
        return section.path if section.path and not Path(section.path).is_file() else None

    def inherit(self, old: HFConfig, new: HFConfig) -> HFConfig:
        from fsdp_trainer.models.hf.configs import is_whole, overridden

        if new.path:
            return new
        section = new.changed(path=old.path, config=old.config | new.config)
        if is_whole(old.config) and not is_whole(new.config) and "model_type" not in new.config:
            return section.changed(config=overridden(old.config, new.config, section))
        return section

    def at_depth(self, section: HFConfig, depth: int) -> HFConfig:
        return section.changed(config=section.config | {"num_hidden_layers": depth})


MODELS.register(HFKind())
