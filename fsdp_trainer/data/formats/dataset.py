"""Reads the `dataset` that a program passes to `train`. It is read in place, by index."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from fsdp_trainer.data.formats.base import Entry, MemoryReader
from fsdp_trainer.data.permutation import Permutation
from fsdp_trainer.errors import UserError

DATASET = "<dataset>"  # What `data.train` says in such a run.
DIGEST_BYTES = 256 << 20
# Cursors count in these. A data set with more records than that is read in blocks, in any order.
_READ_WHOLE, _BLOCK = 4096, 256

_given: DatasetReader | None = None


def _plain(value: Any) -> Any:
    """Converts a value for JSON.

    Other objects count only by their type, as a repr may hold an address.
    """
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


class DatasetReader(MemoryReader):
    def __init__(self, dataset: Any) -> None:
        super().__init__(DATASET, list)
        if isinstance(dataset, str | bytes | os.PathLike):
            raise UserError("dataset: is one text or path. Give a list, or a path as data.train.")
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexed or isinstance(dataset, Mapping) or hasattr(dataset, "iloc"):
            raise UserError(
                f"dataset: a {type(dataset).__name__} is not a sequence of texts or records, which "
                "a resume must be able to enter anywhere. Give a list or one datasets.Dataset."
            )
        if not len(dataset):
            raise UserError("dataset: is empty.")
        self._dataset, self._length = dataset, len(dataset)

    def _records(self, start: int, stop: int) -> list[Any]:
        rows = list(range(start, min(stop, self._length)))
        # torch's protocol for reading many at once, which is far faster in a datasets.Dataset.
        many = getattr(self._dataset, "__getitems__", None)
        records = many(rows) if many else [self._dataset[row] for row in rows]
        return [
            {str(name): field for name, field in one.items()} if isinstance(one, Mapping) else one
            for one in records
        ]

    def segments(self) -> int:
        return 1 if self._length <= _READ_WHOLE else -(-self._length // _BLOCK)

    def read(self, segment: int, offset: int) -> Iterator[Entry]:
        stop = self._length if self.segments() == 1 else (segment + 1) * _BLOCK
        for start in range(offset or segment * _BLOCK, stop, _BLOCK):
            for row, record in enumerate(self._records(start, min(start + _BLOCK, stop)), start):
                yield Entry(record, row, row + 1)

    def progress(self, segment: int, after: int) -> float:
        return after / self._length

    def where(self, start: int, lines_down: int = 0) -> str:
        return f"dataset[{start}]"

    @cached_property
    def _digest(self) -> bytes:
        """Hashes its length and up to DIGEST_BYTES of records, from all over it."""
        state, size = hashlib.sha256(str(self._length).encode()), 0
        blocks = Permutation(-(-self._length // _BLOCK), "digest")
        for turn in range(len(blocks)):
            records = self._records(blocks[turn] * _BLOCK, (blocks[turn] + 1) * _BLOCK)
            state.update(text := json.dumps(records, sort_keys=True, default=_plain).encode())
            if (size := size + len(text)) > DIGEST_BYTES:
                break
        return state.digest()

    def content(self) -> bytes:
        return self._digest


@contextmanager
def giving(reader: DatasetReader | None) -> Iterator[None]:
    """Inside, the name DATASET opens this reader."""
    global _given
    before, _given = _given, reader
    try:
        yield
    finally:
        _given = before


def given() -> DatasetReader:
    if _given is None:
        raise UserError(
            f"data.train={DATASET} stands for data that a program passed in. Pass it again, with "
            "fsdp_trainer.train(..., dataset=DATA). For `eval`, give data.val=PATH."
        )
    return _given
