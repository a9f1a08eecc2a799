"""The `gpt` kind: a Llama-style decoder."""

from fsdp_trainer.models.gpt.model import GPT

__all__ = ["GPT"]
