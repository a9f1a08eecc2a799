"""Registers the `mezo` gradient method, which takes a step from two forward passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fsdp_trainer.registry import METHODS, MethodKind

if TYPE_CHECKING:
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import GradientMethod, LanguageModel, ParamGroup


class MeZOKind(MethodKind):
    name = "mezo"
    needs_optimizer = False
    finite_differences = True

    def make(
        self, config: Config, model: LanguageModel, groups: Sequence[ParamGroup]
    ) -> GradientMethod:
        from fsdp_trainer.research.mezo.method import MeZO

        return MeZO(config.gradient, groups, config.seed)

    def refusals(self, config: Config) -> Iterator[str]:
        optim = config.optim
        if config.base_precision == "bf16_pure":
            yield "gradient.mode=mezo moves weights by less than bf16 holds. Set precision=bf16."
        if optim.name != "sgd" or optim.momentum or optim.grokfast or optim.in_backward:
            yield (
                "gradient.mode=mezo stores no gradient, so its step is plain SGD. Set "
                "optim.name=sgd, with no optim.momentum, optim.grokfast or optim.in_backward."
            )


METHODS.register(MeZOKind())
