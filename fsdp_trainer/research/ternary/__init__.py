"""Registers the `ternary` kind: BitLinear blocks, looped in the middle, and their 2-bit export."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fsdp_trainer.registry import BACKENDS, MODELS, HasDepth, ModelKind, Packs, Scheduled
from fsdp_trainer.research.ternary.config import TernaryConfig

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Export, LanguageModel, TensorSource
    from fsdp_trainer.models.common.config import LlamaShape
    from fsdp_trainer.research.ternary.model import Ternary


def _export(model: Ternary, weights: TensorSource, config: Config, *, packed: bool) -> Export:
    from fsdp_trainer.contracts import DTYPES

    return model.export(weights, packed=packed, dtype=DTYPES.get(config.precision, DTYPES["fp32"]))


class TernaryKind(ModelKind, Packs, Scheduled, HasDepth):
    section = TernaryConfig
    has_linear_layers = False
    fixed_vocabulary = True
    training_keys = (*ModelKind.training_keys, "mtp_weight")

    def build(self, section: TernaryConfig, module: nn.Module | None) -> LanguageModel:
        import torch

        from fsdp_trainer.research.ternary.model import Ternary

        with torch.device("meta"):
            return Ternary(section)

    def refusals(self, config: Config) -> Iterator[str]:
        sharded = BACKENDS[config.backend.name].shards_weights
        if config.optim.in_backward and sharded and max(config.model.loops) > 1:
            yield (
                "optim.in_backward updates each weight before the whole gradient is known, so "
                "with sharded weights it cannot loop blocks. Set model.loops=1."
            )

    def convert(self, source: Config) -> LlamaShape | None:
        from fsdp_trainer.models.gpt.llama import llama_shape

        return llama_shape(source)

    def unpack(self, weights: TensorSource) -> TensorSource:
        from fsdp_trainer.research.ternary.packing import unpack

        return unpack(weights)

    def export(
        self, model: Ternary, weights: TensorSource, config: Config, source: Callable[[], Any]
    ) -> Export:
        return _export(model, weights, config, packed=False)

    def export_packed(self, model: Ternary, weights: TensorSource, config: Config) -> Export:
        return _export(model, weights, config, packed=True)

    def at_progress(self, section: TernaryConfig, progress: float) -> TernaryConfig:
        return section.changed(loops=section.loops_at(progress))

    def costliest(self, section: TernaryConfig) -> TernaryConfig:
        return section.changed(loops=max(section.loops))

    def shallow(self, section: TernaryConfig, depth: int, few: int) -> list[tuple[int, Any]]:
        if max(section.loops) == 1 or not section.looped.start:
            return super().shallow(section.changed(outer_layers=0), depth, few)

        def shape(outer: int, middle: int) -> TernaryConfig:
            return section.changed(n_layers=2 * outer + middle, outer_layers=outer)

        outer, middle = section.looped.start - 1, len(section.looped) - 1
        return [(1 - outer - middle, shape(1, 1)), (outer, shape(2, 1)), (middle, shape(1, 2))]


MODELS.register(TernaryKind())
