"""The `hf` kind: any causal language model of transformers."""

from fsdp_trainer.models.hf.model import HFModel, read_folder

__all__ = ["HFModel", "read_folder"]
