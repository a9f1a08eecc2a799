"""Shows the schema as a flat table of dotted keys, for overrides, messages and the reference."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fsdp_trainer.config.schema import Config, backend_names
from fsdp_trainer.registry import MODELS

ANY_NAME = "NAME"
"""Stands for the user's own word in a key such as data.mix.NAME.path."""


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    else:
        yield annotation


@dataclass(frozen=True)
class Key:
    name: str
    field: FieldInfo
    annotation: Any

    def takes(self, kind: type) -> bool:
        return any((get_origin(one) or one) is kind for one in _alternatives(self.annotation))

    @property
    def choices(self) -> list[Any]:
        literals = (a for a in _alternatives(self.annotation) if get_origin(a) is Literal)
        return [choice for literal in literals for choice in get_args(literal)]

    @property
    def meaning(self) -> str:
        return " ".join((self.field.description or "").split())

    @property
    def default(self) -> Any:
        if self.field.is_required():
            return None
        return self.field.get_default(call_default_factory=True)

    @property
    def values(self) -> list[str]:
        """Returns what the key accepts, in words."""
        words = {
            bool: ["true", "false"],
            int: ["a whole number"],
            float: ["a number"],
            str: ["text"],
            tuple: ["a list"],
            dict: ["a mapping"],
            NoneType: ["null"],
        }
        others = [word for kind in words if self.takes(kind) for word in words[kind]]
        return [str(choice) for choice in self.choices] + others


class KeyTable(dict[str, Key]):
    def find(self, name: str) -> Key | None:
        return self.get(name) or self.get(with_any_name(name))


def with_any_name(name: str) -> str:
    """Returns data.mix.NAME.path for data.mix.web.path."""
    parts = name.split(".")
    return ".".join([*parts[:2], ANY_NAME, *parts[3:]]) if len(parts) > 2 else name


def _is_section(annotation: Any) -> bool:
    plain = get_origin(annotation) is None and isinstance(annotation, type)
    return plain and issubclass(annotation, BaseModel)


def _walk(section: type[BaseModel], prefix: str, special: dict[str, Any]) -> Iterator[Key]:
    for name, field in section.model_fields.items():
        inner: Any = special.get(prefix + name, field.annotation)
        if _is_section(inner):
            yield from _walk(inner, f"{prefix}{name}.", special)
        elif get_origin(inner) is dict and _is_section(get_args(inner)[1]):
            yield from _walk(get_args(inner)[1], f"{prefix}{name}.{ANY_NAME}.", special)
        else:
            yield Key(prefix + name, field, inner)


@cache
def _table(kinds: tuple[str, ...], backends: Any) -> KeyTable:
    specials = ({"model": MODELS[kind].section, "backend.name": backends} for kind in kinds)
    return KeyTable({key.name: key for each in specials for key in _walk(Config, "", each)})


def keys_of(kind: str) -> KeyTable:
    """Returns every key of a recipe whose `model.kind` is `kind`."""
    return _table((kind,), backend_names())


def all_keys() -> KeyTable:
    return _table(tuple(MODELS), backend_names())


def sections() -> frozenset[str]:
    inner = {name.rpartition(".")[0] for name in all_keys() if "." in name}
    return frozenset(inner | {name.removesuffix(f".{ANY_NAME}") for name in inner})


def nearest(word: str, names: Iterable[str], at_least: float = 0.55) -> str | None:
    """Returns the name most like `word`. The last part counts most, so that a key in the wrong
    section is found in the right one."""
    word = word[:100].lower()

    def likeness(name: str) -> float:
        whole = SequenceMatcher(None, word, name).ratio()
        leaf = SequenceMatcher(None, word.rpartition(".")[2], name.rpartition(".")[2]).ratio()
        return max(0.3 * whole + 0.7 * leaf, whole - 0.2)

    best = max(names, key=likeness, default=None)
    return best if best is not None and likeness(best) >= at_least else None
