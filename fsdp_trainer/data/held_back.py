"""Keeps a run's validation data out of every source that it trains on."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

from fsdp_trainer.data.files import COMPRESSED
from fsdp_trainer.data.hub import COMMIT
from fsdp_trainer.data.selection import Selection, listing
from fsdp_trainer.errors import UserError

Reserved = Mapping[str, Sequence[str]]  # Validation files, by the setting that gave them.


def file_identity(path: str) -> Hashable:
    """Returns one key for a file by any path or link, and for a file of the Hub at any commit."""
    with suppress(OSError):
        status = os.stat(path)
        # Some network and FUSE file systems number no files.
        return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
    return re.sub(rf"@({COMMIT}|main)/", "/", path)


def require_distinct(paths: Sequence[str], key: str) -> None:
    """Refuses a file that comes twice: the holdout `key` would take other records each time."""
    first: dict[Hashable, str] = {}
    for path in paths:
        if (other := first.setdefault(file_identity(path), path)) != path:
            raise UserError(
                f"{key}: {other} and {path} are one file, so what is set aside from one would be "
                "trained on in the other.\nRemove one of them."
            )


def training_files(found: Selection, reserved: Reserved, key: str) -> list[str]:
    """Returns those of `found` that are not reserved. `key` is the setting that gave them."""
    paths = found.train
    for other, theirs in reserved.items():
        parts = map(os.path.splitext, theirs)
        unpacked = [stem for stem, last in parts if last.lower() in COMPRESSED]
        packed = [path + last for path in theirs for last in COMPRESSED]
        taken = set(map(file_identity, [*theirs, *unpacked, *packed]))
        rest = [path for path in paths if file_identity(path) not in taken]
        if not rest:
            raise UserError(
                f"{key}: all of it is validation data too, by {other}: {listing(paths)}.\nValidate "
                "on other files, or set a share aside instead, with data.holdout (--holdout)."
            )
        paths = rest
    if unclear := found.ambiguous & set(paths):
        raise UserError(
            f"{key}: {listing(sorted(unclear))} may be validation or test data, by the name.\nGive "
            "a glob that matches only the training files, or move or rename these. One that "
            "data.val names is validated on; to train on one, name it as a source of its own."
        )
    return paths
