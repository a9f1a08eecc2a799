"""Applies `model.config` to a saved config: each key acts or is refused, and changes no other."""

from __future__ import annotations

import difflib
import inspect
import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsdp_trainer.contracts import Json
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf.files import summary
from fsdp_trainer.runtime.private.transformers import parse_config

log = logging.getLogger(__name__)

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")
_LOADING_KEYS = ("model_type", "auto_map", "attn_implementation", "experts_implementation")
# Rotary settings that do not belong to one kind of scaling.
_UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def parse(config_class: Any, values: Json) -> Any:
    try:
        return parse_config(config_class, values)
    except Exception as error:  # Its validators raise types of their own.
        raise UserError(f"model.config: transformers refuses it: {summary(error)}.") from error


def overlay(base: Json, changes: Json) -> Json:
    """Merges the changes in without checking them."""
    out = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        out[key] = overlay(base[key], value) if nested else value
    if "rope_theta" in changes and "rope_theta" in (out.get("rope_parameters") or {}):
        out["rope_parameters"] = {**out["rope_parameters"], "rope_theta": out.pop("rope_theta")}
    if "num_hidden_layers" in changes and "layer_types" not in changes and out.get("layer_types"):
        out["layer_types"] = out["layer_types"][: changes["num_hidden_layers"]]
    return out


def _settings(config_class: Any) -> set[str]:
    """Returns the keys that the class declares, and those that its model's code reads.

    The source is searched because building the model would miss keys that only its forward pass
    reads, such as OLMoE's `sliding_window`, and those that the config converts and drops.
    """
    known = {*inspect.signature(config_class.__init__).parameters, *config_class.attribute_map}
    if "rope_parameters" in known:
        known.update(ROPE_KEYS)
    for file in Path(inspect.getfile(config_class)).parent.glob("*.py"):
        found = re.findall(
            rb'(?:config\.|config, "|kwargs\.(?:get|pop)\(")(\w+)', file.read_bytes()
        )
        known.update(map(bytes.decode, found))
    return known | {*_LOADING_KEYS, "is_causal"}


def check_keys(changes: Json, config_class: Any, *, strict: bool) -> None:
    """Refuses unknown keys. transformers stores them in silence, and keeps its default."""
    known = _settings(config_class)
    for key in sorted(changes.keys() - known - {"torch_dtype", *(() if strict else ROPE_KEYS)}):
        problem = f"model.config.{key}: is not a setting of {config_class.__name__}."
        if near := difflib.get_close_matches(key, known, 1, cutoff=0.85):
            raise UserError(f"{problem} Did you mean {near[0]}?")
        if strict:
            raise UserError(f"{problem} It would have no effect, so remove it.")
        log.warning("%s It may have no effect.", problem)


def _change_rope(rope: Json, changes: Json) -> Json:
    from transformers.modeling_rope_utils import RopeParameters

    if by_layer := [name for name, value in rope.items() if isinstance(value, dict)]:
        # As in transformers, settings that name no layer type are for full attention.
        changes = dict(changes)
        named = {name: changes.pop(name) for name in by_layer if name in changes}
        if changes and "full_attention" in by_layer:
            named["full_attention"] = changes | named.get("full_attention", {})
        elif changes:
            raise UserError(f"model.config.rope_parameters: give them under one of {by_layer}.")
        return rope | {name: _change_rope(rope[name], each) for name, each in named.items()}
    changes = {"rope_type" if key == "type" else key: value for key, value in changes.items()}
    kind = changes.get("rope_type", rope["rope_type"])
    known = {*rope, *_UNSCALED, "rope_type"}
    if kind != "default":
        known.update(RopeParameters.__annotations__)
    if unknown := sorted(changes.keys() - known):
        raise UserError(f"model.config: {unknown[0]} has no effect with rope_type={kind}.")
    kept = rope if kind == rope["rope_type"] else {k: rope[k] for k in _UNSCALED if k in rope}
    return kept | changes


def _rope_changes(changes: Json) -> Json:
    """Returns the rotary changes, given in any of their spellings. Null turns scaling off."""
    rope: Json = {}
    for key in filter(changes.__contains__, ROPE_KEYS):
        if key not in ("rope_scaling", "rope_parameters"):
            rope[key] = changes[key]
        elif isinstance(changes[key], dict | None):
            rope |= changes[key] or {"rope_type": "default"}
        else:
            raise UserError(f"model.config.{key}: must be a mapping, or null.")
    return rope


def _require_effect(wanted: Json, got: Json, prefix: str = "model.config.") -> None:
    for key, value in wanted.items():
        if isinstance(value, dict) and isinstance(got.get(key), dict):
            _require_effect(value, got[key], f"{prefix}{key}.")
        elif value is not None and key not in _LOADING_KEYS and got.get(key) != value:
            raise UserError(
                f"{prefix}{key}: would have no effect, because transformers sets it to "
                f"{got.get(key)} given the model's other settings."
            )


def _override_text(values: Json, changes: Json, config_class: Any) -> tuple[Json, Json]:
    """Returns a multimodal config with its text settings changed, and the changes that are left."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    text_class = type(parse(config_class, values).text_config)
    moved = changes.keys() & _settings(text_class) - {*_LOADING_KEYS, *config_class.sub_configs}
    inner = {key: changes[key] for key in moved} | changes.get("text_config", {})
    left = {k: v for k, v in changes.items() if k != "text_config" and k not in moved - {*values}}
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
    if getattr(model_class, "config_class", None) is text_class:
        for key in left.keys() - moved - {*_LOADING_KEYS}:
            raise UserError(f"model.config.{key}: has no effect on the text model that is trained.")
    return {**values, "text_config": override(values["text_config"], inner, text_class)}, left


def _derives_layer_types(values: Json, config_class: Any) -> bool:
    with suppress(UserError):
        derived = parse(config_class, {**values, "layer_types": None})
        return bool(getattr(derived, "layer_types", None) == values["layer_types"])
    return False


def override(values: Json, changes: Json, config_class: Any) -> Json:
    if not changes:
        return values
    if "text_config" in config_class.sub_configs and values.get("text_config"):
        values, changes = _override_text(values, changes, config_class)
    for key in changes.keys() & {"dtype", "torch_dtype"}:
        raise UserError(f"model.config.{key}: has no effect. Use precision, or export --dtype.")
    check_keys(changes, config_class, strict=True)
    if "layer_types" in values and _derives_layer_types(values, config_class):
        # So that it follows a new sliding window or depth.
        values = {key: value for key, value in values.items() if key != "layer_types"}
    rotary = "rope_parameters" in inspect.signature(config_class.__init__).parameters
    plain = {key: value for key, value in changes.items() if not (rotary and key in ROPE_KEYS)}
    values = overlay(values, plain)
    values |= {config_class.attribute_map.get(key, key): values[key] for key in plain}
    if rotary and (rope := _rope_changes(changes)):
        rope = _change_rope(parse(config_class, values).rope_parameters or {}, rope)
        values = {key: value for key, value in values.items() if key not in ROPE_KEYS}
        values["rope_parameters"] = plain["rope_parameters"] = rope
    loaded = parse(config_class, values)
    got = {key: getattr(loaded, key, None) for key in plain}
    _require_effect(plain, json.loads(json.dumps(got, default=vars, skipkeys=True)))
    return values
