"""Holds the private and undocumented names that we use of peft."""

from __future__ import annotations

from typing import Any

from torch import Tensor

A, B, MAGNITUDE = (f".lora_{part}.default.weight" for part in ("A", "B", "magnitude_vector"))
"""What peft appends to a layer's name for each of its adapter's weights."""

ROWS = ".token_adapter.trainable_tokens_delta"
"""The trained rows of an embedding or head: whole, despite the name."""

_IN_FILES = {A: ".lora_A.weight", B: ".lora_B.weight", MAGNITUDE: ".lora_magnitude_vector"}


def saved_key(layer: str, part: str) -> str:
    """Returns an adapter weight's name in adapter_model.safetensors."""
    return f"base_model.model.{layer}{_IN_FILES.get(part, part)}"


def wrapper_names(owner: str, count: int) -> list[str]:
    """Names the layers that adapt several parameters of one module, in the parameters' order.

    Each wraps the one before it.
    """
    return [owner + ".base_layer" * depth for depth in reversed(range(count))]


def flat_factors(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Lays a stack's factors out as two matrices: A expert by expert, and B rank by rank."""
    if a.ndim == 2:
        return a, b
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1).contiguous()


def keep_input_dtype(layer: Any) -> None:
    """Stops peft casting the input up to fp32 adapters, which autocast would undo."""
    layer.cast_input_dtype_enabled = False
