"""Turns `model.path` and `model.config` into a transformers model that has no weights yet."""

from __future__ import annotations

import copy
import difflib
import json
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fsdp_trainer.config import limits
from fsdp_trainer.contracts import Json
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.files import read_config, summary
from fsdp_trainer.models.hf.overrides import check_keys, overlay, override, parse
from fsdp_trainer.models.hf.quantised import method_of, unquantised
from fsdp_trainer.runtime.private.transformers import construct, skipping_init
from fsdp_trainer.storage import remote


def _with_class(values: Json, section: HFConfig) -> tuple[Json, Any]:
    """Returns the values as their config class takes them, and that class."""
    from transformers import CONFIG_MAPPING
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    for name, most in limits.excesses(values, limits.TRANSFORMERS, by_leaf=True):
        raise UserError(f"model.path, model.config: {name} is past its limit of {most}.")
    values = unquantised(values)  # So transformers never runs a quantizer, nor exports its config.
    kind, code = values.get("model_type"), values.pop("auto_map", None) or {}
    if code and section.trust_remote_code:
        # Each reference names its repository, so that a checkpoint finds the code with no path.
        home = remote.local(remote.place(section.path or ""), lambda name: name.endswith(".py"))
        origin = (home.parent if home.is_file() else home).resolve() if home.exists() else home
        code = values["auto_map"] = {
            key: f"{origin}--{name}" if isinstance(name, str) and "--" not in name else name
            for key, name in code.items()
        }
        if "AutoConfig" in code:
            return values, get_class_from_dynamic_module(code["AutoConfig"], str(origin))
    if kind == "mistral" and "layer_types" in values:
        kind = values["model_type"] = "ministral"  # As AutoConfig reads such a file.
    if isinstance(kind, str) and kind in CONFIG_MAPPING:
        return values, CONFIG_MAPPING[kind]
    if code:
        raise UserError(
            f"model.path: the model type {kind!r} comes with Python code of its own. "
            "If you trust it, set model.trust_remote_code=true."
        )
    if kind is None:
        raise UserError(
            "model.path: no model is named. Give a Hugging Face name, folder or config.json, "
            "or put a whole config, with its model_type, in model.config."
        )
    near = difflib.get_close_matches(str(kind), list(CONFIG_MAPPING.keys()), 1)
    remedy = f"Did you mean {near[0]}?" if near else "A newer transformers may have it."
    raise UserError(f"model.config.model_type: transformers does not know {kind!r}. {remedy}")


def is_whole(values: Json) -> bool:
    """Tells a saved config, which may hold its authors' notes, from a few overrides."""
    return "architectures" in values or "transformers_version" in values


def overridden(saved: Json, changes: Json, section: HFConfig) -> Json:
    if not changes:
        return saved
    return override(saved, changes, _with_class(overlay(saved, changes), section)[1])


def parse_values(values: Json, section: HFConfig) -> Any:
    """Returns transformers' config object.

    `section` says where a model's own code is, if it is trusted.
    """
    values, config_class = _with_class(values, section)
    return parse(config_class, values)


def load_config(section: HFConfig) -> Any:
    file = read_config(section.path) if section.path else {}
    values = overlay(file, section.config)
    if section.path and not file and "model_type" not in values:
        raise UserError(
            f"model.path: no config.json can be fetched for {section.path}. Check the name, and "
            "that the Hub can be reached or has been cached, or give a folder."
        )
    try:
        method_of(values)
    except UserError as error:
        raise UserError(f"model.path: {section.path or 'the model'} {error}") from error
    if not is_whole(section.config):
        if file:
            values = overridden(file, section.config, section)
        else:
            check_keys(values, _with_class(values, section)[1], strict=False)
    if section.vocab_size:
        values = overridden(values, {"vocab_size": section.vocab_size}, section)
    loaded = parse_values(values, section)
    heads, shared = (vars(loaded).get(f"num_{kind}_heads") for kind in ("attention", "key_value"))
    if isinstance(heads, int) and isinstance(shared, int) and shared and heads % shared:
        raise UserError(
            f"model.config: num_attention_heads={heads} must be a multiple of "
            f"num_key_value_heads={shared}."
        )
    return loaded


def _construct(config: Any, trust_remote_code: bool) -> Any:
    import transformers

    named = (config.architectures or [""])[0]
    listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if named.endswith("ForCausalLM") and not listed:
        # The text half of some multimodal models has a class, but no entry in that table.
        model_class = getattr(transformers, named, None)
        if getattr(model_class, "config_class", None) is type(config):
            return construct(model_class, config)
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, trust_remote_code=trust_remote_code
    )


def build_meta_model(
    config: Any, trust_remote_code: bool, real_up_to: int = 0, seed: int = 0
) -> Any:
    """Builds the model with its parameters on the meta device and its buffers real.

    Parameters of at most `real_up_to` elements stay, and are initialised as usual.
    """

    def place(module: nn.Module, name: str, value: nn.Parameter) -> nn.Parameter:
        if value.is_meta or 0 < value.numel() <= real_up_to:
            return value
        return nn.Parameter(value.to("meta"), value.requires_grad)

    hook = register_module_parameter_registration_hook(place)  # type: ignore[arg-type]
    try:
        with nullcontext() if real_up_to else skipping_init(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = _construct(copy.deepcopy(config), trust_remote_code)
    except (ValueError, KeyError, AssertionError, ImportError) as error:
        raise UserError(
            f"model.path: transformers cannot build a causal language model from this "
            f"{config.model_type} config: {summary(error)}."
        ) from error
    finally:
        hook.remove()
    model.tie_weights()
    return model


def decoder_of(model: Any) -> nn.Module:
    """Returns the trunk that text goes through.

    A few models give the name to their head instead.
    """
    decoder: nn.Module = model.get_decoder()
    return model if decoder is model.get_output_embeddings() else decoder


def config_json(model: Any) -> Json:
    """Returns what defines the model, without what only says where or how it was loaded."""
    incidental = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")
    values: Json = json.loads(
        model.config.to_json_string(),
        object_hook=lambda item: {k: v for k, v in item.items() if k not in incidental},
    )
    return {**values, "architectures": [type(model).__name__]}
