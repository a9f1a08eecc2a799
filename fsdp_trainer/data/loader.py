"""Turns rows into batches of tensors, for training and for validation."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

import numpy as np
import torch

from fsdp_trainer.contracts import IGNORE, Batch, Json
from fsdp_trainer.data.ending import Ending
from fsdp_trainer.data.rows import Row, RowSource
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

CURSOR_VERSION = 3


def collate(rows: Sequence[Row], width: int, length: int | None = None) -> Batch:
    """Rows are padded to `width` with no targets, and then split into rows of `length`.

    The two sides of a pair are padded one by one, and lie end to end in a row of twice `width`.
    """
    if rows[0].rejected is not None:
        sides = [side for row in rows for side in row.sides()]
        return collate(sides, width, 2 * width)
    inputs = np.zeros((len(rows), width), np.int64)
    targets, ends = np.full_like(inputs, IGNORE), np.zeros_like(inputs, bool)
    for index, row in enumerate(rows):
        inputs[index, : len(row.inputs)] = row.inputs[:width]
        targets[index, : len(row.targets)] = row.targets
        if row.ends is not None:
            ends[index, : len(row.ends)] = row.ends[:width]
    inputs, targets, ends = (one.reshape(-1, length or width) for one in (inputs, targets, ends))
    if all(row.ends is None for row in rows):
        return Batch(torch.from_numpy(inputs), torch.from_numpy(targets))
    columns = np.arange(length or width)
    positions = columns - np.maximum.accumulate(np.roll(ends, 1, axis=1) * columns, axis=1)
    return Batch(*map(torch.from_numpy, (inputs, targets, positions)))


class TrainingLoader:
    """Serves rows as a DataSource.

    A read that fails or comes up short leaves the cursor where it was.
    """

    def __init__(
        self,
        rows: RowSource,
        seq_len: int,
        fingerprint: Callable[[], Json],
        whole_rows: str | None = None,
        ending: Sequence[Ending] = (),
    ) -> None:
        """`whole_rows` is the reason, if there is one, why a sequence cannot be split."""
        self._ending = ending
        self.rows, self._seq_len, self._whole_rows = rows, seq_len, whole_rows
        self._fingerprint = cache(fingerprint)
        self._first, self._ended = rows.cursor(), False

    def fingerprint(self) -> Json:
        return dict(self._fingerprint())

    def metrics(self) -> Json:
        return self.rows.metrics()

    def tokens_per_epoch(self) -> int:
        return self.rows.tokens_per_epoch()

    def cursor(self) -> Json:
        return {"version": CURSOR_VERSION, **self.rows.cursor()}

    def seek(self, cursor: Json) -> None:
        if cursor.get("version") not in range(1, CURSOR_VERSION + 1):
            raise UserError(
                f"The checkpoint's data cursor has version {cursor.get('version')}, and this "
                f"release reads up to version {CURSOR_VERSION}. Upgrade fsdp-trainer."
            )
        self.rows.seek({key: value for key, value in cursor.items() if key != "version"})
        self._ended = False

    def require_enough(self, tokens: int, rows: int) -> None:
        """Refuses data that is known to end within `tokens`, in steps of `rows` sequences."""
        for source in self._ending:
            source.require(tokens, rows, self._seq_len)

    def read(self, rows: int, length: int) -> Batch | None:
        """Shorter rows are parts of whole sequences, so the length changes no step's tokens."""
        whole = self._seq_len
        if whole % length or rows * length % whole:
            raise ValueError(f"{rows} rows of {length} are not whole sequences of {whole}")
        if length != whole and self._whole_rows:
            raise UserError(f"{self._whole_rows}.\nSet train.length_growth=false.")
        if self._ended:
            return None
        before, count = self.rows.cursor(), rows * length // whole
        try:
            taken = self.rows.take(count)
        except BaseException:
            self.rows.seek(before)
            raise
        if len(taken) == count:
            return collate(taken, whole, length)
        self.rows.seek(before)
        if before == self._first:
            raise UserError(
                f"The data fills {len(taken)} sequence(s) of {whole} tokens, and one step takes "
                f"{count}.\nLower data.seq_len or train.global_batch, set data.repeat=true, or "
                "give more data."
            )
        if taken:
            logger.info("The last %d sequence(s) of the data do not fill a batch.", len(taken))
        self._ended = True
        return None


class ValidationLoader:
    """Gives the same batches every time."""

    def __init__(
        self, rows: Callable[[int, int, int | None], Iterable[Row]], lanes: bool, keep: bool
    ) -> None:
        """`rows` takes the arguments of `batches`. With `keep`, it is asked only once."""
        self._rows, self._lanes = rows, lanes
        self._kept = cache(lambda *arguments: list(rows(*arguments))) if keep else rows

    def batches(self, rows: int, length: int, max_tokens: int | None = None) -> Iterator[Batch]:
        """Yields batches over the first `max_tokens` targets.

        With lanes every batch has all its rows.
        """
        source = iter((self._kept if max_tokens else self._rows)(rows, length, max_tokens))
        while group := list(islice(source, rows)):
            # The `chunk` router reads a row's last position, which should not be padding.
            longest = max(1, *(len(row.targets) for row in group))
            yield collate(group, longest if self._lanes else length)
