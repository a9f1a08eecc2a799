"""Backpropagation, the default way from a step's micro-batches to its update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fsdp_trainer.registry import METHODS, MethodKind

if TYPE_CHECKING:
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import (
        Accumulate,
        Backend,
        GradientMethod,
        LanguageModel,
        ParamGroup,
        StepPlan,
        Totals,
        Update,
    )


class Backprop:
    def step(
        self, backend: Backend, plan: StepPlan, accumulate: Accumulate
    ) -> tuple[Totals, Update]:
        totals = accumulate(lambda micro: backend.backward(micro, plan))
        return totals, backend.update(plan)


class BackpropKind(MethodKind):
    name = "bp"

    def make(
        self, config: Config, model: LanguageModel, groups: Sequence[ParamGroup]
    ) -> GradientMethod:
        return Backprop()


METHODS.register(BackpropKind())
