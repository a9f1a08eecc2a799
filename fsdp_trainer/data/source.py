"""The training batches: one reader for token files and text, since both come as rounds of tokens.

A token corpus is one round an epoch. A round is cut into sequences of `data.seq_len`, taken in
order or permuted; or into one lane for each row.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fsdp_trainer.contracts import Batch, Json
from fsdp_trainer.data.permutation import Permutation
from fsdp_trainer.data.stream import Position, Stream
from fsdp_trainer.data.tokens import InMemory, Packer, Tokens
from fsdp_trainer.errors import UserError
from fsdp_trainer.prefetch import Prefetcher

logger = logging.getLogger(__name__)

CURSOR_VERSION = 1
# Tokens in a round of text. Cursors count in these, so a change needs a new version.
ORDERED_ROUND = 1 << 16
SHUFFLED_ROUND = 1 << 19
LANE_ROUND = 1 << 21
LEAST_LANE = 1 << 15


class Round(NamedTuple):
    epoch: int
    number: int
    position: Position
    tokens: Tokens


@dataclass(frozen=True)
class Reading:
    seq_len: int
    seed: int | None
    """None for no shuffling."""
    lanes: bool
    repeat: bool

    def round_size(self, rows: int) -> int:
        if self.lanes:
            return rows * self.seq_len * -(-max(LANE_ROUND // rows, LEAST_LANE) // self.seq_len)
        tokens = ORDERED_ROUND if self.seed is None else SHUFFLED_ROUND
        return self.seq_len * -(-tokens // self.seq_len)


def _rounds(data: Tokens | Stream, reading: Reading, rows: int, cursor: Json) -> Iterator[Round]:
    first, start = cursor["round"], Position(*cursor["position"])
    for epoch in itertools.count(cursor["epoch"]):
        if isinstance(data, Stream):
            key = None if reading.seed is None else (reading.seed, epoch)
            rounds = data.rounds(reading.round_size(rows), start, key)
            for number, (position, ids) in enumerate(rounds, first):
                yield Round(epoch, number, position, InMemory(ids))
        else:
            yield Round(epoch, 0, start, data)
        if not reading.repeat:
            return
        first, start = 0, Position()


class Source:
    """A DataSource. `used` counts a round's sequences, or with lanes its steps."""

    def __init__(
        self, data: Tokens | Stream, reading: Reading, packer: Packer, identify: Callable[[], Json]
    ) -> None:
        self._data, self._reading, self._packer, self._identify = data, reading, packer, identify
        start = {"epoch": 0, "round": 0, "position": list(Position()), "used": 0, "lanes": None}
        self.seek({"version": CURSOR_VERSION, **start})

    def cursor(self) -> Json:
        return {**self._cursor, "position": list(self._cursor["position"])}

    def seek(self, cursor: Json) -> None:
        if cursor.get("version") != CURSOR_VERSION:
            raise UserError(
                f"The checkpoint's data cursor has version {cursor.get('version')}, and this "
                f"release reads version {CURSOR_VERSION}. Upgrade fsdp-trainer."
            )
        self._cursor = dict(cursor)
        self._rounds: Iterator[Round] | None = None
        self._round: Round | None = None
        self._order: Permutation | None = None
        self._capacity = 0
        self._ended = False

    @cached_property
    def _fingerprint(self) -> Json:
        reading = self._reading
        order = {"data.shuffle": reading.seed is not None, "seed": reading.seed}
        return {**self._identify(), "data.seq_len": reading.seq_len, **order}

    def fingerprint(self) -> Json:
        return dict(self._fingerprint)

    @cached_property
    def _tokens(self) -> int:
        return self._data.count() if isinstance(self._data, Stream) else len(self._data)

    def tokens_per_epoch(self) -> int:
        if isinstance(self._data, Stream) and self._data.corpus.segments > 1:
            logger.info("Counting the tokens of data.train. `prepare` would save this wait.")
        length = self._reading.seq_len
        if self._tokens <= length:
            raise self._too_small(self._tokens, 1)
        return (self._tokens - 1) // length * length

    def _too_small(self, tokens: int, rows: int) -> UserError:
        remedy = "Lower data.seq_len" + (" or train.global_batch" if rows > 1 else "")
        repeat = ", set data.repeat=true" if rows > 1 and not self._reading.lanes else ""
        return UserError(
            f"data.train has {tokens:,} tokens to train on, and {rows} x {self._reading.seq_len} "
            f"needs {rows * self._reading.seq_len + 1:,}.\n{remedy}{repeat}, or give more data."
        )

    def _next_round(self, rows: int, sequences: int) -> bool:
        reading = self._reading
        if self._rounds is None:
            self._rounds = _rounds(self._data, reading, rows, self.cursor())
            if isinstance(self._data, Stream):
                depth = -(-2 * sequences * reading.seq_len // reading.round_size(rows))
                self._rounds = Prefetcher(self._rounds, depth)
        if (new := next(self._rounds, None)) is None:
            return False
        inputs = max(len(new.tokens) - 1, 0)
        if reading.lanes:
            lane = len(new.tokens) // rows
            inputs = min(lane, inputs - (rows - 1) * lane)
        self._capacity = inputs // reading.seq_len
        if not self._capacity and not new.number:
            raise self._too_small(len(new.tokens), rows if reading.lanes else 1)
        if reading.seed is not None:
            self._order = Permutation(self._capacity, reading.seed, new.epoch, new.number)
        if new.epoch == 1 and not self._cursor["epoch"]:
            logger.info("data.train has been read once, and now starts over.")
        used = self._cursor["used"] if self._round is None else 0
        self._cursor.update(epoch=new.epoch, round=new.number, position=new.position, used=used)
        self._round = new
        return True

    def _take(self, rows: int, sequences: int) -> list[np.ndarray]:
        """Spans of seq_len + 1 tokens; too few if the data runs out."""
        length = self._reading.seq_len
        spans: list[np.ndarray] = []
        while len(spans) < sequences:
            used = self._cursor["used"]
            if self._round is None or used >= self._capacity:
                if not self._next_round(rows, sequences):
                    break
                continue
            tokens = self._round.tokens
            if self._reading.lanes:
                starts = [row * (len(tokens) // rows) + used * length for row in range(rows)]
            else:
                starts = [length * (used if self._order is None else self._order[used])]
            spans += [tokens.span(start, start + length + 1) for start in starts]
            self._cursor["used"] += 1
        return spans

    def read(self, rows: int, length: int) -> Batch | None:
        """Shorter rows are parts of whole sequences, so the length changes no step's tokens."""
        whole = self._reading.seq_len
        if whole % length or rows * length % whole:
            raise ValueError(f"{rows} rows of {length} are not whole sequences of {whole}")
        if self._ended:
            return None
        before = self.cursor()
        if self._reading.lanes:
            if length != whole or before["lanes"] not in (None, rows):
                raise UserError(
                    "Each row of a recurrent model continues its own lane, so the batch cannot "
                    "change shape.\nKeep train.global_batch as it was, and train.length_growth off."
                )
            self._cursor["lanes"] = rows
        sequences = rows * length // whole
        try:
            spans = self._take(rows, sequences)
        except BaseException:
            self.seek(before)
            raise
        if len(spans) == sequences:
            starts = range(0, whole, length)
            parts = [span[:, start : start + length + 1] for span in spans for start in starts]
            return self._packer.batch(parts, length)
        self.seek(before)
        if not (before["epoch"] or before["round"] or before["used"]):
            raise self._too_small(self._tokens, sequences)
        if spans:
            logger.info("The last %d sequences of data.train do not fill a batch.", len(spans))
        self._ended = True
        return None
