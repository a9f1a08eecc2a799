"""Defines what packing gives, mixing passes on, and the loader takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fsdp_trainer.contracts import Json


class Row(NamedTuple):
    """Holds one sequence, without padding. Its length is that of `targets`."""

    inputs: np.ndarray
    targets: np.ndarray  # Already shifted, with IGNORE for no target.
    # True at each document's last input. None lets attention cross documents.
    ends: np.ndarray | None
    # The row of a preference pair is that of its chosen answer, and carries the other.
    rejected: Row | None = None

    def sides(self) -> list[Row]:
        return [self] if self.rejected is None else [self._replace(rejected=None), self.rejected]


@dataclass(frozen=True)
class Order:
    """Says how a source is read."""

    seq_len: int
    seed: int | None  # None for no shuffling.
    lanes: bool
    repeat: bool
    key: str = "data.train"  # The source's name in messages.
    max_left_out: float = 1.0


class RowSource(Protocol):
    def take(self, count: int) -> list[Row]:
        """Returns fewer rows only if the data runs out.

        After an exception, the caller seeks back.
        """

    def cursor(self) -> Json: ...

    def seek(self, cursor: Json) -> None: ...

    def metrics(self) -> Json:
        """Returns counts as of the cursor, for the run's train rows."""

    def tokens_per_epoch(self) -> int: ...

    def estimate_tokens(self) -> int:
        """Estimates the tokens of one epoch, without reading it all."""
