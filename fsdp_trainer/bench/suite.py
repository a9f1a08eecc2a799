"""Reads suites, which are YAML files of groups of cases. A case inherits from group and suite."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import ValidationError, model_validator

from fsdp_trainer.config.base import Count, NonNegative, Positive, Section, Size
from fsdp_trainer.config.files import read_yaml, typed
from fsdp_trainer.config.keys import nearest
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError

SUITES = Path(__file__).parent / "suites"
VERSION = 1
# References keep one learning rate and read tokens in order, so by default all cases do.
_COMMON = {
    "optim.schedule": "constant",
    "optim.warmup": 0,
    "data.shuffle": False,
    "eval.every": 0,
    "checkpoint.every": 0,
    "log.wandb": None,
}


class Case(Section):
    """Describes one case. docs/benchmarking.md explains each field."""

    runner: Literal["ours", "plain", "direct", "hf", "liger", "litgpt", "trl"] = "ours"
    recipe: str | None = None
    set: dict[str, Any] = {}
    data: Literal["synthetic", "text", "stream", "chat", "recipe"] = "synthetic"
    corpus_tokens: Size = 1_000_000
    ranks: Size = 1
    warmup: Count = 1
    steps: Size = 3
    repeats: Size = 1
    alternate: Literal["runs", "steps"] = "runs"
    rate_for: Size | None = None
    save: bool = False
    budget_gib: Positive | None = None
    cap_gib: Positive | None = None
    timeout_s: Positive = 3600
    fused: bool = True
    trainer: dict[str, Any] = {}
    against: tuple[str, ...] | None = None
    tolerance: NonNegative = 1e-3
    predict: bool = False

    @model_validator(mode="after")
    def _can_be_timed(self) -> Self:
        if not self.warmup and not self.rate_for:
            raise ValueError("warmup: 0 would time the start-up, unless rate_for is set")
        if self.rate_for and self.ranks > 1:
            raise ValueError("rate_for needs ranks: 1, since micro-batches also communicate")
        if self.rate_for and (self.data == "chat" or self.runner == "direct"):
            raise ValueError("rate_for works with neither data: chat nor runner: direct")
        if (self.alternate == "steps" or self.data == "chat") and self.ranks > 1:
            raise ValueError("alternate: steps and data: chat need ranks: 1")
        if self.save and self.runner != "ours":
            raise ValueError("save needs runner: ours")
        return self

    def config(self, changes: Mapping[str, Any] | None = None) -> Config:
        length = {"train.steps": self.warmup + self.steps, "log.every": 1}
        return load_recipe(self.recipe or {}, _COMMON | self.set | length | dict(changes or {}))

    def work(self) -> dict[str, Any]:
        """Returns what must be equal for two runs to be samples of one thing."""
        return self.model_dump(
            mode="json", exclude={"repeats", "against", "tolerance", "budget_gib", "timeout_s"}
        )


class _File(Section):
    version: int = VERSION
    title: str | None = None
    method: str = ""
    needs_gpu: bool = False
    include: tuple[str, ...] = ()
    defaults: dict[str, Any] = {}
    override: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    method: str
    needs_gpu: bool
    notes: dict[str, str]
    cases: dict[str, Case]
    """By `group/case`."""

    def select(self, patterns: Sequence[str]) -> list[str]:
        """A pattern is a glob that matches a case's whole name, or its group's."""
        chosen = set() if patterns else set(self.cases)
        for pattern in patterns:
            found = {
                name
                for name in self.cases
                if fnmatchcase(name, pattern) or fnmatchcase(group_of(name), pattern)
            }
            if not found:
                raise UserError(
                    f"--only {pattern} matches no case. Choose from: {', '.join(self.cases)}."
                )
            chosen |= found
        return [name for name in self.cases if name in chosen]


def group_of(name: str) -> str:
    return name.rpartition("/")[0]


def suite_names() -> list[str]:
    return sorted(path.stem for path in SUITES.glob("*.yaml"))


_S = TypeVar("_S", bound=Section)


def _checked(kind: type[_S], tree: Mapping[str, Any], where: str) -> _S:
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        key, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            guess = nearest(key, list(kind.model_fields))
            cause = f"unknown key. Did you mean {guess}?" if guess else "unknown key"
        parts = ": ".join(filter(None, (where, key, cause)))
        raise UserError(f"{parts}\nThe keys: {', '.join(kind.model_fields)}.") from None


def _layered(where: str, *layers: Any) -> Case:
    tree: dict[str, Any] = {"set": {}}
    for layer in filter(None, layers):
        if not isinstance(layer, dict) or not isinstance(layer.get("set", {}), dict):
            raise UserError(f"{where}: a case and its `set` are mappings. Write `key: value`.")
        tree |= layer | {"set": tree["set"] | layer.get("set", {})}
    return _checked(Case, tree, where)


def _find(name: str, beside: Path) -> Path:
    for path in (beside / name, SUITES / f"{name}.yaml"):
        if path.is_file():
            return path
    raise UserError(
        f"No suite or file named {name}. Give a YAML file, or one of: {', '.join(suite_names())}."
    )


def _read(path: Path, parents: tuple[Path, ...] = ()) -> Suite:
    if path.resolve() in parents:
        raise UserError(f"{path}: includes itself. Remove that `include`.")
    tree = typed(read_yaml(path))
    if isinstance(version := tree.get("version"), int) and version > VERSION:
        raise UserError(f"{path}: version {version} is newer than this program. Upgrade it.")
    file = _checked(_File, tree, str(path))
    notes: dict[str, str] = {}
    cases = {}
    for included in file.include:
        other = _read(_find(included, path.parent), (*parents, path.resolve()))
        notes |= {f"{other.name}.{group}": note for group, note in other.notes.items()}
        for name, case in other.cases.items():
            cases[f"{other.name}.{name}"] = _layered(str(path), case.model_dump(), file.override)
    for group, content in file.groups.items():
        shared = dict(content)
        notes[group], members = str(shared.pop("note", "")), shared.pop("cases", {"ours": {}})
        if not isinstance(members, dict) or any("/" in name for name in members):
            raise UserError(f"{path}: {group}: `cases` maps names without a slash to cases.")
        for name, own in members.items():
            where = f"{path}: {group}/{name}"
            case = _layered(where, file.defaults, shared, own, file.override)
            if unknown := [other for other in case.against or () if other not in members]:
                raise UserError(f"{where}: against: {unknown[0]} is not a case of this group.")
            cases[f"{group}/{name}"] = case
    if not cases:
        raise UserError(f"{path}: has no cases. Add `groups`, as in docs/benchmarking.md.")
    return Suite(path.stem, file.title or path.stem, file.method, file.needs_gpu, notes, cases)


def load_suite(name: str) -> Suite:
    """Loads a packaged suite by its name, or a YAML file."""
    return _read(_find(name, Path()))
