"""YAML and JSON as people save them, within limits that stop a runaway file at once.

YAML guesses the type of an unquoted word, and guesses badly: `1e-3` is text, `010` is eight, and
a folder named `1.10` loses its zero. So such words stay `Bare` until the schema says what they are.
"""

import json
import os
import re
from collections.abc import Iterator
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
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Bare(str):
    """A word written without quotes, whose type is still open."""


class Name(str):
    """A mapping's key, which remembers its line for messages."""

    line = 0


def typed(value: Any) -> Any:
    """`value` with each bare word read as the null, switch, number or text that it looks like."""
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


def read_text(path: Path) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path}: over 1 MiB, which is the limit for a config. Is it data?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text).lstrip("\ufeff").rstrip("\x1a")
    # Text pasted from a web page has no-break spaces, which look like indentation and are not.
    return _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), text)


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


class _Builder:
    """Builds plain data from the parser's events, so that a limit stops the parser too."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self.events, self.source = events, source
        self.anchors: dict[str, Any] = {}
        self.values = 0

    def refuse(self, event: Any, cause: str) -> UserError:
        return UserError(f"{self.source}:{event.start_mark.line + 1}: {cause}.")

    def until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self.events), end):
            yield event

    def node(self, event: Any, depth: int) -> Any:
        self.count(event, 1)
        if depth > MAX_DEPTH:
            raise self.refuse(event, _TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.refuse(
                    event, "`*` starts an alias, and no such anchor is complete. Quote a pattern"
                )
            return self.anchors[event.anchor]
        tag = (event.tag or "").removeprefix(_TAG)
        if tag not in ("", "str", "int", "float", "bool", "null", "seq", "map"):
            raise self.refuse(event, f"the tag {tag[:60]} is not plain data. Remove it")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_text = tag == "str" or (event.style and not tag)
            value = event.value if is_text else Bare(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.node(item, depth + 1) for item in self.until(yaml.SequenceEndEvent)]
        else:
            value = self.mapping(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def count(self, event: Any, values: int) -> None:
        self.values += values
        if self.values > 2 * MAX_VALUES:  # keys are nodes too
            raise self.refuse(event, _TOO_MANY)

    def mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for event in self.until(yaml.MappingEndEvent):
            key, value = self.node(event, depth), self.node(next(self.events), depth)
            if not isinstance(key, str):
                raise self.refuse(event, "a key must be a word")
            if key == "<<" and isinstance(key, Bare):
                for parent in value if isinstance(value, list) else [value]:
                    if not isinstance(parent, dict):
                        raise self.refuse(event, "`<<` takes a mapping")
                    self.count(event, len(inherited) + len(parent))
                    inherited = parent | inherited
                continue
            if key in own:
                raise self.refuse(event, f"{key[:60]} is given twice. Keep one")
            name = Name(key)
            name.line = event.start_mark.line + 1
            own[name] = value
        return inherited | own


def parse_yaml(text: str, source: str) -> Any:
    """One document, with its unquoted values `Bare`; None if there is none."""
    builder = _Builder(yaml.parse(text, Loader=_PARSER), source)
    tree = None
    try:
        for event in builder.events:
            if isinstance(event, yaml.NodeEvent) and (found := builder.node(event, 0)) != "":
                if tree is not None:
                    raise builder.refuse(event, "a second document follows `---`. Keep one")
                tree = found
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if re.match(r" *\t", "".join(text.split("\n")[line : line + 1])):
            cause = "YAML cannot be indented with tabs. Use spaces"
        elif "nesting" in str(error.problem):  # the scanner reads ahead, and has a limit too
            cause = _TOO_DEEP
        else:
            cause = f"not valid YAML: {error.problem}. Check the indentation, quotes and brackets"
            if "escape" in str(error.problem) or "hex" in str(error.problem):
                cause = "a backslash inside double quotes is an escape. Use single quotes"
        raise UserError(f"{source}:{line + 1}: {cause}.") from None
    except (yaml.YAMLError, UnicodeError):
        raise UserError(f"{source}: holds control characters, so it is not YAML text.") from None
    check_limits(tree, source)
    return tree


def read_yaml(path: Path) -> dict[str, Any]:
    tree = parse_yaml(read_text(path), str(path))
    if not isinstance(tree, dict):
        found = "is empty" if tree is None else "is not a mapping"
        raise UserError(f"{path}: {found}. A recipe is YAML with lines of `key: value`.")
    return tree


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object. Comments and trailing commas pass, as they do in DeepSpeed's own reader."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise UserError(f"{path}: {key[:60]} is given twice. Keep one.")
            found[key] = value
        return found

    def blank(match: re.Match[str]) -> str:
        return match[0] if match[0][0] == '"' else re.sub(r"[^\n]", " ", match[0])

    string = r'"(?:[^"\\\n]|\\.)*+"?'
    text = re.sub(string + r"|(?://|#).*|/\*(?s:.*?)(?:\*/|\Z)", blank, read_text(path))
    text = re.sub(string + r"|,(?=\s*+[}\]])", blank, text)
    try:
        tree = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{error.lineno}: not valid JSON: {error.msg} (column {error.colno})."
        ) from None
    except RecursionError:
        raise UserError(f"{path}: {_TOO_DEEP}.") from None
    except ValueError:
        raise UserError(f"{path}: holds a number that is too long to read.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path}: expected one JSON object, {{...}}.")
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
