"""From what the user typed to lists of files: for training, and for validation."""

from __future__ import annotations

import glob
import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from fsdp_trainer.data.arrow_tokens import has_token_column
from fsdp_trainer.data.files import PYDOC, is_remote, retrying, suffix
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

TOKEN_SUFFIXES = (".bin", ".npy", ".pt", ".pth")
TEXT_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")

_VALIDATION = ("validation", "val", "valid", "dev", "eval")
_ROLE = re.compile(rf"(?<![^\W\d_])(?<! )(train|test|{'|'.join(_VALIDATION)})(?=[\d_./-]|$)", re.I)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|.*\.(idx|lock)|merges\.txt|meta\.pkl|_success|thumbs\.db"
    r"|(manifest|meta|metadata|state|vocab|special_tokens_map)\.json"
    r"|(dataset_(infos?|dict)|tokenizer(_config)?)\.json",
    re.I,
)
_NOT_DATA_FOLDER = re.compile(r"\..*|__.*|tokenizer")

Splits = dict[str, list[str]]


@dataclass(frozen=True)
class Found:
    train: list[str]
    val: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """Files that the user may have meant, and so is told about."""
    val_was_matched: bool = False
    """Whether `val` lies among the files that the user named, rather than beside them."""


def say_left_out(key: str, paths: Sequence[str], what: str) -> None:
    names = ", ".join(os.path.basename(path) for path in paths[:5])
    logger.warning("%s: leaving out %d %s: %s", key, len(paths), what, names)


def holds_tokens(path: str) -> bool:
    if suffix(path) == ".arrow" and not is_remote(path):
        return has_token_column(path)
    return suffix(path) in TOKEN_SUFFIXES


def role(name: str) -> str:
    """By the last of the usual words in a path. A file with none is for training."""
    word = ["train", *_ROLE.findall(name)][-1].lower()
    return "val" if word in _VALIDATION else word


def _in_order(paths: Iterable[str]) -> list[str]:
    """shard_2 comes before shard_10."""

    def key(path: str) -> tuple[list[str], str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path).split("/"), path

    return sorted(paths, key=key)


def _walk(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot be listed: {error.strerror}.")

    paths, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _NOT_DATA_FOLDER.fullmatch(name))
        paths += [os.path.join(parent, name) for name in names if not name.startswith(".")]
    return paths


def by_name(paths: Iterable[str], *, text_only: bool = False) -> Found:
    """Keep the files of one kind, and tell training from validation by their names."""
    paths = _in_order(path for path in paths if not _NOT_DATA.fullmatch(os.path.basename(path)))
    tokens = [] if text_only else [path for path in paths if suffix(path) in TOKEN_SUFFIXES]
    kept = tokens or [path for path in paths if suffix(path) in TEXT_SUFFIXES] or paths
    # What all share says nothing: the whole corpus may lie in a folder called test.
    shared = os.path.commonprefix(kept).rfind("/") + 1
    roles = {path: role(path[shared:]) for path in kept}
    train, val = ([path for path in kept if roles[path] == one] for one in ("train", "val"))
    if not train:
        train, val = val or kept, []
    used = {*train, *val}
    return Found(train, val, [path for path in paths if path not in used], bool(val))


def _beside(train: Sequence[str]) -> list[str]:
    """x_val_0.bin for x_train_7.bin, and val/* for train/*."""

    def family(path: str) -> tuple[str, str, str] | None:
        folder, name = os.path.split(path)
        words = list(_ROLE.finditer(name))
        return (folder, name[: words[-1].start()], suffix(name)) if words else None

    paths = [os.path.abspath(path) for path in train if not is_remote(path)]
    families = {family(path) for path in paths if role(os.path.basename(path)) == "train"}
    suffixes = {suffix(path) for path in paths}
    found: set[str] = set()
    for folder in {os.path.dirname(path) for path in paths}:
        if any(one and one[0] == folder for one in families):
            for name in retrying(folder, os.listdir, folder):
                path = os.path.join(folder, name)
                if role(name) == "val" and family(path) in families and os.path.isfile(path):
                    found.add(path)
        if os.path.basename(folder).lower() == "train":
            for other in (os.path.join(os.path.dirname(folder), name) for name in _VALIDATION):
                if os.path.isdir(other):
                    files = _saved_files(other) or by_name(_walk(other)).train
                    found.update(path for path in files if suffix(path) in suffixes)
    return _in_order(found - set(paths))


def _listed(file: str, key: str) -> list:
    try:
        with open(file, "rb") as opened:
            return list(json.load(opened)[key])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file}: is not as save_to_disk writes it: {error!r}.") from error


def _saved_files(folder: str) -> list[str]:
    """Of a save_to_disk folder, whose other Arrow files are caches."""
    state = os.path.join(folder, "state.json")
    if not (os.path.isfile(state) and os.path.isfile(os.path.join(folder, "dataset_info.json"))):
        return []
    return [os.path.join(folder, item["filename"]) for item in _listed(state, "_data_files")]


