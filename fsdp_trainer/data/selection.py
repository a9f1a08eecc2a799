"""Decides which of a folder's files are data, and which of those are for validation, by their
names.
"""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

from fsdp_trainer.data.files import COMPRESSED, file_type, is_remote, name_of, read_range, suffix
from fsdp_trainer.data.formats.base import MARKUP, TEXT_SUFFIXES
from fsdp_trainer.data.formats.token_headers import TOKEN_SUFFIXES
from fsdp_trainer.storage import remote

logger = logging.getLogger(__name__)

VALIDATION = ("validation", "val", "valid", "dev", "eval")
ROLE = re.compile(rf"(?<![^\W\d_])(?<! )(train|test|{'|'.join(VALIDATION)})(?=[\d_./-]|$)", re.I)
HIDDEN_FOLDER = re.compile(r"\..*|__.*|tokenizer")
TESTS = "files that are named as test data"
NOT_DATA = "hidden files, READMEs, licences and metadata"

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|.*\.(idx|lock)|merges\.txt|meta\.pkl|_success|thumbs\.db"
    r"|(manifest|meta|metadata|state|vocab|special_tokens_map)\.json"
    r"|(dataset_(infos?|dict)|tokenizer(_config)?)\.json",
    re.I,
)
_ABOUT_DATA = re.compile(
    r"(.*[_.-])?(stats|statistics|info|summary|config|meta(data)?)\.json", re.I
)
_OF_A_RUN = re.compile(
    r"(?:^|/)(?=(config\.yaml|metrics\.jsonl|(wandb|trace-rank\d+)\.json|report\.(html|md))$"
    r"|(checkpoints|base-checkpoint|tokenizer|source-files|set-aside|tensorboard|wandb)/)"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@dataclass(frozen=True)
class Selection:
    train: list[str]
    val: list[str] = field(default_factory=list)
    # Whether `val` lies among the files that the user named, rather than beside them.
    val_was_matched: bool = False
    left_out: dict[str, list[str]] = field(default_factory=dict)  # By the reason.
    # Training files with a word such as `test` in their names.
    doubtful: list[str] = field(default_factory=list)
    # Files of records with such a word. They may be a benchmark, so the user is asked.
    ambiguous: frozenset[str] = frozenset()

    def announce(self, key: str) -> None:
        for reason, paths in self.left_out.items():
            if paths:
                level = logging.INFO if reason == NOT_DATA else logging.WARNING
                logger.log(level, "%s: leaving out %s: %s", key, reason, listing(paths))
        if doubtful := [path for path in self.doubtful if path not in self.ambiguous]:
            names = listing(doubtful)
            logger.warning("%s: taking these as training data, despite their names: %s", key, names)


def listing(paths: Sequence[str], most: int = 10) -> str:
    names = ", ".join(map(name_of, paths[:most]))
    return names + (f" and {len(paths) - most:,} more" if len(paths) > most else "")


def in_order(paths: Iterable[str]) -> list[str]:
    """Sorts paths so that shard_2 comes before shard_10."""

    def key(path: str) -> tuple[list[str], str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path).split("/"), path

    return sorted(paths, key=key)


def role(name: str) -> str:
    """Returns the role that the last of the usual words in a path gives.

    A file with none is for training.
    """
    word = ["train", *ROLE.findall(name)][-1].lower()
    return "val" if word in VALIDATION else word


def _family(name: str) -> str:
    """Returns `wiki` for wiki_val_0.txt, wiki_train_3.txt and wiki_1.txt."""
    words = list(ROLE.finditer(name))
    stem = name[: words[-1].start()] if words else re.sub(r"\.[^/]*$", "", name)
    return re.sub(r"[\d_.-]+$", "", stem)


def roles(names: Sequence[str]) -> list[str]:
    """A word may be a topic, as in web-dev.txt. It counts alone, or beside a training partner."""
    found = [role(name) for name in names]
    partners = {_family(name) for name, one in zip(names, found, strict=True) if one == "train"}
    alone = re.compile(rf"(^|/){ROLE.pattern}([_-]?\d[^/]*|\.[^/]*)?(/|$)", re.I)
    return [
        one if _family(name) in partners or alone.search(name) else "train"
        for name, one in zip(names, found, strict=True)
    ]


def _role_words(name: str) -> list[str]:
    words = (word.lower() for word in _WORD.findall(name))
    return [word for word in words if word in ("train", "test", *VALIDATION)]


def is_ambiguous(name: str, spec: str = "") -> bool:
    """Returns whether a file that would be trained on is named like a benchmark.

    A glob that spells the word out has asked for it.
    """
    if suffix(name) not in TEXT_SUFFIXES or suffix(name) == ".txt":
        return False
    asked = _role_words(spec[spec.partition("*")[0].rfind("/") + 1 :]) if "*" in spec else []
    return ["train", *_role_words(name)][-1] not in ("train", *asked)


def _written_by_runs(paths: Iterable[str]) -> set[str]:
    """Finds the files that runs wrote.

    A run's folder may lie among its data. It holds its lock before it looks at the data.
    """

    @cache
    def is_run(folder: str) -> bool:
        if is_remote(folder) and not remote.is_url(folder):
            return False
        place, marks = remote.place(folder), (".lock", "metrics.jsonl", "checkpoints")
        return (place / "config.yaml").exists() and any((place / one).exists() for one in marks)

    return {
        path
        for path in paths
        if any(is_run(path[: match.end()]) for match in _OF_A_RUN.finditer(path))
    }


def _describes_data(path: str) -> bool:
    """Returns whether it is named like stats.json, and is one object with no text or messages."""
    if not _ABOUT_DATA.fullmatch(os.path.basename(path)):
        return False
    try:
        content = json.loads(read_range(path, 0, 1 << 22))
    except (ValueError, RecursionError):
        return False
    return isinstance(content, dict) and not any(
        isinstance(content.get(name), str | list) for name in ("text", "messages")
    )


def _may_be_text(path: str) -> bool:
    """Some formats' marks are letters, such as BM and GIF, with which a text can begin too."""
    if is_remote(path):
        return True
    kind = file_type(head := read_range(path, 0, 512))
    if kind is None or f".{kind}" in COMPRESSED:
        return True
    return b"\0" not in head and suffix(path) != f".{kind}"


def _of_one_kind(paths: list[str], text_only: bool) -> list[str]:
    def having(suffixes: Sequence[str]) -> list[str]:
        return [path for path in paths if suffix(path) in suffixes]

    if not text_only and (tokens := having(TOKEN_SUFFIXES)):
        return tokens
    text = having(TEXT_SUFFIXES)
    if any(suffix(path) != ".txt" for path in text):
        return text  # Markdown beside records describes them.
    if text:
        return having((".txt", *MARKUP))
    return list(filter(_may_be_text, paths))


def select(
    paths: Iterable[str], hidden: Sequence[str] = (), *, spec: str = "", text_only: bool = False
) -> Selection:
    """`spec` is the folder or glob that gave the paths."""
    everything = in_order(paths)
    data = [path for path in everything if not _NOT_DATA.fullmatch(os.path.basename(path))]
    of_runs = _written_by_runs(data)
    data = [path for path in data if path not in of_runs and not _describes_data(path)]
    kind = _of_one_kind(data, text_only)
    present = set(kind)
    kept = [
        path
        for path, (stem, last) in zip(kind, map(os.path.splitext, kind), strict=True)
        if not (last.lower() in COMPRESSED and stem in present)
    ]
    tokens = bool(kept) and suffix(kept[0]) in TOKEN_SUFFIXES
    # What all share says nothing: the whole corpus may lie in a folder called test.
    shared = os.path.commonprefix(kept).rfind("/") + 1
    names = [path[shared:] for path in kept]
    # Programs name token files, so a word there is never a topic.
    found = list(map(role, names)) if tokens else roles(names)
    train, val, test = (
        [path for path, one in zip(kept, found, strict=True) if one == wanted]
        for wanted in ("train", "val", "test")
    )
    doubtful = [path for path, one in zip(kept, found, strict=True) if one != role(path[shared:])]
    if not train:
        train, val, test = (val, [], test) if val else (test, [], [])
    left_out = {
        TESTS: test,
        "files of another kind": in_order(set(data) - set(kind)),
        "compressed copies of other files": in_order(set(kind) - set(kept)),
        NOT_DATA: [] if tokens else in_order({*everything, *hidden} - set(data)),
    }
    ambiguous = frozenset(one for one in train if is_ambiguous(one[shared:], spec))
    return Selection(train, val, bool(val), left_out, doubtful, ambiguous)
