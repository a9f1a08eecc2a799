"""The `gpt` kind: a Llama-style decoder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsdp_trainer.models.gpt.config import GPTConfig
from fsdp_trainer.registry import MODELS, ModelKind

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.contracts import LanguageModel


class GPTKind(ModelKind):
    section = GPTConfig
    methods = (*ModelKind.methods, "zbp")

    def build(self, section: GPTConfig, module: nn.Module | None) -> LanguageModel:
        import torch

        from fsdp_trainer.models.gpt.model import GPT

        with torch.device("meta"):
            return GPT(section)


MODELS.register(GPTKind())