def _data_set(name: str, subset: str | None, key: str) -> Splits:
    """`datasets` knows which files make up a split; reading them is left to our own readers."""
    import datasets

    try:
        files = datasets.load_dataset_builder(name, subset).config.data_files
        splits = {str(split): [str(path) for path in paths] for split, paths in files.items()}
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        what = "" if os.path.isdir(name) else "is not a file or folder, and "
        raise UserError(
            f"{key}: {name} {what}cannot be opened as a Hugging Face data set: {cause}\n"
            "Check the name and data.subset; a gated data set needs `hf auth login`."
        ) from error
    for path in (path for paths in splits.values() for path in paths):
        if suffix(path) not in TEXT_SUFFIXES:
            raise UserError(f"{key}: {name} holds {path}, but only {TEXT_SUFFIXES} are streamed.")
    return splits


_hub_data_set = lru_cache(maxsize=8)(_data_set)


def is_hub_name(spec: str) -> bool:
    return (
        re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec, re.ASCII) is not None
        and spec != PYDOC
        and suffix(spec) not in (*TOKEN_SUFFIXES, *TEXT_SUFFIXES, ".idx")
        and not os.path.exists(spec.partition("/")[0])
        and not os.path.exists(spec + ".idx")
    )


def _splits(spec: str, key: str, subset: str | None, named: bool) -> Splits | None:
    """The splits of a data set, or None for plain files."""
    if is_hub_name(spec):
        return _hub_data_set(spec, subset, key)
    if os.path.isfile(index := os.path.join(spec, "dataset_dict.json")):
        return {name: _saved_files(os.path.join(spec, name)) for name in _listed(index, "splits")}
    if os.path.isdir(spec) and (subset or named) and not _saved_files(spec):
        return _data_set(spec, subset, key)
    return None


def _split(splits: Splits, name: str, key: str, spec: str) -> list[str]:
    if not splits.get(name):
        raise UserError(f"{key}: {spec} has no split {name}. It has: {', '.join(splits)}.")
    return splits[name]


def _expand(spec: str, key: str) -> list[str]:
    if is_remote(spec):
        import fsspec

        def matches() -> list[str]:
            system, pattern = fsspec.core.url_to_fs(spec)
            return [system.unstrip_protocol(path) for path in system.glob(pattern)]

        paths = retrying(spec, matches)
    elif os.path.isdir(spec):
        paths = _walk(spec)
    else:
        paths = [
            path
            for match in glob.glob(spec, recursive=True)
            for path in (_saved_files(match) or _walk(match) if os.path.isdir(match) else [match])
        ]
    if not paths and not os.path.isdir(spec):
        problem = "matches no file" if re.search(r"[*?[]", spec) else "does not exist"
        raise UserError(f"{key}: {spec} {problem} (looked from {os.getcwd()}). Check the path.")
    return list(dict.fromkeys(paths))


def _plain(spec: str, key: str, skip: str | None) -> Found:
    if spec == PYDOC or (is_remote(spec) and "*" not in spec):
        return Found([spec])
    # Megatron names a pair of files by what they share.
    if os.path.isfile((stem := spec.removesuffix(".idx")) + ".idx") and not os.path.isdir(spec):
        return Found([stem + ".bin"])
    if os.path.isfile(spec):
        return Found([spec])
    if saved := _saved_files(spec):
        return Found(saved)
    paths = _expand(spec, key)
    if skip is not None:
        paths = [path for path in paths if not os.path.abspath(path).startswith(skip + os.sep)]
    found = by_name(paths, text_only=skip is not None)
    if not found.train:
        raise UserError(f"{key}: {spec} holds no data files. Check the path.")
    return found


def find(
    spec: str,
    key: str,
    subset: str | None = None,
    split: str | None = None,
    val_split: str | None = None,
    *,
    preparing: str | None = None,
) -> Found:
    """`preparing` is the output folder of `prepare`, which takes only the text that it is given."""
    spec = os.path.expanduser(spec)
    splits = _splits(spec, key, subset, bool(split or val_split))
    if splits is None:
        if subset or split or val_split:
            raise UserError(
                f"{key}: {spec} has no subsets or splits.\n"
                "Unset data.subset, data.split and data.val_split, or name a data set."
            )
        found = _plain(spec, key, preparing and os.path.abspath(preparing))
        if found.val or preparing:
            return found
        return Found(found.train, _beside(found.train), found.ignored)
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    val_split = val_split or next((n for n in _VALIDATION if n in splits and n != split), None)
    val = _split(splits, val_split, "data.val_split", spec) if val_split else []
    return Found(_split(splits, split, "data.split", spec), val)


def find_validation(spec: str, subset: str | None, split: str | None) -> list[str]:
    """The validation part of `data.val`, or all of it if it has no such part."""
    spec = os.path.expanduser(spec)
    splits = _splits(spec, "data.val", subset, bool(split))
    if splits is not None:
        usual = (name for name in (*_VALIDATION, "test", *splits) if name in splits)
        return _split(splits, split or next(usual, "validation"), "data.val_split", spec)
    found = _plain(spec, "data.val", None)
    kind = suffix(found.train[0])
    test = [one for one in found.ignored if suffix(one) == kind]
    if chosen := found.val or test:
        logger.info("data.val: taking only %s and its like, by their names.", chosen[0])
    return chosen or found.train
