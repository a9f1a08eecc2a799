"""The schema seen as a flat table of dotted keys, for overrides, messages and the reference."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fsdp_trainer.config.schema import Config

KINDS: dict[str, type[BaseModel]] = {
    section.model_fields["kind"].default: section
    for section in get_args(Config.model_fields["model"].annotation)
}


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

    def takes(self, kind: type) -> bool:
        return any((get_origin(one) or one) is kind for one in _alternatives(self.field.annotation))

    @property
    def choices(self) -> list[Any]:
        literals = (a for a in _alternatives(self.field.annotation) if get_origin(a) is Literal)
        return [choice for literal in literals for choice in get_args(literal)]

    @property
    def meaning(self) -> str:
        return " ".join((self.field.description or "").split())

    @property
    def default(self) -> Any:
        return self.field.get_default(call_default_factory=True)

    @property
    def values(self) -> list[str]:
        """What the key accepts, in words."""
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


def _walk(section: type[BaseModel], prefix: str, kind: str) -> Iterator[Key]:
    for name, field in section.model_fields.items():
        inner = KINDS[kind] if prefix + name == "model" else field.annotation
        if get_origin(inner) is None and isinstance(inner, type) and issubclass(inner, BaseModel):
            yield from _walk(inner, f"{prefix}{name}.", kind)
        else:
            yield Key(prefix + name, field)


@cache
def keys_of(kind: str) -> dict[str, Key]:
    """Every key of a recipe whose `model.kind` is `kind`."""
    return {key.name: key for key in _walk(Config, "", kind)}


@cache
def all_keys() -> dict[str, Key]:
    return {name: key for kind in reversed(KINDS) for name, key in keys_of(kind).items()}


@cache
def sections() -> frozenset[str]:
    return frozenset(name.rpartition(".")[0] for name in all_keys() if "." in name)


def nearest(word: str, names: Iterable[str], at_least: float = 0.55) -> str | None:
    """The name most like `word`. The last part counts most, so that a key in the wrong section
    is found in the right one."""
    word = word[:100].lower()

    def likeness(name: str) -> float:
        whole = SequenceMatcher(None, word, name).ratio()
        leaf = SequenceMatcher(None, word.rpartition(".")[2], name.rpartition(".")[2]).ratio()
        return max(0.3 * whole + 0.7 * leaf, whole - 0.2)

    best = max(names, key=likeness, default=None)
    return best if best is not None and likeness(best) >= at_least else None
