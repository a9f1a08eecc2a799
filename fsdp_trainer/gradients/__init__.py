"""Ways to get from a step's micro-batches to its update."""

from collections.abc import Sequence

from fsdp_trainer.config.gradient import GradientConfig
from fsdp_trainer.contracts import GradientMethod, LanguageModel, ParamGroup
from fsdp_trainer.gradients.backprop import Backprop
from fsdp_trainer.research.mezo import MeZO
from fsdp_trainer.research.zbp import ZBP


def make_method(
    config: GradientConfig, model: LanguageModel, groups: Sequence[ParamGroup], seed: int
) -> GradientMethod:
    """Call it before a backend takes the model."""
    if config.mode == "zbp":
        return ZBP(config, model, seed)
    if config.mode == "mezo":
        return MeZO(config, model, groups, seed)
    return Backprop()
