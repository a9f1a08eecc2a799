"""The `fractus` kind of model."""

from typing import Literal

from fsdp_trainer.config.base import ModelSection, Size


class FractusConfig(ModelSection):
    kind: Literal["fractus"] = "fractus"
    """A recurrent, phase-routed mixture of experts."""
    vocab_size: Size | None = None
    """Rows of the embedding. By default the tokenizer's size."""
    d_model: Size = 128
    """Width of the residual stream."""
    n_layers: Size = 2
    """Number of blocks."""
    n_heads: Size = 2
    """Attention heads."""
