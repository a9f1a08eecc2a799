"""The `adapter` section."""

from typing import Literal

from fsdp_trainer.config.base import BelowOne, Positive, Section, Size


class AdapterConfig(Section):
    kind: Literal["none", "lora", "dora"] = "none"
    """Train low-rank adapters on a frozen model."""
    rank: Size = 64
    """Rank of each adapter."""
    alpha: Positive = 128.0
    """The update is scaled by alpha / rank."""
    dropout: BelowOne = 0.0
    """Dropout on an adapter's input."""
    targets: tuple[str, ...] = ()
    """Names of the layers to adapt, such as q_proj. By default every linear layer in a block."""
