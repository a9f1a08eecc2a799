"""Turns what the user typed into lists of files, for training and for validation."""

from __future__ import annotations

import glob
import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import fsspec

from fsdp_trainer.data import bucket, hub
from fsdp_trainer.data.files import is_remote, retrying, suffix
from fsdp_trainer.data.formats.builtin import BUILT_IN
from fsdp_trainer.data.selection import (
    HIDDEN_FOLDER,
    ROLE,
    TESTS,
    VALIDATION,
    Selection,
    in_order,
    listing,
    role,
    select,
)
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote

logger = logging.getLogger(__name__)


def _walk(folder: str, hidden: list[str]) -> list[str]:
    """Returns the folder's files. What is passed over goes into `hidden`."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot be listed: {error.strerror}.")

    paths, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        passed = {*filter(HIDDEN_FOLDER.fullmatch, folders), *(n for n in names if n[0] == ".")}
        folders[:] = sorted(set(folders) - passed)
        paths += [os.path.join(parent, name) for name in names if name not in passed]
        hidden += [os.path.join(parent, name) for name in passed]
    return paths


def _listed(file: str, key: str) -> list[Any]:
    try:
        with open(file, "rb") as opened:
            return list(json.load(opened)[key])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file}: is not as save_to_disk writes it: {error!r}.") from error


def _saved_files(folder: str) -> list[str]:
    """Lists the data files of a save_to_disk folder, whose other Arrow files are caches."""
    state = os.path.join(folder, "state.json")
    if not (os.path.isfile(state) and os.path.isfile(os.path.join(folder, "dataset_info.json"))):
        return []
    return [os.path.join(folder, item["filename"]) for item in _listed(state, "_data_files")]


def _beside(train: Sequence[str]) -> list[str]:
    """Finds x_val_0.bin for x_train_7.bin, and val/* for train/*."""

    def family(path: str) -> tuple[str, str, str] | None:
        folder, name = os.path.split(path)
        words = list(ROLE.finditer(name))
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
            for other in (os.path.join(os.path.dirname(folder), name) for name in VALIDATION):
                if os.path.isdir(other):
                    files = _saved_files(other) or select(_walk(other, [])).train
                    found.update(path for path in files if suffix(path) in suffixes)
    return in_order(found - set(paths))


def _remote_matches(spec: str) -> list[str]:
    system, pattern = fsspec.core.url_to_fs(spec)
    return [system.unstrip_protocol(path) for path in system.glob(pattern)]


@dataclass(frozen=True)
class Location:
    """Names a file, folder, glob, URL or data set. `key` is the setting that named it."""

    spec: str
    key: str
    subset: str | None = None
    revision: str | None = None
    # The output folder of `prepare`, which takes only the text that it is given.
    preparing: str | None = None

    @property
    def _path(self) -> str:
        return os.path.expanduser(self.spec)

    def _splits(self, named: bool) -> hub.Splits | None:
        """Returns the splits of a data set, or None for plain files."""
        path = self._path
        if hub.is_hub_name(path):
            return hub.hub_splits(path, self.subset, self.revision, self.key)
        if os.path.isfile(index := os.path.join(path, "dataset_dict.json")):
            names = _listed(index, "splits")
            return {name: _saved_files(os.path.join(path, name)) for name in names}
        if os.path.isdir(path) and (self.subset or named) and not _saved_files(path):
            return hub.splits_of(path, self.subset, None, self.key)
        return None

    def _split(self, splits: hub.Splits, name: str, setting: str) -> list[str]:
        if not splits.get(name):
            key = f"{self.key.rpartition('.')[0] or 'data'}.{setting}"
            raise UserError(f"{key}: {self.spec} has no split {name}. It has: {', '.join(splits)}.")
        return splits[name]

    def _expand(self, hidden: list[str]) -> list[str]:
        spec, paths = self._path, []
        if is_remote(spec):
            paths = retrying(spec, _remote_matches, spec)
        else:
            for match in [spec] if os.path.isdir(spec) else glob.glob(spec, recursive=True):
                is_folder = os.path.isdir(match)
                paths += (_saved_files(match) or _walk(match, hidden)) if is_folder else [match]
        if not paths and not os.path.isdir(spec):
            problem = "matches no file" if re.search(r"[*?[]", spec) else "does not exist"
            raise UserError(
                f"{self.key}: {spec} {problem} (looked from {os.getcwd()}). Check the path."
            )
        out = os.path.abspath(self.preparing) + os.sep if self.preparing else ()
        return [path for path in dict.fromkeys(paths) if not os.path.abspath(path).startswith(out)]

    def _files(self) -> Selection:
        spec = self._path
        if remote.is_url(spec):
            listed = bucket.selection(spec, self.key, bool(self.preparing))
            return bucket.with_tokens_copied(spec, listed)
        if spec in BUILT_IN or (is_remote(spec) and "*" not in spec):
            return Selection([spec])
        # Megatron names a pair of files by what they share.
        if os.path.isfile((stem := spec.removesuffix(".idx")) + ".idx") and not os.path.isdir(spec):
            return Selection([stem + ".bin"])
        if named := [spec] if os.path.isfile(spec) else _saved_files(spec):
            return Selection(named)
        hidden: list[str] = []
        paths = self._expand(hidden)
        text_only = bool(self.preparing)
        found = select(paths, hidden, spec=spec, text_only=text_only)
        if not found.train:
            raise UserError(f"{self.key}: {spec} holds no data files. Check the path.")
        return found

    def training(self, split: str | None = None, val_split: str | None = None) -> Selection:
        """Returns the training files, with the validation files that come with them."""
        if self.revision and not hub.is_hub_name(self._path):
            raise UserError(f"{self.key}: {self.spec} is not on the Hub, so it has no revision.")
        splits = self._splits(bool(split or val_split))
        if splits is None:
            if self.subset or split or val_split:
                raise UserError(
                    f"{self.key}: {self.spec} has no subsets or splits.\n"
                    "Unset subset, split and val_split, or name a data set."
                )
            found = self._files()
            # What lies beside a local copy depends on the machine.
            if found.val or self.preparing or remote.is_url(self.spec):
                return found
            return replace(found, val=_beside(found.train))
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        val_split = val_split or next((n for n in VALIDATION if n in splits and n != split), None)
        val = self._split(splits, val_split, "val_split") if val_split else []
        return Selection(self._split(splits, split, "split"), val)

    def validation(self, split: str | None, announce: bool = False) -> list[str]:
        """Returns the validation part, or all of the files if there is no such part."""
        splits = self._splits(bool(split))
        if splits is not None:
            usual = (name for name in (*VALIDATION, "test", *splits) if name in splits)
            return self._split(splits, split or next(usual, "validation"), "val_split")
        found = self._files()
        tests = found.left_out.get(TESTS, [])
        chosen = found.val or [one for one in tests if suffix(one) == suffix(found.train[0])]
        if announce and chosen:
            logger.info("%s: taking only these, by their names: %s", self.key, listing(chosen))
        elif announce:
            replace(found, doubtful=[]).announce(self.key)
        return chosen or found.train
