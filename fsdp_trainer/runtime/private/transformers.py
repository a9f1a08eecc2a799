"""Holds the private and undocumented names that we use of transformers, and imports them late."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor


def download(repository: str, name: str) -> str | None:
    """Returns the cached path of a repository's file, or None if it has no such file."""
    from transformers.utils import cached_file

    return cached_file(repository, name, _raise_exceptions_for_missing_entries=False)


def keep_weights_in_eval_mode(module: Any) -> None:
    """RWKV would halve some of them in place, and a checkpoint would save them so."""
    if hasattr(module, "_rescale_layers"):
        module._rescale_layers = lambda: None


def parse_config(config_class: Any, values: Mapping[str, Any]) -> Any:
    return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(values)))


def construct(model_class: Any, config: Any) -> Any:
    return model_class._from_config(config, dtype=torch.float32)


def skipping_init() -> AbstractContextManager[None]:
    from transformers.initialization import no_init_weights

    return no_init_weights()


def init_rule(module: Any) -> Callable[[Any], None] | None:
    """Returns the function with which a transformers model initialises each module inside it."""
    return getattr(module, "_init_weights", None)


def ignored_on_load(model: Any) -> Sequence[str]:
    """Returns patterns of the saved weights that the model is known not to use."""
    return tuple(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def balance_loss(model: Any) -> Callable[..., Tensor] | None:
    return getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)


def router_modules(decoder: Any) -> dict[Any, int]:
    """Returns the modules that give `router_logits`, each with their place in its output."""
    tables = (getattr(module, "can_record_outputs", {}) for module in decoder.modules())
    recorder: Any = next(filter(None, (table.get("router_logits") for table in tables)), None)
    kind, name = getattr(recorder, "target_class", None), getattr(recorder, "layer_name", None)
    return {
        module: recorder.index
        for path, module in decoder.named_modules()
        if kind and isinstance(module, kind) and (not name or f".{name.strip('.')}." in f".{path}.")
    }


def experts_name(config: Any) -> str:
    return str(config._experts_implementation)


def register_experts(config: Any, name: str, forward: Callable[..., Tensor]) -> None:
    """Makes `forward` the implementation of the experts that have this config."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(name, forward)
    config._experts_implementation = name


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    gated: Tensor = experts._apply_gate(gate_and_up)
    return gated


def natural_order(name: str) -> Any:
    from transformers.core_model_loading import dot_natural_key

    return dot_natural_key(name)


class Conversions:
    """Says how a model's weights are renamed, stacked and joined between its files and memory."""

    def __init__(self, model: Any) -> None:
        from transformers import core_model_loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        table = get_model_conversion_mapping(model)
        self._model, self._state, self._loading = model, model.state_dict(), core_model_loading
        self._renames = [r for r in table if isinstance(r, core_model_loading.WeightRenaming)]
        self._converters = [r for r in table if isinstance(r, core_model_loading.WeightConverter)]

    def route(self, key: str) -> tuple[str, str | None]:
        """Returns a saved weight's name in memory, and its converter's pattern if it needs
        converting."""
        name, pattern = self._loading.rename_source_key(
            key, self._renames, self._converters, self._model.base_model_prefix, self._state
        )
        if name in self._state:
            return name, pattern
        return key if key in self._state else name, None

    def convert(
        self, name: str, patterns: Mapping[str, str], read: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        """Returns the weights made from the saved ones that `route` sends to `name`."""
        first = next(iter(patterns.values()))
        rule = copy.deepcopy(next(r for r in self._converters[::-1] if first in r.source_patterns))
        for key, pattern in patterns.items():
            rule.add_tensor(name, key, pattern, partial(read, key))
        made = rule.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def as_saved(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns weights under the names, and in the shapes, that `save_pretrained` gives them."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, weights)


def attention_name(config: Any) -> str:
    return str(config._attn_implementation)


def set_attention_name(config: Any, name: str) -> None:
    config._attn_implementation = name


def takes_any_attention(model: Any) -> bool:
    """Says whether it calls the AttentionInterface, and hands it any mask unread, as for flash."""
    return bool(model._supports_attention_backend and model._supports_flash_attn)


def fp32_patterns(model: Any, dtype: Any) -> list[str]:
    """Returns patterns of the weights that transformers loads in fp32 when it is asked for
    `dtype`."""
    return list(model._get_dtype_plan(dtype))
