"""Starts a new stage where the one before it stopped, in each source that both read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.pipeline import key_of

# Under other values of these, a source's cursor would point at other text.
_ORDER = ("train", "holdout", "text_column", "tokenizer", "bos", "token_type", "pairs")
_OWN = ("version", "metrics")


class Reading(NamedTuple):
    """Describes a run's data, by its fingerprint, and how far it has been read."""

    fingerprint: Json
    cursor: Json

    def sources(self) -> Iterator[tuple[str, list[object], Json]]:
        """Yields each source's name, what decides its order, and its cursor."""
        for name, cursor in self.cursor.get("sources", {"": self.cursor}).items():
            order = [self.fingerprint.get(key_of(name, leaf)) or None for leaf in _ORDER]
            yield name, [self.fingerprint["seed"], "round" in cursor, *order], cursor


def carried_cursor(before: Reading, now: Reading, rows: int) -> Json | None:
    """Returns the new stage's cursor, or None if the two have no source in common.

    `rows` is the new stage's global batch.
    """
    old_length, length = (each.fingerprint["data.seq_len"] for each in (before, now))
    if now.fingerprint.get("data.pairs"):
        old_length = length  # A pair is one row at any length.
    unclaimed, carried = list(before.sources()), {}
    for name, order, fresh in now.sources():
        # Each lane is a stretch of the data, so another number of them lies elsewhere.
        same = [old for old in unclaimed if old[1] == order and old[2].get("lanes") in (None, rows)]
        if same:
            unclaimed.remove(same[0])
            cursor = {key: value for key, value in same[0][2].items() if key not in _OWN}
            carried[name] = fresh | cursor | {"used": -(-cursor["used"] * old_length // length)}
    if not carried:
        return None
    if "sources" in now.cursor:
        return now.cursor | {"sources": now.cursor["sources"] | carried}
    return carried[""]
