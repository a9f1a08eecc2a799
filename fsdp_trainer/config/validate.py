"""Turns settings into a `Config`. Every message about a key or a value is worded here."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from fsdp_trainer.config import limits
from fsdp_trainer.config.credentials import scrub
from fsdp_trainer.config.files import MAX_DEPTH, check_limits
from fsdp_trainer.config.keys import all_keys, keys_of, nearest, sections, with_any_name
from fsdp_trainer.config.parse import Setting, is_inside_mapping, shown
from fsdp_trainer.config.schema import Config
from fsdp_trainer.config.synonyms import synonym
from fsdp_trainer.errors import UserError
from fsdp_trainer.registry import MODELS


def unknown_key(name: str, kind: str | None) -> str:
    """Says why `name` is no key of this kind of model (or of any), and what was probably meant."""
    keys = keys_of(kind) if kind else all_keys()
    if name in sections():
        example = next((k for k in (f"{name}.name", f"{name}.kind") if k in keys), f"{name}.KEY")
        return f"{name} is a section, not a key. Set {example}; see `fsdp-trainer keys {name}`."
    if owners := [other for other in MODELS if name in keys_of(other)]:
        return (
            f"{name} is not a key of model.kind={kind}. "
            f"Remove it, or set model.kind to {' or '.join(owners)}."
        )
    section = name.rpartition(".")[0]
    label = name if name.isprintable() and len(name) < 80 else shown(name)
    # `optin.eps` is nearer to optim.eps than to what another trainer calls `eps`.
    guess = nearest(name, keys, at_least=0.9) if section else None
    reordered = (key for key in keys if sorted(key) == sorted(name))
    guess = guess or next(reordered, None) or synonym(name)
    if guess is None or (section == "model" and guess.startswith("model.") and guess not in keys):
        guess = nearest(name, keys)
    if guess:
        return f"Unknown key {label}. Did you mean {guess}?"
    listing = f"fsdp-trainer keys {section}" if section in sections() else "fsdp-trainer keys"
    return f"Unknown key {label}. `{listing}` lists the keys."


def _place(tree: dict[str, Any], setting: Setting, value: Any) -> None:
    *parents, leaf = setting.key.split(".")
    for depth, parent in enumerate(parents, 1):
        if tree.get(parent) is None:
            tree[parent] = {}
        tree = tree[parent]
        if not isinstance(tree, dict):
            raise setting.refuse(
                f"{setting.key} cannot be set, because {'.'.join(parents[:depth])} is no mapping."
            )
    tree[leaf] = value


def _name_of(setting: Setting) -> str:
    """Returns the setting's key, or that of the mapping which it is a part of."""
    parts = setting.key.split(".")
    is_part = is_inside_mapping(setting.key) and all(parts) and len(parts) <= MAX_DEPTH
    return ".".join(parts[:2]) if is_part else setting.key


def validate(settings: Sequence[Setting], kind: str) -> Config:
    """Returns the config that `settings` describe; a later one replaces an earlier one."""
    keys = keys_of(kind)
    if unknown := [setting for setting in settings if keys.find(_name_of(setting)) is None]:
        # Another trainer's file has many, and each has its answer.
        first, *others = unknown
        listed = [first, *(s for s in others if synonym(s.key) or s.key in sections())]
        causes = (setting.refuse(unknown_key(_name_of(setting), kind)) for setting in listed[:30])
        raise UserError("\n".join(map(str, causes)))
    latest = {setting.key: setting for setting in settings}
    public = "data.public_queries" in latest and latest["data.public_queries"].value is True
    tree: dict[str, Any] = {}
    for setting in settings:
        parts, value = setting.key.split("."), setting.value
        if scrub({parts[-1]: value}, public) != {parts[-1]: value}:
            raise setting.refuse(
                f"{setting.key} holds a credential, or a URL whose query may be one, and it would "
                "be saved with the run. Put it in the environment (HF_TOKEN, WANDB_API_KEY, "
                "AWS_*), log in first, or download the file."
            )
        _place(tree, setting, copy.deepcopy(value))
    tree.setdefault("model", {})["kind"] = kind
    check_limits(tree, "The recipe with its overrides")
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise UserError(_explain(error, latest, kind)) from None
    _require_sane_sizes(config, latest)
    return config


def _require_sane_sizes(config: Config, settings: Mapping[str, Setting]) -> None:
    for name, most in limits.excesses(config.model_dump(), limits.RECIPE):
        setting = settings.get(name, Setting(name, config.at(name)))
        raise setting.refuse(f"{name} cannot be {shown(setting.value)}. The limit is {most}.")
    if (tokens := config.train.global_batch * config.data.seq_len) > limits.STEP_TOKENS:
        raise UserError(
            f"train.global_batch x data.seq_len is {tokens:,} tokens a step, and the limit is "
            f"{limits.STEP_TOKENS:,}. train.global_batch counts sequences, not tokens."
        )


def _explain(error: ValidationError, settings: Mapping[str, Setting], kind: str) -> str:
    keys = keys_of(kind)
    lines: dict[str, str] = {}
    problems = error.errors()
    # A union fails once for each member. A range or a rule of ours says the most.
    problems.sort(key=lambda p: not p["type"].startswith(("greater", "less", "value_", "too_")))
    for problem in problems:
        path = [str(part) for part in problem["loc"]]
        name = next((n for i in range(len(path)) if keys.find(n := ".".join(path[: i + 1]))), None)
        cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if name is None:
            lines.setdefault(cause, f"{cause}.")
            continue
        is_item = any(isinstance(part, int) for part in problem["loc"])
        if problem["type"] == "missing" and not is_item:
            lines.setdefault(name, f"{name} is not set, and has no default.")
            continue
        if is_item or problem["type"].startswith(("greater", "less", "value_", "too_", "finite")):
            cause = cause.replace("Input should", "Each item must" if is_item else "It must")
            cause = cause.replace("Field required", "The list is too short")
        else:
            *first, last = (keys.get(name) or keys[with_any_name(name)]).values
            cause = f"Expected {', '.join(first)} or {last}" if first else f"Expected {last}"
        setting = settings.get(name, Setting(name, problem["input"]))
        message = f"{name} cannot be {shown(setting.value)}. {cause[0].upper()}{cause[1:]}."
        lines.setdefault(name, str(setting.refuse(message)))
    return "\n".join(list(lines.values())[:4])
