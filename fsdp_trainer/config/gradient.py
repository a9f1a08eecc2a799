"""How gradients are obtained."""

from typing import Literal

from fsdp_trainer.config.base import Section


class GradientConfig(Section):
    mode: Literal["bp", "zbp", "mezo"] = "bp"
    """Backpropagation, zeroth-order backpropagation, or MeZO."""
