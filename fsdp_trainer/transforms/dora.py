"""DoRA's forward pass, with peft's result. The norms that it divides by are taken once a step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fsdp_trainer.contracts import LanguageModel


def is_transposed(layer: nn.Module) -> bool:
    """Says whether it holds [inputs, outputs], as GPT-2's Conv1D does."""
    return not isinstance(layer, nn.Linear)


def _matrix(layer: Any) -> Tensor:
    matrix: Tensor = layer.weight.T if is_transposed(layer) else layer.weight
    return matrix


def _row_norms(base: nn.Module, lora_A: nn.Linear, lora_B: nn.Linear, scaling: float) -> Tensor:
    """Returns the row norms of W + BA, in fp32 and without building that matrix.

    As in DoRA's paper, they are constants to the backward pass.
    """
    matrix = _matrix(base)
    with torch.no_grad(), torch.autocast(matrix.device.type, enabled=False):
        a, b = lora_A.weight.float(), lora_B.weight.float() * scaling
        cross = (matrix @ a.T.to(matrix.dtype)).float()
        squares = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).square()
        norms: Tensor = (squares + (b * (2 * cross + b @ (a @ a.T))).sum(1)).sqrt()
    return norms


class Magnitude(nn.Module):
    """Takes the place of peft's DoRA term, and keeps one activation fewer."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight
        self.norms: Tensor | None = None

    def forward(
        self,
        x: Tensor,
        *,
        lora_A: nn.Linear,
        lora_B: nn.Linear,
        scaling: float,
        base_layer: Any,
        base_result: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        norms = self.norms
        if norms is None:
            norms = _row_norms(base_layer, lora_A, lora_B, scaling)
        if base_result is None:  # Dropout has changed the input.
            base_result = F.linear(x, _matrix(base_layer))
        elif base_layer.bias is not None:
            base_result = base_result - base_layer.bias.to(base_result.dtype)
        update = lora_B(lora_A(x) * scaling)
        # The ratio is near 1, so only its excess keeps its precision in 16 bits.
        excess = (self.weight.float() / norms - 1).to(update.dtype)
        return torch.addcmul(update, excess, base_result + update)


class _NormCache:
    """Refreshes a block's norms in its first call after the weights have changed.

    The hook is registered anew each time. Being the newest, it runs after the backend's has
    gathered the weights, and before the forward that is compiled and recomputed. Until a backend
    first reports a change, nothing is cached.
    """

    def __init__(self, model: LanguageModel, layers: set[Any]) -> None:
        self._layers: dict[nn.Module, list[Any]] = {
            b: [m for m in b.modules() if m in layers] for b in model.blocks()
        }
        self._hooks: dict[nn.Module, RemovableHandle] = {}
        self._tell_model = model.weights_changed

    def weights_changed(self) -> None:
        self._tell_model()
        for block in self._layers:
            if block in self._hooks:
                self._hooks[block].remove()
            self._hooks[block] = block.register_forward_pre_hook(self._refresh)

    @torch.inference_mode(False)
    def _refresh(self, block: nn.Module, _: Any) -> None:
        self._hooks.pop(block).remove()
        for layer in self._layers[block]:
            factors = (part["default"] for part in (layer.lora_A, layer.lora_B, layer.scaling))
            layer.lora_magnitude_vector["default"].norms = _row_norms(layer.base_layer, *factors)


def install_dora(model: LanguageModel, layers: Iterable[Any]) -> None:
    """Installs our DoRA in `layers`, which are peft's, inside the model's blocks."""
    adapted = set(layers)
    for layer in adapted:
        magnitudes = layer.lora_magnitude_vector
        magnitudes["default"] = Magnitude(magnitudes["default"].weight)
    vars(model)["weights_changed"] = _NormCache(model, adapted).weights_changed
