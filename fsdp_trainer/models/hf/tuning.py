"""Saves a transformers model time and activations, and leaves its function as it is."""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_trainer.distributed.sequences import active_split
from fsdp_trainer.kernels.attention import attend, by_scores
from fsdp_trainer.kernels.documents import to_device, visible, within
from fsdp_trainer.models.common.layers import RMSNorm
from fsdp_trainer.runtime.private.transformers import (
    attention_name,
    keep_weights_in_eval_mode,
    set_attention_name,
    takes_any_attention,
)
from fsdp_trainer.tensors import to_autocast

_ATTENTION = "fsdp_trainer"
_LOOKBACK = torch.int32  # As `within` gives it. No other mask has this type.
_EXTRAS = ("softcap", "position_bias")
# transformers has no sdpa for these, only because their heads have sinks.
_WITH_SINKS = ("gpt_oss",)


class _Rows(NamedTuple):
    positions: Tensor | None
    whole_length: int | None = None
    """If the model is given only a stretch of them."""


# transformers hands a mask function no positions.
_current: ContextVar[_Rows | None] = ContextVar("rows", default=None)


class CannotSplit(NotImplementedError):
    """This attention would see only the rank's own stretch of each row."""


def _is_plain_rms_norm(module: nn.Module) -> bool:
    """Tries the module out, since some RMSNorms add one to the weight, gate or group."""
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
    """Casts the angles, or autocast would turn every query and key into fp32 and back."""
    if isinstance(output, tuple) and all(t.dtype == torch.float32 for t in output):
        return tuple(to_autocast(t) for t in output)
    return output


def _skip_hub_kernel_routing(module: nn.Module) -> None:
    """Unwraps the module's `forward`.

    If the `kernels` package is installed, it wraps attention in code that sets a global, and
    torch.compile then gives up on a recomputed block. We load no kernel for it to route to.
    """
    forward: Any = type(module).forward
    if getattr(forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        module.forward = MethodType(getattr(forward, "__wrapped__", forward), module)


def _mask(**arguments: Any) -> Tensor | None:
    """Implements transformers' AttentionMaskInterface.

    Inside `call` it gives None for causal attention, each token's lookback for documents and
    sliding windows, and a dense mask for any other pattern.
    """
    from transformers.masking_utils import sdpa_mask

    current = _current.get()
    if current is None:
        return sdpa_mask(**arguments)
    length = current.whole_length or arguments["q_length"]
    window, lookback = arguments.get("local_size"), current.positions
    if not arguments.get("allow_is_causal_skip"):
        if current.whole_length:
            raise CannotSplit
        mask = sdpa_mask(
            **arguments | {"attention_mask": None, "allow_is_bidirectional_skip": False}
        )
        return mask if lookback is None else mask & visible(lookback)
    if window is not None and window < length:
        lookback = (
            to_device(torch.arange(length)[None], arguments["device"])
            if lookback is None
            else lookback
        )
        return within(lookback, window)
    return None if lookback is None else within(lookback, length)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Implements transformers' AttentionInterface.

    Whatever `attend` cannot do goes to its "sdpa".
    """
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    mask, causal = attention_mask, options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    is_lookback = mask is not None and mask.dtype == _LOOKBACK
    ours = is_lookback or (mask is None and causal)
    split, sinks = active_split(module), options.get("s_aux")
    if split and sinks is not None:
        raise CannotSplit
    if ours and query.shape[2] == key.shape[2] and all(options.get(k) is None for k in _EXTRAS):
        attention = partial(attend, lookback=mask, scale=scaling, dropout=dropout, sinks=sinks)
        out = split.attend(attention, query, key, value) if split else attention(query, key, value)
        return out.transpose(1, 2).contiguous(), None
    if split:
        raise CannotSplit
    if mask is not None and is_lookback:
        mask = visible(mask)
    if sinks is not None:
        # Only decoding comes here. It has no mask if its one query sees every key.
        mask = query.new_ones((), dtype=torch.bool) if mask is None else mask
        out = by_scores(query, key, value, mask, dropout, scaling or key.shape[3] ** -0.5, sinks)
        return out.transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(
        module, query, key, value, mask, dropout=dropout, scaling=scaling, **options
    )


def _use_our_attention(model: Any) -> None:
    """Replaces sdpa. Models with soft caps keep transformers' eager attention."""
    from transformers import AttentionInterface, AttentionMaskInterface

    config = model.config.get_text_config(decoder=True)
    # A chunked mask is announced by `local_size` too, and could not be told from a window.
    chunked = getattr(config, "attention_chunk_size", None)
    usual = "eager" if config.model_type in _WITH_SINKS else "sdpa"
    if attention_name(config) == usual and takes_any_attention(model) and not chunked:
        AttentionInterface.register(_ATTENTION, _attention)
        AttentionMaskInterface.register(_ATTENTION, _mask)
        set_attention_name(config, _ATTENTION)


def tune(model: nn.Module, keep_attention: bool = False) -> None:
    if not keep_attention:
        _use_our_attention(model)
    for module in model.modules():
        keep_weights_in_eval_mode(module)
        if hasattr(module, "_kernel_funcs"):
            _skip_hub_kernel_routing(module)
        if _is_plain_rms_norm(module):
            vars(module)["eps"] = module.variance_epsilon
            module.__class__ = RMSNorm
        elif type(module).__name__.endswith("RotaryEmbedding"):
            module.register_forward_hook(_narrow_angles)


def call(model: Any, inputs: Tensor, positions: Tensor | None, **options: Any) -> Any:
    """Runs a tuned model. If `positions` are given, attention stays inside documents."""
    options = {"use_cache": False, "return_dict": True, **options}
    if positions is not None:
        options["position_ids"] = positions
    config = model.config.get_text_config(decoder=True)
    name, rows = attention_name(config), _Rows(positions)
    if positions is None and config.model_type in _WITH_SINKS:
        # Sinks need the kernels for documents, whose bounds the host should know.
        rows = _Rows(to_device(torch.arange(inputs.shape[1])[None], inputs.device))
    if split := active_split(model):
        if name != _ATTENTION:
            raise CannotSplit
        rows = _Rows(split.whole.positions, split.whole.inputs.shape[1])
    needs_no_search = name == _ATTENTION or (name == "eager" and positions is None)
    if options["use_cache"] or not needs_no_search:
        return model(input_ids=inputs, **options)
    # Without a padding mask, transformers searches for documents, which waits for the GPU.
    unpadded = torch.ones_like(inputs)
    token = _current.set(rows)
    try:
        return model(input_ids=inputs, attention_mask=unpadded, **options)
    finally:
        _current.reset(token)
