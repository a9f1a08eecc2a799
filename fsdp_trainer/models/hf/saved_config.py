"""Writes an export's config.json: the source's, changed only where the trained model differs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from fsdp_trainer.contracts import Json
from fsdp_trainer.errors import UserError

Describe = Callable[[Json], Json]
"""From a config.json to the full config of the model that it builds."""

# These change what a training step returns or keeps, not what the model computes.
_TRAINING_ONLY = {
    "output_router_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "use_cache": True,
}
_IGNORED = {*_TRAINING_ONLY, "router_aux_loss_coef", "aux_loss_coef", "auto_map"}
_ABSENT = object()


def differences(before: Json, after: Json) -> Iterator[tuple[list[str], Any]]:
    """Yields the paths of the settings that change what the model computes, and their new
    values."""
    for key in sorted((before.keys() | after.keys()) - _IGNORED):
        old, new = before.get(key, _ABSENT), after.get(key, _ABSENT)
        if key.endswith("_config") and isinstance(old, dict) and isinstance(new, dict):
            yield from (([key, *path], value) for path, value in differences(old, new))
        elif old != new:
            yield [key], new


def _older_rope(rope: Json) -> Json:
    """Returns `rope_parameters` as transformers 4 and most other readers spell them."""
    scaling = dict(rope.get("full_attention") or rope)
    older = {k: scaling.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in scaling}
    return {**older, "rope_scaling": None if scaling == {"rope_type": "default"} else scaling}


def _changed(config: Json, changes: list[tuple[list[str], Any]]) -> Json:
    out = copy.deepcopy(config)
    for (*parents, key), value in changes:
        section = out
        for parent in parents:
            section = section.setdefault(parent, {})
        if value is _ABSENT:
            section.pop(key, None)
        else:
            section[key] = value
    return out


def _builds(config: Json, trained: Json, describe: Describe) -> bool:
    with suppress(UserError):
        return not any(differences(describe(config), trained))
    return False


def _states(config: Json, path: list[str]) -> bool:
    return path[0] in config and (len(path) == 1 or _states(config[path[0]] or {}, path[1:]))


def config_like(source: Json, trained: Json, describe: Describe) -> Json:
    """Returns `source`, in its own form and with its own keys, made to build the `trained`
    model."""
    before = describe(source)
    # Some multimodal models are trained as their text half alone.
    half = before["model_type"] != source.get("model_type") and "text_config" in source
    changes, optional = [], []
    for path, value in differences(before, trained):
        path = ["text_config", *path] if half else path
        changes.append((path, value))
        if not _states(source, path):
            optional.append(changes[-1])
        if path[-1] == "rope_parameters" and isinstance(value, dict):
            for key, older in _older_rope(value).items():
                if _states(source, [*path[:-1], key]) or (older and not _states(source, path)):
                    changes.append(([*path[:-1], key], older))
    # Keys that the source lacks are added only if they do not follow from the others.
    for change in optional:
        fewer = [other for other in changes if other is not change]
        if _builds(_changed(source, fewer), trained, describe):
            changes = fewer
    config = _changed(source, changes)
    if changes and not _builds(config, trained, describe):
        raise UserError("its config cannot describe the trained model.")
    return config


def config_alone(trained: Json, describe: Describe) -> Json:
    """Returns the config of a model with no source, with rotary settings in both spellings if they
    can be."""
    config: Json = {key: _TRAINING_ONLY.get(key, value) for key, value in trained.items()}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = {key: _TRAINING_ONLY.get(key, value) for key, value in text.items()}
    parents = ["text_config"] if text else []
    if rope := (text or config).get("rope_parameters"):
        both = _changed(config, [([*parents, k], v) for k, v in _older_rope(rope).items()])
        if _builds(both, trained, describe):
            return both
    return config
