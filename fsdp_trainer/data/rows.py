"""What packing gives, mixing passes on, and the loader takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fsdp_trainer.contracts import Json


class Row(NamedTuple):
    """One sequence, without padding. Its length is that of `targets`."""

    inputs: np.ndarray
    targets: np.ndarray
    """Already shifted, with IGNORE for no target."""
    ends: np.ndarray | None
    """True at each document's last input. None lets attention cross documents."""


@dataclass(frozen=True)
class Order:
    """How a source is read."""

    seq_len: int
    seed: int | None
    """None for no shuffling."""
    lanes: bool
    repeat: bool
    key: str = "data.train"
    """The source's name in messages."""
    max_left_out: float = 1.0


class RowSource(Protocol):
    def take(self, count: int) -> list[Row]:
        """Fewer only if the data runs out. After an exception, the caller seeks back."""

    def cursor(self) -> Json: ...

    def seek(self, cursor: Json) -> None: ...

    def metrics(self) -> Json:
        """Counts as of the cursor, for the run's train rows."""

    def tokens_per_epoch(self) -> int: ...

    def estimate_tokens(self) -> int:
        """Of one epoch, without reading it all."""
