"""Packs whole conversations into rows of one length, by best fit in order of decreasing length."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from fsdp_trainer.contracts import IGNORE
from fsdp_trainer.data.chat.encoder import Example
from fsdp_trainer.data.rows import Row


@dataclass(frozen=True)
class Counts:
    """Counts what became of some conversations."""

    packed: int = 0
    too_long: int = 0
    untrained: int = 0  # Those with nothing to train on.
    tokens: int = 0  # Of the packed conversations.
    trained_tokens: int = 0
    padding: int = 0
    longest: int = 0

    def __add__(self, other: Counts) -> Counts:
        sums = [ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)]
        return replace(Counts(*sums), longest=max(self.longest, other.longest))

    def skips(self) -> str:
        """Describes the skipped conversations, or returns "" if there are none."""
        reasons = {
            f"too long for data.seq_len (the longest has {self.longest:,} tokens)": self.too_long,
            "with nothing to train on": self.untrained,
        }
        return " ".join(f"Skipped {count:,} {why}." for why, count in reasons.items() if count)

    def summary(self) -> str:
        share = self.padding / max(1, self.tokens + self.padding)
        text = (
            f"{self.packed:,} conversations are packed with {share:.1%} padding, and "
            f"{self.trained_tokens:,} of their {self.tokens:,} tokens are trained on."
        )
        return f"{text} {self.skips()}".rstrip()


def _best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Returns the indices in each row. Rows and their members keep the order of the input."""
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []  # (room, row), sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tightest = bisect_left(free, (lengths[index], 0))
        if tightest == len(free):
            free.append((capacity, len(rows)))
            rows.append([])
        room, row = free.pop(tightest)
        rows[row].append(index)
        insort(free, (room - lengths[index], row))
    return sorted(sorted(row) for row in rows)


def _row(examples: Sequence[Example]) -> Row:
    ids = np.concatenate([example.ids for example in examples])
    trained = np.concatenate([example.trained for example in examples])
    ends = np.zeros(len(ids), bool)
    ends[np.cumsum([len(example.ids) for example in examples]) - 1] = True
    # No conversation's first token is trained on, so no target reaches into the next one.
    return Row(ids, np.roll(np.where(trained, ids, IGNORE), -1), ends)


def row_of(example: Example) -> Row:
    """Returns a row for one example alone, which needs no positions."""
    return _row([example])._replace(ends=None)


def pack(examples: Sequence[Example], length: int, alone: bool = False) -> tuple[list[Row], Counts]:
    """The same examples always give the same rows, which is what lets a cursor count rows.

    With `alone`, each has a row to itself.
    """
    useful = [example for example in examples if example.trained.any()]
    kept = [example for example in useful if len(example.ids) <= length]
    lengths = [len(example.ids) for example in kept]
    if alone:
        rows = list(map(row_of, kept))
    else:
        rows = [_row([kept[index] for index in members]) for members in _best_fit(lengths, length)]
    return rows, Counts(
        packed=len(kept),
        too_long=len(useful) - len(kept),
        untrained=len(examples) - len(useful),
        tokens=sum(lengths),
        trained_tokens=sum(int(example.trained.sum()) for example in kept),
        padding=len(rows) * length - sum(lengths),
        longest=max((len(example.ids) for example in useful), default=0),
    )
