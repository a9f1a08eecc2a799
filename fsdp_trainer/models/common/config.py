"""Defines the sizes that the Llama-style kinds share."""

from typing import Self

from pydantic import model_validator

from fsdp_trainer.config.base import BelowOne, ModelSection, Positive, Size


class LlamaShape(ModelSection):
    vocab_size: Size | None = None
    """Rows of the embedding. By default the tokenizer's size."""
    d_model: Size = 768
    """Width of the residual stream."""
    n_layers: Size = 12
    """Number of blocks."""
    n_heads: Size = 12
    """Query heads."""
    n_kv_heads: Size | None = None
    """Key and value heads. By default as many as query heads."""
    d_ff: Size | None = None
    """Width of the SwiGLU. By default 8/3 of `d_model`, rounded up to a multiple of 8."""
    rope_theta: Positive = 10_000.0
    """Base of the rotary positions."""
    norm_eps: Positive = 1e-5
    """Epsilon of RMSNorm."""
    dropout: BelowOne = 0.0
    """Dropout on each residual branch."""
    tie_embeddings: bool = True
    """Whether the head shares the embedding's weight."""

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def ff_width(self) -> int:
        return self.d_ff or -(-self.d_model // 3) * 8

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.d_model % (2 * self.n_heads):
            raise ValueError(
                f"model.d_model={self.d_model} must be a multiple of twice "
                f"model.n_heads={self.n_heads}, because rotary positions need an even head size"
            )
        if self.n_heads % self.kv_heads:
            raise ValueError(
                f"model.n_heads={self.n_heads} must be a multiple of "
                f"model.n_kv_heads={self.kv_heads}"
            )
        return self
