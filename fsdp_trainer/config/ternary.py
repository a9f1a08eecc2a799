"""The `ternary` kind of model."""

from typing import Literal

from fsdp_trainer.config.models import LlamaShape


class TernaryConfig(LlamaShape):
    kind: Literal["ternary"] = "ternary"
    """The GPT layout with ternary weights in its blocks."""
