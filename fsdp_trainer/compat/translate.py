"""Turns a command line of one of the original scripts into a recipe and overrides.

In rising precedence: the recipe, the script's defaults (only if no recipe is named), the
two flat files, flags, and key=value.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fsdp_trainer.compat.aliases import ALIASES, FINEWEB, FLAT_FILES, STANDS_IN, ZBP, Alias
from fsdp_trainer.config.base import Count, NonNegative
from fsdp_trainer.config.files import Bare, read_yaml, typed
from fsdp_trainer.config.keys import all_keys, nearest
from fsdp_trainer.config.load import combine, read_recipe
from fsdp_trainer.config.parse import Setting, flatten, parse_overrides, parse_value, shown
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

_BY_NAME = {alias.name: alias for alias in ALIASES}
_FLAT = [name for name in _BY_NAME if not name.startswith("--")]


def translate(
    recipe: str | None, flags: Mapping[str, str], overrides: Sequence[str], world_size: int
) -> tuple[list[Setting], list[Setting]]:
    """Returns the recipe's settings, and the overrides that `flags` and `overrides` amount to."""
    scripts = {ZBP if flag in FLAT_FILES else _BY_NAME[flag].script for flag in flags}
    given: list[Setting] = []
    if recipe is None:
        has_files = any(flag in flags for flag in FLAT_FILES)
        if not has_files and FINEWEB not in scripts:
            raise UserError(f"Give a RECIPE first, or bp_zbp's files: {' and '.join(FLAT_FILES)}.")
        script = ZBP if has_files else FINEWEB
        recipe = STANDS_IN[script]
        given += [
            Setting(alias.name, Bare(alias.default), f"{script}'s default")
            for alias in ALIASES
            if alias.script == script and alias.default
            if all(_BY_NAME[flag].key != alias.key for flag in flags if flag in _BY_NAME)
        ]
    base = read_recipe(recipe)
    for flag in FLAT_FILES:
        if flag in flags:
            given += _read_flat(Path(flags[flag]))
    given += [Setting(flag, Bare(flags[flag])) for flag in flags if flag not in FLAT_FILES]
    own: list[Setting] = []
    for override in overrides:
        name, _, text = override.partition("=")
        if ZBP in scripts and name in _FLAT:
            given.append(Setting(name, parse_value(str(_BY_NAME[name].key), text)))
        else:
            own += parse_overrides([override])

    latest = {setting.key: setting for setting in given}
    aliases = [alias for alias in ALIASES if alias.name in latest]
    for alias in aliases:
        if alias.key is None:
            logger.info("%s has no effect: data is always prefetched.", alias.name)
    plain = [
        Setting.read(alias.key, latest[alias.name].value, latest[alias.name].origin or alias.name)
        for alias in aliases
        if alias.key and not alias.convert
    ]
    for alias in aliases:
        if alias.key and alias.convert and all(setting.key != alias.key for setting in own):
            setting = latest[alias.name]
            run = combine(base, [*plain, *own])
            try:
                value = alias.convert(_read(alias, setting.value), run, world_size)
            except ValueError as error:
                cause = f"{alias.name} cannot be {shown(setting.value)}. {error}."
                raise setting.refuse(cause) from None
            plain.append(Setting.read(alias.key, value, setting.origin or alias.name))
    return base, [*plain, *own]


def _read_flat(path: Path) -> list[Setting]:
    settings = list(flatten(read_yaml(path), str(path)))
    for setting in settings:
        if setting.key not in _FLAT:
            guess = nearest(setting.key, _FLAT)
            remedy = f"Did you mean {guess}?" if guess else f"The keys are {', '.join(_FLAT)}."
            if setting.key in all_keys():
                remedy = "This looks like a recipe, which goes first and with no flag."
            raise setting.refuse(f"{shown(setting.key)} is no key of bp_zbp's files. {remedy}")
    return settings


def _read(alias: Alias, value: Any) -> Any:
    if alias.takes in ("value", "switch"):
        return str(value)
    try:
        if alias.takes == "count":
            return TypeAdapter(Count).validate_python(typed(value))
        number = TypeAdapter(NonNegative, config={"allow_inf_nan": False})
        above, _, below = str(value).partition("/")
        return number.validate_python(above) / number.validate_python(below or 1)
    except (ValidationError, ZeroDivisionError):
        kind = "a whole number" if alias.takes == "count" else "a number"
        raise ValueError(f"Expected {kind}, 0 or more") from None
