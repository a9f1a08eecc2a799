"""The `gpt` and `hf` kinds of model, and adapters."""

from typing import Any, Literal, Self

from pydantic import model_validator

from fsdp_trainer.config.base import BelowOne, Count, ModelSection, Positive, Section, Size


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


class GPTConfig(LlamaShape):
    kind: Literal["gpt"] = "gpt"
    """A Llama-style decoder."""


class HFConfig(ModelSection):
    kind: Literal["hf"] = "hf"
    """Any causal language model of transformers."""
    path: str | None = None
    """A Hugging Face name, a folder, or a config.json (which gives random weights)."""
    config: dict[str, Any] = {}
    """Values that replace those in the model's config.json; with no `path`, all of it."""
    vocab_size: Count = 0
    """Rows of the embedding, which grows for added tokens. 0 keeps the model's own number."""
    pretrained: bool = True
    """False takes only the config from `path`, and starts from random weights."""
    fused_loss: bool = True
    """False computes whole logits with the model's own head, for heads that we cannot fuse."""
    trust_remote_code: bool = False
    """Allow the model's repository to run its own Python code."""


class CustomConfig(ModelSection):
    kind: Literal["custom"] = "custom"
    """A module passed to `fsdp_trainer.train`, which sets this kind."""
    fused_loss: bool = True
    """For a transformers model: false computes whole logits with its own head."""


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
