"""Reads YAML and JSON as people save them, within limits that stop a runaway file at once.

YAML guesses the type of an unquoted word, and guesses badly: `1e-3` is text, `010` is eight, and
a folder named `1.10` loses its zero. So such words stay `Bare` until the schema says what they are.
"""

import io
import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from fsdp_trainer.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 20_000

_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, which is the limit for a config"
_TOO_MANY = f"more than {MAX_VALUES:,} values (aliases expanded), which is the limit for a config"
_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,99}")
_REAL = re.compile(r"[-+]?([0-9][0-9_]{0,99}(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LAYOUT = re.compile(r'^[ \xa0]*+(?:[\w."-]++:[ \xa0]*+)?', re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("!", "str", "int", "float", "bool", "null", "seq", "map")
_BACKSLASH = "a backslash inside double quotes is an escape. Use single quotes"
_ALIAS = "`*` starts an alias, and no such anchor is complete. Quote a pattern"
# By a word of the parser's message.
_HINTS = {"nesting": _TOO_DEEP, "escape": _BACKSLASH, "hexdecimal": _BACKSLASH}
_HINTS |= {"undefined alias": _ALIAS, "recursive node": _ALIAS}


class Bare(str):
    """Holds a word written without quotes, whose type is still open."""


class Name(str):
    """Holds a mapping's key, and its line for messages."""

    line: int | None

    def __new__(cls, text: str, line: int | None = None) -> "Name":
        name = super().__new__(cls, text)
        name.line = line
        return name


def typed(value: Any) -> Any:
    """Returns `value` with each bare word as the null, switch, number or text it looks like."""
    if isinstance(value, dict):
        return {str(k) if isinstance(k, str) else k: typed(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [typed(item) for item in value]
    if not isinstance(value, Bare):
        return value
    if value.lower() in ("", "~", "null"):
        return None
    if _INTEGER.fullmatch(value):
        return int(value.replace("_", ""))
    if _REAL.fullmatch(value):
        return float(value.replace("_", ""))
    return _WORDS.get(value.lower(), str(value))


def _read_text(path: Path) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path}: over 1 MiB, which is the limit for a config. Is it data?")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    # Text pasted from a web page has no-break spaces, which look like indentation and are not.
    return _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), text.strip("\ufeff\x1a"))


def check_limits(tree: Any, source: str) -> None:
    """Walks `tree` as if its shared parts were copies, so alias bombs and cycles end here."""
    pending, seen = [(tree, 0)], 0
    while pending:
        value, depth = pending.pop()
        seen += 1
        if depth > MAX_DEPTH or seen > MAX_VALUES:
            raise UserError(f"{source}: {_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY}.")
        if isinstance(value, dict | list | tuple):
            children = value.values() if isinstance(value, dict) else value
            pending.extend((child, depth + 1) for child in children)


def _refusal(at: Any, cause: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=at.start_mark)


def _check_events(text: str) -> None:
    """Refuses tags and runaway text before loading, since libyaml's loader recurses in C."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.CBaseLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        # Both bounds are loose. `check_limits` applies the exact ones to the loaded tree.
        if depth > 2 * MAX_DEPTH:
            raise _refusal(event, _TOO_DEEP)
        if count > 4 * MAX_VALUES:
            raise _refusal(event, _TOO_MANY)
        if (tag := (getattr(event, "tag", None) or "!").removeprefix(_TAG)) not in _PLAIN_TAGS:
            raise _refusal(event, f"the tag {tag[:60]} is not plain data. Remove it")


class _Loader(yaml.CBaseLoader):
    """Reads every scalar as text. Unquoted ones are `Bare`, and keys know their lines."""

    DEFAULT_SCALAR_TAG = "untagged"  # type: ignore[misc]
    _merged = 0

    def construct_scalar(self, node: Any) -> str:
        is_text = node.style if node.tag == self.DEFAULT_SCALAR_TAG else node.tag == _TAG + "str"
        return str(node.value) if is_text else Bare(node.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        own = super().construct_mapping(node)
        inherited: dict[Any, Any] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            if key.value == "<<" and not key.style:
                own.pop("<<", None)
                inherited |= self._merge(value)
            elif key.value in lines:
                raise _refusal(key, f"{key.value[:60]} is given twice. Keep one")
            else:
                lines[key.value] = key.start_mark.line + 1
        return {Name(str(key), lines.get(str(key))): v for key, v in (inherited | own).items()}

    def _merge(self, node: Any) -> dict[Any, Any]:
        """Returns what `<<` brings in. Of several mappings, the first wins."""
        value = self.construct_object(node)
        merged: dict[Any, Any] = {}
        for mapping in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(mapping, dict):
                raise _refusal(node, "`<<` takes a mapping, or a list of mappings")
            self._merged += len(mapping)
            if self._merged > MAX_VALUES:
                raise _refusal(node, _TOO_MANY)
            merged.update(mapping)
        return merged


def parse_yaml(text: str, source: str) -> Any:
    """Returns the one document, with its unquoted values `Bare`, or None if there is none."""
    try:
        _check_events(text)
        trees = [tree for tree in yaml.load_all(text, _Loader) if tree != ""]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = str(error.problem)
        if re.match(r" *\t", "".join(text.split("\n")[line : line + 1])):
            cause = "YAML cannot be indented with tabs. Use spaces"
        elif hint := next((hint for word, hint in _HINTS.items() if word in cause), None):
            cause = hint
        elif type(error) is not yaml.MarkedYAMLError:
            cause = f"not valid YAML: {cause}. Check the indentation, quotes and brackets"
        raise UserError(f"{source}:{line + 1}: {cause}.") from None
    except (yaml.YAMLError, UnicodeError):
        raise UserError(f"{source}: holds control characters, so it is not YAML text.") from None
    if len(trees) > 1:
        raise UserError(f"{source}: a second document follows `---`. Keep one.")
    check_limits(trees[0] if trees else None, source)
    return trees[0] if trees else None


def read_yaml(path: Path) -> dict[str, Any]:
    tree = parse_yaml(_read_text(path), str(path))
    if not isinstance(tree, dict):
        found = "is empty" if tree is None else "is not a mapping"
        raise UserError(f"{path}: {found}. A recipe is YAML with lines of `key: value`.")
    return tree


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object as DeepSpeed does: comments and trailing commas pass."""
    import hjson

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise UserError(f"{path}: {key[:60]} is given twice. Keep one.")
            found[key] = value
        return found

    text = _read_text(path)
    try:
        tree = hjson.loads(text, object_pairs_hook=unique)
    except hjson.HjsonDecodeError as error:
        raise UserError(
            f"{path}:{error.lineno}: not valid JSON: {error.msg} (column {error.colno})."
        ) from None
    except RecursionError:
        raise UserError(f"{path}: {_TOO_DEEP}.") from None
    except IndexError:
        raise UserError(f"{path}: not valid JSON: it is cut short.") from None
    except (ValueError, OverflowError):
        raise UserError(f"{path}: holds a number that is too long to read.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path}: expected one JSON object, {{...}}.")
    if not tree and "{" not in text:
        raise UserError(f"{path}: is empty. Expected one JSON object, {{...}}.")
    check_limits(tree, str(path))
    return tree


class _Writer(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        ambiguous = typed(Bare(text)) != text or text.lower() == "none" or not text.isprintable()
        return self.represent_scalar(_TAG + "str", text, style='"' if ambiguous else None)


_Writer.add_representer(str, _Writer.represent_text)


def write_yaml(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Writer, sort_keys=False, allow_unicode=True, width=1000)
