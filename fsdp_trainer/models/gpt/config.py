"""Defines the keys of the `gpt` kind."""

from typing import Literal

from fsdp_trainer.models.common.config import LlamaShape


class GPTConfig(LlamaShape):
    kind: Literal["gpt"] = "gpt"
    """A Llama-style decoder."""
    qk_norm: bool = False
    """Normalise each head's queries and keys. The export is then a Qwen3."""
    zero_init: bool = False
    """Start each block's output projections and the last norm's gain at zero."""
