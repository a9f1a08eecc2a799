"""Registers the `fractus` kind: the design of the public Fractus project (AFKmoney/fractus-cte)."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fsdp_trainer.registry import MODELS, HasDepth, ModelKind, OpensFiles
from fsdp_trainer.research.fractus.config import FractusConfig

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import LanguageModel, TensorSource


class FractusKind(ModelKind, OpensFiles, HasDepth):
    section = FractusConfig
    has_linear_layers = False

    def build(self, section: FractusConfig, module: nn.Module | None) -> LanguageModel:
        from fsdp_trainer.research.fractus.model import skeleton

        return skeleton(section)

    def refusals(self, config: Config) -> Iterator[str]:
        if config.train.length_growth:
            yield "train.length_growth changes the number of rows, and fractus ties a lane to each."
        if config.data.isolate_documents:
            yield "data.isolate_documents does not work with fractus, whose state spans documents."

    def inherit(self, old: FractusConfig, new: FractusConfig) -> FractusConfig:
        from fsdp_trainer.research.fractus.inheritance import inherit

        return inherit(old, new)

    def grow(
        self, old: FractusConfig, weights: TensorSource, new: FractusConfig, seed: int
    ) -> TensorSource:
        from fsdp_trainer.research.fractus.growth import continue_from

        return continue_from(old, weights, new, seed)

    def open_file(self, path: Path) -> tuple[FractusConfig, TensorSource]:
        from fsdp_trainer.research.fractus.legacy import read_legacy

        return read_legacy(path)


MODELS.register(FractusKind())
