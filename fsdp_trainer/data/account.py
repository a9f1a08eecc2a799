"""Counts the records that a source leaves out, and refuses too many.

A sample is judged before the first step, and the first pass as it is read. Each source's cursor
carries its account, so a record counts once however often the run resumes or the data repeats.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace

from fsdp_trainer.contracts import Json
from fsdp_trainer.errors import UserError

_REASONS = {
    "empty": "empty",
    "no_text": "without the column",
    "nothing_to_train": "with nothing to train on",
    "too_long": "too long",
}
_FEWEST_JUDGED = 1000  # The share of fewer records says little about a larger source.


@dataclass(frozen=True)
class Tally:
    """Counts some records, and how many of them were left out for each reason."""

    records: int = 0
    empty: int = 0
    no_text: int = 0
    nothing_to_train: int = 0
    too_long: int = 0
    longest: int = 0  # In tokens, of those that are too long.

    @classmethod
    def stored(cls, state: Json | None) -> Tally:
        """Returns the tally in an `Account.state`."""
        return cls(**state["tally"]) if state else cls()

    def __add__(self, other: Tally) -> Tally:
        sums = [ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)]
        return replace(Tally(*sums), longest=max(self.longest, other.longest))

    def counts(self) -> dict[str, int]:
        return {reason: count for reason in _REASONS if (count := getattr(self, reason))}

    @property
    def left_out(self) -> int:
        return sum(self.counts().values())

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {_REASONS[why]}" for why, count in self.counts().items())
        share = self.left_out / max(self.records, 1)
        return f"{self.left_out:,} of {self.records:,} records ({share:.1%}): {reasons}"


class Account:
    """Keeps the tally of the source `key` within `limit`, which is `data.max_left_out`."""

    def __init__(self, key: str, limit: float) -> None:
        self._key, self._limit = key, limit
        self._least = _FEWEST_JUDGED
        self.restore(None)

    def restore(self, state: Json | None) -> None:
        """Takes up a stored state, or with none begins a new account."""
        self.tally = Tally.stored(state)
        self._counted: list[int] = state["counted"] if state else []

    def state(self) -> Json:
        """Returns what the cursor keeps under `account`."""
        tally = {name: count for name, count in asdict(self.tally).items() if count}
        return {"tally": tally, "counted": self._counted}

    def expect(self, records: int, whole: bool) -> None:
        """Notes the source's size, so that gaps at its start are not mistaken for its share."""
        self._least = records if whole else max(records, _FEWEST_JUDGED)

    def judge(self, tally: Tally, whole: bool = True) -> None:
        """Refuses too large a share. In a sample, it must be too large to be chance."""
        allowed = self._limit * tally.records
        chance = 0 if whole else 2 * math.sqrt(allowed * (1 - self._limit))
        if tally.left_out > round(allowed + chance, 6):
            raise self._refusal(tally, "" if whole else "in a sample, ")

    def add(self, epoch: int, place: Sequence[int], tally: Tally) -> None:
        """Counts the part of an epoch at `place`, which rises as the epoch is read."""
        if epoch or list(place) <= self._counted:
            return
        total = self.tally + tally
        if total.left_out > round(self._limit * max(total.records, self._least), 6):
            raise self._refusal(total, "so far, ")
        self.tally, self._counted = total, list(place)

    def _refusal(self, tally: Tally, when: str) -> UserError:
        remedies = []
        if tally.too_long:
            remedies.append(f"data.seq_len={tally.longest} would hold those that are too long.")
        if tally.empty or tally.no_text:
            remedies.append("Check that data.text_column (--text-column) names the text.")
        if tally.nothing_to_train:
            remedies.append(
                "A conversation needs an answer to train on, and a pair two that differ."
            )
        share = math.ceil(100 * tally.left_out / tally.records) / 100
        return UserError(
            f"{self._key}: {when}it leaves out {tally}. That is more than "
            f"data.max_left_out={self._limit:g}.\n{' '.join(remedies)} To go on without them, set "
            f"data.max_left_out (--max-left-out) to {share:g} or more, which a resume allows."
        )


def left_out(cursor: Json) -> list[str]:
    """Returns a sentence for each source that has left out records, up to a run's cursor."""
    sources = {f"data.mix.{name}": own for name, own in cursor.get("sources", {}).items()}
    tallies = {
        key: Tally.stored(own.get("account"))
        for key, own in (sources or {"data.train": cursor}).items()
    }
    return [f"{key}: left out {tally}." for key, tally in tallies.items() if tally.left_out]
