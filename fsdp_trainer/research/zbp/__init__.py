"""Registers the `zbp` gradient method: zeroth-order backpropagation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fsdp_trainer.registry import METHODS, MethodKind

if TYPE_CHECKING:
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import GradientMethod, LanguageModel, ParamGroup


class ZBPKind(MethodKind):
    name = "zbp"
    compiles = False
    finite_differences = True
    whole_rows = "it credits each key with the scores of its row's later tokens"

    def make(
        self, config: Config, model: LanguageModel, groups: Sequence[ParamGroup]
    ) -> GradientMethod:
        from fsdp_trainer.research.zbp.method import ZBP

        return ZBP(config.gradient, model, config.seed)

    def refusals(self, config: Config) -> Iterator[str]:
        if config.model.kind != "gpt":
            yield f"gradient.mode=zbp is defined for model.kind=gpt only, not {config.model.kind}."
        if config.compile is True:
            yield "gradient.mode=zbp cannot be compiled: it probes live modules. Set compile=false."


METHODS.register(ZBPKind())
