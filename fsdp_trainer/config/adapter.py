"""The `adapter` section."""

from typing import Literal

from fsdp_trainer.config.base import BelowOne, Positive, Section, Size


class AdapterConfig(Section):
    kind: Literal["none", "lora", "dora"] = "none"
    """Train low-rank adapters on a frozen model."""
    base: Literal["full", "nf4"] = "full"
    """How the blocks' frozen matrices are held. `nf4` is QLoRA, at 4.25 bits a weight."""
    rank: Size = 64
    """Rank of each adapter."""
    alpha: Positive = 128.0
    """The update is scaled by alpha / rank."""
    dropout: BelowOne = 0.0
    """Dropout on an adapter's input."""
    targets: tuple[str, ...] = ()
    """Names of the layers to adapt, such as q_proj. By default every linear layer in a block."""
