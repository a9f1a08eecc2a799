"""Wraps the user's own model. A copy is trained, so theirs is never sharded."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import Batch, Carry, LanguageModel, Output, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels.loss import Logits
from fsdp_trainer.kernels.scoring import score
from fsdp_trainer.models.common.structure import find_blocks, matrix_flops, meta_copy
from fsdp_trainer.models.common.usage import trace
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.tensors import InMemory, named_buffers, named_parameters, read_whole


def _logits(module: nn.Module, inputs: Tensor) -> Tensor:
    output = module(inputs)
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != inputs.shape:
        got = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UserError(
            f"model: for token ids {list(inputs.shape)}, {type(module).__name__} returned {got}. "
            "It must return logits [rows, length, vocabulary], or an object with `.logits`."
        )
    return logits


@torch.no_grad()
def _vocab_size(module: nn.Module) -> int:
    modes = {part: part.training for part in module.modules()}
    device = next(module.parameters()).device
    try:
        return _logits(module.eval(), torch.zeros(1, 2, dtype=torch.int64, device=device)).shape[2]
    finally:
        for part, training in modes.items():
            part.training = training


class LogitsModel(LanguageModel):
    """Wraps any module that maps token ids to logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.vocab_size = _vocab_size(module)
        self.wrapped = meta_copy(module)
        self._blocks = find_blocks(self.wrapped)
        self._usage = cache(partial(trace, partial(meta_copy, module), _logits))

    def check_isolation(self, length: int = 0) -> None:
        raise UserError(
            "data.isolate_documents: a plain module gets only token ids, so it cannot keep "
            "documents apart. Set it to false, or subclass LanguageModel."
        )

    def forward(self, batch: Batch, carry: Carry | None = None) -> Output:
        if batch.positions is not None:
            self.check_isolation()
        logits = _logits(self.wrapped, batch.inputs)
        if batch.targets is None:
            return Output(None, logits=logits[:, -1].float())
        return Output(score(Logits(logits, None, batch.targets)))

    def blocks(self) -> Sequence[nn.Module]:
        return self._blocks

    def elementwise_weights(self) -> Collection[str]:
        return self._usage().elementwise

    def bypassed_layers(self) -> Collection[str]:
        return self._usage().bypassed

    def flops_per_token(self, length: int) -> float:
        """Counts its matrices alone, since nothing is known about its attention."""
        layers = (m for m in self.modules() if not isinstance(m, nn.Embedding))
        return matrix_flops(p for layer in layers for p in layer.parameters(recurse=False))


def _weights(module: nn.Module) -> dict[str, Tensor]:
    """Returns its tensors by the stored names of `wrap(module)`."""
    root = module if isinstance(module, LanguageModel) else nn.ModuleDict({"wrapped": module})
    return {**named_parameters(root), **named_buffers(root)}


def _is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def wrap(module: nn.Module, **settings: Any) -> LanguageModel:
    """Returns a copy on the meta device, whose initial weights are the module's present ones.

    `settings` are those of `HFConfig`, for a transformers model.
    """
    if not isinstance(module, nn.Module) or not any(p.requires_grad for p in module.parameters()):
        raise UserError("model: must be a torch.nn.Module with at least one trainable parameter.")
    is_meta = any(p.is_meta for p in module.parameters())
    model: LanguageModel
    if isinstance(module, LanguageModel):
        model = meta_copy(module)
    elif is_meta:
        raise UserError("model: has weights on the meta device. Build or load it on a real one.")
    elif _is_transformers_model(module):
        if getattr(module, "use_kernels", False):
            # `from_pretrained` picks the Hub's kernels for inference, which fail in a meta copy.
            cast(Any, module).use_kernels = False
        model = HFModel(HFConfig(**settings), partial(meta_copy, module))
    else:
        model = LogitsModel(module)
    model.third_party, model.casts_early = True, False
    if not is_meta:
        weights = InMemory(_weights(module))
        vars(model)["initial_weights"] = lambda seed: weights
    return model.train()


@torch.no_grad()
def copy_back(module: nn.Module, weights: TensorSource) -> None:
    """Puts trained weights into the module, on its own device and in its own types."""
    for name, value in _weights(module).items():
        value.copy_(read_whole(weights, name))
    if isinstance(module, LanguageModel):
        module.weights_changed()
