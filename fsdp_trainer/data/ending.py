"""Checks whether a source that does not repeat lasts as long as the run's schedule."""

from __future__ import annotations

from dataclasses import dataclass

from fsdp_trainer.data.chat.packing import Counts
from fsdp_trainer.data.packing import PackedRows
from fsdp_trainer.data.rows import RowSource
from fsdp_trainer.errors import UserError

MOST_COUNTED = 1 << 24  # Tokens of text that are worth tokenising twice, to know their number.
_ERROR = 1.5  # The factor by which an estimate from a source's start is allowed to be wrong.


@dataclass(frozen=True)
class Ending:
    """Holds a source that does not repeat, and its share of the run's tokens."""

    rows: RowSource
    key: str
    share: float
    pairs: bool = False

    def _used(self, seq_len: int) -> int:
        """Returns the tokens of this epoch that earlier stages have read."""
        if isinstance(self.rows, PackedRows):
            return self.rows.tokens_used()
        cursor = self.rows.cursor()
        before = Counts(*cursor["counts"])
        return before.tokens + before.padding + int(cursor["used"]) * seq_len

    def _size(self, needed: float) -> tuple[int, bool] | None:
        """Returns the tokens, and whether that is exact; or None if surely enough, or unknown."""
        try:
            if (estimate := self.rows.estimate_tokens()) > _ERROR * needed:
                return None
            # Conversations are always counted, since an estimate leaves out their padding.
            if isinstance(self.rows, PackedRows) and self.rows.is_text and estimate > MOST_COUNTED:
                return (estimate, False) if _ERROR * estimate < needed else None
            return self.rows.tokens_per_epoch(), True
        except UserError:  # The run says why, if it gets as far as what could not be read.
            return None

    def require(self, tokens: int, rows: int, seq_len: int) -> None:
        """Refuses a source that ends within `tokens`, in steps of `rows` sequences."""
        wanted, used = round(tokens * self.share), self._used(seq_len)
        size, exact = self._size(used + wanted) or (used + wanted, True)
        if (left := max(size - used, 0)) >= wanted:
            return
        steps = int(left / self.share // (rows * seq_len))
        shorter = f"Set train.steps={steps}" if steps else "Give more data"
        has, needs = f"{left:,} tokens", wanted
        if self.pairs:
            has, needs = f"{left // seq_len:,} pairs", -(-wanted // seq_len)
        raise UserError(
            f"{self.key} has {'' if exact else 'about '}{has}{' left' if used else ''}, "
            f"and the run needs {needs:,}. The data would end after step {steps:,} of "
            f"{tokens // (rows * seq_len):,}, before the schedule does.\n"
            f"{shorter}, or read it more than once, with data.repeat=true or train.epochs."
        )
