"""Defines the keys of the `fractus` kind. The default shape is the original's first stage."""

from typing import Literal, Self

from pydantic import model_validator

from fsdp_trainer.config.base import Count, Fraction, ModelSection, NonNegative, Positive, Size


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
    head_size: Size | None = None
    """Width of a head. By default `d_model / n_heads`."""
    n_levels: Size = 2
    """Feature maps of the linear attention, whose outputs are mixed."""
    n_oscillators: Size = 16
    """Kuramoto oscillators, whose mean phase routes a token."""
    coupling_rank: Size = 8
    """Rank of the coupling between oscillators."""
    n_experts: Size = 4
    """Experts in each block."""
    top_k: Size = 2
    """Experts that each token goes to."""
    expert_width: Size = 128
    """Hidden width of an expert."""
    expert_rank: Count = 32
    """Rank of an expert's two matrices; 0 makes them dense."""
    router: Literal["token", "chunk"] = "token"
    """`token` routes each position by its own phase. `chunk`, the original, routes a whole row by
    its last position, which leaks the future."""
    state_decay: Fraction = 0.0
    """Factor on the attention state between sequences. The original's is 1: it never forgets."""
    balance_weight: NonNegative = 0.02
    """Weight of the loss that spreads tokens over the experts."""
    centring_weight: NonNegative = 0.3
    """Weight of the loss on what a row's tokens have in common, which narrows their routing. It is
    not used with `router=chunk`."""
    norm_eps: Positive = 1e-5
    """Epsilon of LayerNorm. A run with `init_from` derives it from that model's."""

    @property
    def head_width(self) -> int:
        return self.head_size or self.d_model // self.n_heads

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.head_size is None and self.d_model % self.n_heads:
            raise ValueError(
                f"model.d_model={self.d_model} must be a multiple of "
                f"model.n_heads={self.n_heads}, unless model.head_size is set"
            )
        if self.top_k > self.n_experts:
            raise ValueError(
                f"model.top_k={self.top_k} cannot exceed model.n_experts={self.n_experts}"
            )
        return self
