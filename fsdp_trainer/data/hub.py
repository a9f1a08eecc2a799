"""Finds Hugging Face data sets.

`datasets` says which files make up a split; our readers read them.
"""

from __future__ import annotations

import itertools
import logging
import os
import re
from typing import Any

from fsdp_trainer.data import files
from fsdp_trainer.data.formats.base import TEXT_SUFFIXES
from fsdp_trainer.data.formats.builtin import BUILT_IN
from fsdp_trainer.data.formats.token_headers import TOKEN_SUFFIXES
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

Splits = dict[str, list[str]]
COMMIT = "[0-9a-f]{40}"
_TRIES_WITH_NO_ANSWER = 3  # Few, because the name may be a mistyped path on an offline machine.
_resolved: dict[tuple[str, str | None, str | None], Splits] = {}


def is_hub_name(spec: str) -> bool:
    return (
        re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec, re.ASCII) is not None
        and spec not in BUILT_IN
        and files.suffix(spec) not in (*TOKEN_SUFFIXES, *TEXT_SUFFIXES, ".idx")
        and not os.path.exists(spec.partition("/")[0])
        and not os.path.exists(spec + ".idx")
    )


def commit_of(path: str) -> str | None:
    """Returns the commit of a file that `hub_splits` gave, on the Hub or in its cache."""
    match = re.search(rf"(?:@|/snapshots/)({COMMIT})/", path)
    return match[1] if match else None


def _data_files(name: str, subset: str | None, revision: str | None) -> Any:
    import datasets
    from huggingface_hub import HfApi

    failures = itertools.count()

    def ask() -> Any:
        nonlocal revision
        # Asked here, since `datasets` answers from its cache when the Hub is busy.
        if not (os.path.isdir(name) or re.fullmatch(COMMIT, revision or "")):
            revision = HfApi().dataset_info(name, revision=revision, expand=["sha"]).sha
        return datasets.load_dataset_builder(name, subset, revision=revision).config.data_files

    def transient(error: Exception) -> str | None:
        unanswered = next(failures) >= _TRIES_WITH_NO_ANSWER and not files.http_status(error)
        if unanswered or not files.is_transient(error, not os.path.isdir(name)):
            return None
        return f"hf://datasets/{name}: {files.describe(error)}."

    return files.with_retries(ask, transient)


def splits_of(name: str, subset: str | None, revision: str | None, key: str) -> Splits:
    """Lists the splits of a data set on the Hub, or of a local copy of its repository."""
    try:
        found = _data_files(name, subset, revision)
        splits = {str(split): [str(path) for path in paths] for split, paths in found.items()}
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        what = "" if os.path.isdir(name) else "is not a file or folder, and "
        raise UserError(
            f"{key}: {name} {what}cannot be opened as a Hugging Face data set: {cause}\n"
            "Check the name, subset and revision; a gated data set needs `hf auth login`."
        ) from error
    for path in (path for paths in splits.values() for path in paths):
        if files.suffix(path) not in TEXT_SUFFIXES:
            raise UserError(f"{key}: {name} holds {path}, but only {TEXT_SUFFIXES} are streamed.")
    return splits


def _downloaded(name: str, subset: str | None, revision: str | None, key: str) -> Splits:
    from huggingface_hub import snapshot_download

    try:
        copy = snapshot_download(
            name, repo_type="dataset", revision=revision, local_files_only=True
        )
        splits = splits_of(str(copy), subset, None, key)
    except (OSError, ValueError, UserError) as error:
        raise UserError(
            f"{key}: {name} is not a file or folder, and HF_HUB_OFFLINE is set.\n"
            f"Unset it, or first run `hf download {name} --repo-type dataset`."
        ) from error
    count = sum(map(len, splits.values()))
    logger.warning("HF_HUB_OFFLINE is set: %s is the %d file(s) in %s.", name, count, copy)
    return splits


def hub_splits(name: str, subset: str | None, revision: str | None, key: str) -> Splits:
    """Remembers the splits, also by commit, because resolving takes up to hundreds of API calls."""
    from huggingface_hub import constants

    if (name, subset, revision) not in _resolved:
        splits = (_downloaded if constants.HF_HUB_OFFLINE else splits_of)(
            name, subset, revision, key
        )
        commit = commit_of(next(itertools.chain(*splits.values()), ""))
        _resolved[name, subset, revision] = _resolved[name, subset, commit] = splits
    return _resolved[name, subset, revision]
