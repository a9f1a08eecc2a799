"""Registers the `gpt` kind: a Llama-style decoder."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fsdp_trainer.models.gpt.config import GPTConfig
from fsdp_trainer.registry import MODELS, HasDepth, ModelKind

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import LanguageModel
    from fsdp_trainer.models.common.config import LlamaShape


class GPTKind(ModelKind, HasDepth):
    section = GPTConfig
    training_keys = (*ModelKind.training_keys, "zero_init")

    def build(self, section: GPTConfig, module: nn.Module | None) -> LanguageModel:
        import torch

        from fsdp_trainer.models.gpt.model import GPT

        with torch.device("meta"):
            return GPT(section)

    def convert(self, source: Config) -> LlamaShape | None:
        from fsdp_trainer.models.gpt.llama import llama_shape

        return llama_shape(source)

    def peft_refusal(self, section: GPTConfig, model: Any, source: Callable[[], Any]) -> str | None:
        return None if section.init_from else "the run's base is random weights"


MODELS.register(GPTKind())
