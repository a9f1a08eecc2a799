"""Changes that leave a transformers model's function as it is, but save time and activations."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_trainer import hardware
from fsdp_trainer.models.common.layers import RMSNorm
from fsdp_trainer.tensors import to_autocast


def _is_plain_rms_norm(module: nn.Module) -> bool:
    """Decided by its results: classes of that name also add one to the weight, gate or group."""
    eps = getattr(module, "variance_epsilon", None)
    weights = dict(module.named_parameters())
    if (
        not type(module).__name__.endswith("RMSNorm")
        or not isinstance(eps, float)
        or list(weights) != ["weight"]
        or weights["weight"].ndim != 1
        or len(inspect.signature(module.forward).parameters) != 1
    ):
        return False
    width = len(weights["weight"])
    weight = torch.linspace(-1, 2, width)
    # The second row is small enough to show where epsilon goes.
    x = torch.linspace(-1, 3, width) * torch.tensor([[[1.0], [eps**0.5]]])
    theirs = torch.func.functional_call(module, {"weight": weight}, (x,))
    return torch.allclose(theirs, F.rms_norm(x, (width,), weight, eps), atol=1e-6)


def _narrow_angles(module: nn.Module, args: Any, output: Any) -> Any:
    """Under autocast, fp32 cosines would turn every query and key into fp32 and back."""
    if isinstance(output, tuple) and all(t.dtype == torch.float32 for t in output):
        return tuple(to_autocast(t) for t in output)
    return output


@cache
def _guard_grouped_attention() -> None:
    """transformers passes fewer key heads even where only the quadratic kernel takes them."""
    from transformers.integrations import sdpa_attention

    theirs = sdpa_attention.use_gqa_in_sdpa

    def use_gqa(mask: Tensor | None, key: Tensor, *rest: Any) -> bool:
        return hardware.fuses_grouped_attention(to_autocast(key)) and theirs(mask, key, *rest)

    sdpa_attention.use_gqa_in_sdpa = use_gqa


def _skip_hub_kernel_routing(module: nn.Module) -> None:
    """If the `kernels` package is installed, it wraps attention in code that sets a global, and
    torch.compile then gives up on a recomputed block. We load no kernel for it to route to."""
    forward: Any = type(module).forward
    if getattr(forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        module.forward = MethodType(getattr(forward, "__wrapped__", forward), module)


def tune(model: nn.Module) -> None:
    if hardware.count_gpus():
        _guard_grouped_attention()
    for module in model.modules():
        if hasattr(module, "_kernel_funcs"):
            _skip_hub_kernel_routing(module)
        if _is_plain_rms_norm(module):
            vars(module)["eps"] = module.variance_epsilon
            module.__class__ = RMSNorm
        elif type(module).__name__.endswith("RotaryEmbedding"):
            module.register_forward_hook(_narrow_angles)


@contextmanager
def one_document_a_row() -> Iterator[None]:
    """Skip transformers' search for packed documents, which waits for the device each pass."""
    from transformers import masking_utils

    search = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = search
