"""Defines the keys of the `custom` kind."""

from typing import Literal

from fsdp_trainer.config.base import ModelSection


class CustomConfig(ModelSection):
    kind: Literal["custom"] = "custom"
    """A module passed to `fsdp_trainer.train`, which sets this kind."""
    fused_loss: bool = True
    """For a transformers model: false computes whole logits with its own head."""
    balance: Literal["auto", "layers", "rows", "loss", "none"] = "auto"
    """For a transformers MoE: how its experts are balanced, as for the `hf` kind."""
