"""Turns a recipe and its overrides into one flat list of typed settings."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

from fsdp_trainer.config.credentials import scrub, scrub_text
from fsdp_trainer.config.files import Bare, check_limits, parse_yaml, typed
from fsdp_trainer.config.keys import Key, all_keys, sections
from fsdp_trainer.errors import UserError

Overrides = Sequence[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any
    origin: str = ""
    """A file and line, or a flag; empty for a plain override."""

    @classmethod
    def read(cls, name: str, value: Any, origin: str = "") -> "Setting":
        """Returns a setting whose value, if it was unquoted, has the type that its key wants."""
        key = all_keys().find(name)
        return cls(name, typed(value) if key is None else _read_value(key, value), origin)

    def refuse(self, cause: str) -> UserError:
        return UserError(scrub_text(f"{self.origin}: {cause}" if self.origin else cause))


def values_of(settings: Iterable[Setting]) -> dict[str, Any]:
    return {setting.key: setting.value for setting in settings}


def shown(value: Any) -> str:
    """Formats a value, short enough for a message."""
    printer = reprlib.Repr()
    printer.maxstring, printer.maxlevel = 80, 2
    value = scrub(typed(value))
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return printer.repr(value)


def flatten(tree: Mapping[str, Any], source: str = "", prefix: str = "") -> Iterator[Setting]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        origin = f"{source}:{line}" if source and (line := getattr(name, "line", None)) else source
        if isinstance(value, Mapping) and key not in all_keys() and not is_inside_mapping(key):
            yield from flatten(value, source, key + ".")
        elif not (key in sections() and source and typed(value) is None):
            yield Setting.read(key, value, origin)


def is_inside_mapping(name: str) -> bool:
    return any(name.startswith(f"{k.name}.") and k.takes(dict) for k in all_keys().values())


def parse_overrides(overrides: Overrides) -> list[Setting]:
    if isinstance(overrides, Mapping):
        check_limits(dict(overrides), "overrides")
        return list(flatten(overrides))
    settings: list[Setting] = []
    for override in [overrides] if isinstance(overrides, str) else overrides:
        name, equals, text = override.partition("=")
        name = name.strip()
        if not equals or not name:
            raise UserError(
                f"Expected key=value, such as optim.lr=1e-3, but got {shown(override)}. "
                "Put no spaces around `=`, and quote a value that has spaces."
            )
        settings.extend(flatten({name: parse_value(name, text)}))
    return settings


def parse_value(name: str, text: str) -> Any:
    key = all_keys().find(name)
    if key and key.takes(str):
        # The shell has dealt with quotes, and a path or a prompt may hold any character.
        is_list = key.takes(tuple) and text.startswith("[") and text.endswith("]")
        return parse_yaml(text, name) if is_list else Bare(text)
    text = text.strip()
    if key and key.takes(tuple) and text[:1] != "[" and text.lower() not in ("null", *key.choices):
        text = f"[{text.removeprefix('(').removesuffix(')')}]"
    return parse_yaml(text, name) if text.startswith(("[", "{", '"', "'")) else Bare(text)


def _read_value(key: Key, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    guess = typed(value)
    if not isinstance(value, Bare):
        return guess
    if value.lower() in key.choices:
        return value.lower()
    if key.takes(NoneType) and (guess is None or value.lower() == "none"):
        return None
    return str(value) if key.takes(str) and guess is not None else guess
