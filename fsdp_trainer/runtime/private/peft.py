"""Holds the private and undocumented names that we use of peft."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

A, B, MAGNITUDE = (f".lora_{part}.default.weight" for part in ("A", "B", "magnitude_vector"))
"""What peft appends to a layer's name for each of its adapter's weights."""

ROWS = ".token_adapter.trainable_tokens_delta"
"""The trained rows of an embedding or head: whole, despite the name."""

_PREFIX = "base_model.model."
_IN_FILES = {A: ".lora_A.weight", B: ".lora_B.weight", MAGNITUDE: ".lora_magnitude_vector"}


def saved_key(layer: str, part: str) -> str:
    """Returns an adapter weight's name in adapter_model.safetensors."""
    return f"{_PREFIX}{layer}{_IN_FILES.get(part, part)}"


def saved_layers(keys: Iterable[str], part: str) -> list[str]:
    """Returns the layers that have this part among a file's keys."""
    end = _IN_FILES.get(part, part)
    return [k[len(_PREFIX) : -len(end)] for k in keys if k.startswith(_PREFIX) and k.endswith(end)]


def targets_module(settings: Any, name: str) -> bool:
    """Says whether the fields of a LoraConfig select a module."""
    from peft.tuners.tuners_utils import check_target_module_exists

    return bool(check_target_module_exists(settings, name))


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


def stacked_factors(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Undoes `flat_factors`."""
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def transposed_stacks(version: str, inputs_first: bool) -> bool:
    """Says whether that peft took a stack's outputs for its inputs. Before 0.18 it named none."""
    if version == "0.19.0":
        return True
    return not inputs_first and (not version or version.startswith("0.18."))


def keep_input_dtype(layer: Any) -> None:
    """Stops peft casting the input up to fp32 adapters, which autocast would undo."""
    layer.cast_input_dtype_enabled = False
