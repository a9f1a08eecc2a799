"""From `model.path` and `model.config` to a transformers model that has no weights yet."""

from __future__ import annotations

import copy
import difflib
import inspect
import json
import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fsdp_trainer.config.models import HFConfig
from fsdp_trainer.contracts import Json
from fsdp_trainer.errors import UserError

log = logging.getLogger(__name__)

# The recipes' models, so that planning and benchmarks need no download.
_SHIPPED = {"Qwen/Qwen3-1.7B-Base": "qwen3-1.7b-base.json"}
_OLDER_SPELLINGS = ("rope_theta", "rope_scaling", "torch_dtype", "auto_map", "attn_implementation")


def summary(error: BaseException) -> str:
    """The start of a library's message, which may run to pages."""
    return " ".join(" ".join(str(error).strip().splitlines()[:2]).split())[:300].rstrip(".")


def _read(path: str) -> Json:
    from transformers import PreTrainedConfig

    file = Path(path).expanduser()
    if file.is_dir():
        file /= "config.json"
    elif path in _SHIPPED:
        file = Path(__file__).with_name(_SHIPPED[path])
    try:
        if file.exists() or file.suffix == ".json" or path.startswith(("/", ".", "~")):
            return dict(json.loads(file.read_bytes()))
        return dict(PreTrainedConfig.get_config_dict(path)[0])
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"model.path: no config can be read from {path}: {summary(error)}.\n"
            "Give a Hugging Face name, a folder that holds config.json, or that file."
        ) from error


def _overlay(base: Json, changes: Json) -> Json:
    """Applied before the config is built, so that the values it derives follow the changes."""
    out = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        out[key] = _overlay(base[key], value) if nested else value
    if "rope_theta" in changes and "rope_theta" in (out.get("rope_parameters") or {}):
        out["rope_parameters"] = {**out["rope_parameters"], "rope_theta": out.pop("rope_theta")}
    if "num_hidden_layers" in changes and "layer_types" not in changes and out.get("layer_types"):
        out["layer_types"] = out["layer_types"][: changes["num_hidden_layers"]]
    return out


def _config_class(values: Json, config: HFConfig) -> Any:
    from transformers import CONFIG_MAPPING
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    kind, code = values.get("model_type"), values.pop("auto_map", None) or {}
    if code and config.trust_remote_code:
        # Each reference names its repository, so that a checkpoint finds the code with no path.
        home = Path(config.path or "").expanduser()
        origin = (home.parent if home.is_file() else home).resolve() if home.exists() else home
        values["auto_map"] = {
            key: f"{origin}--{name}" if isinstance(name, str) and "--" not in name else name
            for key, name in code.items()
        }
        if "AutoConfig" in code:
            return get_class_from_dynamic_module(values["auto_map"]["AutoConfig"], str(origin))
    if kind == "mistral" and "layer_types" in values:
        kind = values["model_type"] = "ministral"  # As AutoConfig reads such a file.
    if isinstance(kind, str) and kind in CONFIG_MAPPING:
        return CONFIG_MAPPING[kind]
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


def _check_keys(changes: Json, file: Json, config_class: Any) -> None:
    """transformers stores any key in silence, so a mistyped size would give the default one."""
    if "architectures" in changes or "transformers_version" in changes:
        return  # A whole saved config, which may hold its authors' notes.
    known = {*file, *_OLDER_SPELLINGS, *config_class.attribute_map, *dir(config_class)}
    known.update(inspect.signature(config_class.__init__).parameters)
    for key in sorted(changes.keys() - known):
        problem = f"model.config.{key}: is not a declared setting of {config_class.__name__}."
        if near := difflib.get_close_matches(key, known, 1, cutoff=0.85):
            raise UserError(f"{problem} Did you mean {near[0]}?")
        log.warning("%s It may have no effect.", problem)


def load_config(config: HFConfig) -> Any:
    """transformers' config object."""
    file = _read(config.path) if config.path else {}
    values = copy.deepcopy(_overlay(file, config.config))
    if values.get("quantization_config"):
        raise UserError(
            f"model.path: {config.path} is quantised, so it cannot be trained here. "
            "Name the model that it was made from."
        )
    config_class = _config_class(values, config)
    _check_keys(config.config, file, config_class)
    try:
        loaded = config_class.from_dict(config_class._decode_special_floats(values))
    except Exception as error:  # Its validators raise types of their own.
        raise UserError(f"model.config: transformers refuses it: {summary(error)}.") from error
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
    if (
        named.endswith("ForCausalLM")
        and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        # The text half of some multimodal models has a class, but no entry in that table.
        model_class = getattr(transformers, named, None)
        if getattr(model_class, "config_class", None) is type(config):
            return model_class._from_config(config, dtype=torch.float32)  # type: ignore[union-attr]
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, trust_remote_code=trust_remote_code
    )


def blank_model(config: Any, trust_remote_code: bool, real_up_to: int = 0, seed: int = 0) -> Any:
    """Parameters go to meta as they are registered; buffers keep the values they compute.

    Parameters of at most `real_up_to` elements stay, and are initialised as usual.
    """
    from transformers.initialization import no_init_weights

    def place(module: nn.Module, name: str, value: nn.Parameter) -> nn.Parameter:
        if value.is_meta or 0 < value.numel() <= real_up_to:
            return value
        return nn.Parameter(value.to("meta"), value.requires_grad)

    hook = register_module_parameter_registration_hook(place)  # type: ignore[arg-type]
    try:
        with nullcontext() if real_up_to else no_init_weights(), torch.random.fork_rng(devices=[]):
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
    """The trunk that text goes through. A few models give the name to their head instead."""
    decoder: nn.Module = model.get_decoder()
    return model if decoder is model.get_output_embeddings() else decoder


def config_json(model: Any) -> Json:
    """What defines the model, without what only says where or how it was loaded."""
    incidental = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")
    values: Json = json.loads(
        model.config.to_json_string(),
        object_hook=lambda item: {k: v for k, v in item.items() if k not in incidental},
    )
    return {**values, "architectures": [type(model).__name__]}
