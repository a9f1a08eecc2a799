"""Defines the keys of the `gpt` kind."""

from typing import Literal

from fsdp_trainer.models.common.config import LlamaShape


class GPTConfig(LlamaShape):
    kind: Literal["gpt"] = "gpt"
    """A Llama-style decoder."""
