"""Registers the `custom` kind: a module that a program passes to `fsdp_trainer.train`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdp_trainer.errors import UserError
from fsdp_trainer.models.custom.config import CustomConfig
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.registry import MODELS, Described, ModelKind

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Json, LanguageModel


class CustomKind(ModelKind, Described):
    section = CustomConfig

    def build(self, section: CustomConfig, module: nn.Module | None) -> LanguageModel:
        from fsdp_trainer.models.custom.model import wrap

        if module is None:
            raise UserError(
                "model.kind=custom needs the module itself: fsdp_trainer.train(..., model=module)."
            )
        return wrap(module, fused_loss=section.fused_loss, balance=section.balance)

    def refusals(self, config: Config) -> Iterator[str]:
        if config.adapter.base != "full":
            yield (
                "adapter.base=nf4 would hand your module its weights back rounded. Save it with "
                "save_pretrained and give that folder as model.path, or set adapter.base=full."
            )

    def describe(self, model: LanguageModel) -> Json | None:
        from fsdp_trainer.models.hf.model import HFModel

        return model.describe() if isinstance(model, HFModel) else None

    def from_description(
        self, section: CustomConfig, described: Json, kept: Path | None
    ) -> HFConfig:
        return HFConfig(config=described, pretrained=False, fused_loss=section.fused_loss)

    def peft_refusal(self, section: CustomConfig, model: Any, source: Callable[[], Any]) -> None:
        """Refuses nothing, since the base is the module that the user passed."""


MODELS.register(CustomKind())
