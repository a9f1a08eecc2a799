"""Mixes rows from several sources, by shares of tokens.

The next row comes from the source that is furthest behind its share. That needs no randomness,
and keeps every source within a row of its share at all times.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.rows import Row, RowSource
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)


class MixedRows:
    """Serves a mixture as a RowSource.

    It ends with the first source that ends, since the shares would not hold.
    """

    def __init__(
        self,
        sources: Mapping[str, RowSource],
        weights: Mapping[str, float],
        bad_records: int,
        row_tokens: int | None = None,
    ) -> None:
        """With `row_tokens`, every row counts as that many, so the shares are of rows."""
        self._row_tokens = row_tokens
        self._sources = dict(sorted(sources.items()))
        total = sum(weights[name] for name in self._sources)
        self.shares = {name: weights[name] / total for name in self._sources}
        self._tokens = dict.fromkeys(self._sources, 0)
        self._bad_records = bad_records

    def take(self, count: int) -> list[Row]:
        rows: list[Row] = []
        while len(rows) < count:
            name = min(self._sources, key=lambda name: self._tokens[name] / self.shares[name])
            if not (taken := self._sources[name].take(1)):
                logger.warning("data.mix.%s has run out, and data.repeat is false.", name)
                break
            self._tokens[name] += self._row_tokens or len(taken[0].targets)
            rows += taken
        if (bad := self.metrics().get("bad_records", 0)) > self._bad_records:
            raise UserError(
                f"The sources of data.mix have {bad} bad records between them, named above.\n"
                f"To skip them, set data.bad_records to {bad} or more, which a resume allows."
            )
        return rows

    def cursor(self) -> Json:
        cursors = {name: source.cursor() for name, source in self._sources.items()}
        return {"sources": cursors, "tokens": dict(self._tokens)}

    def seek(self, cursor: Json) -> None:
        self._tokens = dict(cursor["tokens"])
        for name, source in self._sources.items():
            source.seek(cursor["sources"][name])

    def metrics(self) -> Json:
        counts = sum((Counter(source.metrics()) for source in self._sources.values()), Counter())
        return {**counts, **{f"tokens/{name}": count for name, count in self._tokens.items()}}

    def tokens_per_epoch(self) -> int:
        return sum(source.tokens_per_epoch() for source in self._sources.values())

    def estimate_tokens(self) -> int:
        return sum(source.estimate_tokens() for source in self._sources.values())

    def announce(self, tokens: int) -> None:
        """Says what a run of this many tokens takes from each source."""
        for name, source in self._sources.items():
            size, taken = max(source.estimate_tokens(), 1), tokens * self.shares[name]
            logger.info(
                f"data.mix.{name}: {self.shares[name]:.1%} of the run is {taken:,.0f} tokens, "
                f"about {taken / size:.3g} passes over its {size:,}."
            )
