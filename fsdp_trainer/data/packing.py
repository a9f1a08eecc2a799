"""Packs tokens into rows.

Text comes in rounds of a fixed size, and token files are one round an epoch.

A round is cut into sequences of `data.seq_len`, taken in order or permuted; or into one lane for
each row. A resume tokenises one round again.
"""

from __future__ import annotations

import itertools
import logging
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.account import Account, Tally
from fsdp_trainer.data.documents import Position
from fsdp_trainer.data.permutation import Permutation
from fsdp_trainer.data.rows import Order, Row
from fsdp_trainer.data.tokens import ENDS, IDS, LABELS, TextStream, TextTokens, TokenRange, Tokens
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.prefetch import Prefetcher

logger = logging.getLogger(__name__)

# Tokens in a round of text. Cursors count in these, so a change needs a new version.
ORDERED_ROUND = 1 << 16
SHUFFLED_ROUND = 1 << 19
LANE_ROUND = 1 << 21
LEAST_LANE = 1 << 15


class Round(NamedTuple):
    tokens: Tokens
    position: Position = Position()
    bad: int = 0
    # Of the chunks that were read for it, each with its place.
    tallies: Sequence[tuple[tuple[int, int], Tally]] = ()
    number: int = 0
    epoch: int = 0


def _row(span: np.ndarray, length: int, isolate: bool) -> Row:
    """A span of n + 1 tokens gives n targets."""
    return Row(span[:length, IDS], span[1:, LABELS], span[:length, ENDS] if isolate else None)


def _cut(stream: TextStream, size: int, start: Position, key: object = None) -> Iterator[Round]:
    """Yields rounds of `size` inputs, with one more token as the last target.

    The last round is shorter.
    """
    parts: list[np.ndarray] = []
    tallies: list[tuple[tuple[int, int], Tally]] = []
    held, at = 0, start.token
    for chunk, ids in stream.encoded(start, key):
        tallies.append((chunk.place, chunk.tally()))
        while held + len(ids) - at > size:
            stop = at + size - held
            tokens = TextTokens(np.concatenate([*parts, ids[at : stop + 1]]))
            yield Round(tokens, start, chunk.bad, tallies)
            start, parts, held, at, tallies = chunk.position._replace(token=stop), [], 0, stop, []
        parts.append(ids[at:])
        held, at = held + len(ids) - at, 0
    if parts:
        yield Round(TextTokens(np.concatenate(parts)), start, chunk.bad, tallies)


def _round_size(order: Order, lanes: int) -> int:
    length = order.seq_len
    if order.lanes:
        return lanes * length * -(-max(LANE_ROUND // lanes, LEAST_LANE) // length)
    return length * -(-(ORDERED_ROUND if order.seed is None else SHUFFLED_ROUND) // length)


def _rounds(data: Tokens | TextStream, order: Order, rows: int, cursor: Json) -> Iterator[Round]:
    size, first, start = _round_size(order, rows), cursor["round"], Position(*cursor["position"])
    for epoch in itertools.count(cursor["epoch"]):
        if isinstance(data, TextStream):
            key = None if order.seed is None else (order.seed, epoch)
            for number, one in enumerate(_cut(data, size, start, key), first):
                yield one._replace(number=number, epoch=epoch)
        else:
            yield Round(data, epoch=epoch)
        if not order.repeat:
            return
        first, start = 0, Position()


class PackedRows:
    """Serves text or token files as a RowSource.

    The cursor's `used` counts a round's sequences, or with lanes its steps.
    """

    def __init__(self, data: Tokens | TextStream, order: Order, isolate: bool) -> None:
        self._data, self._order, self._isolate = data, order, isolate
        self.is_text = isinstance(data, TextStream)
        key, limit = order.key, order.max_left_out
        self._account = (
            data.account(key, limit) if isinstance(data, TextStream) else Account(key, limit)
        )
        start = {"epoch": 0, "round": 0, "position": Position(), "used": 0}
        self.seek({**start, "lanes": None, "bad": 0})

    def cursor(self) -> Json:
        position = list(self._cursor["position"])
        return {**self._cursor, "position": position, "account": self._account.state()}

    def seek(self, cursor: Json) -> None:
        self._cursor = dict(cursor)
        self._account.restore(cursor.get("account"))
        self._rounds: Iterator[Round] | None = None
        self._tokens: Tokens | None = None
        self._shuffle: Permutation | None = None
        self._capacity = 0

    def metrics(self) -> Json:
        bad = {"bad_records": self._cursor["bad"]} if self._cursor["bad"] else {}
        return bad | self._account.tally.counts()

    @cached_property
    def _count(self) -> int:
        if not isinstance(self._data, TextStream):
            return len(self._data)
        if self._data.corpus.segments > 1:
            logger.info("Counting the tokens of %s. `prepare` saves this wait.", self._order.key)
        tokens, tally = self._data.count()
        self._account.judge(tally)
        return tokens

    def tokens_per_epoch(self) -> int:
        if self._count <= self._order.seq_len:
            raise self._too_small(self._count, 1)
        return (self._count - 1) // self._order.seq_len * self._order.seq_len

    def estimate_tokens(self) -> int:
        return self._data.estimate() if isinstance(self._data, TextStream) else len(self._data)

    def tokens_used(self) -> int:
        """Returns how many tokens of this epoch have been read."""
        cursor, lanes = self._cursor, self._cursor["lanes"] or 1
        earlier = cursor["round"] * _round_size(self._order, lanes)
        return int(earlier + cursor["used"] * lanes * self._order.seq_len)

    def _too_small(self, tokens: int, rows: int) -> UserError:
        length = self._order.seq_len
        keys = "data.seq_len or train.global_batch" if rows > 1 else "data.seq_len"
        return UserError(
            f"{self._order.key} has {tokens:,} tokens to train on, and {rows} x {length} needs "
            f"{rows * length + 1:,}.\nLower {keys}, or give more data."
        )

    def _next_round(self, lanes: int) -> bool:
        order, cursor = self._order, self._cursor
        if self._rounds is None:
            self._rounds = _rounds(self._data, order, lanes, self.cursor())
            if isinstance(self._data, TextStream):
                self._rounds = Prefetcher(self._rounds, depth=2)
        if (new := next(self._rounds, None)) is None:
            return False
        for place, tally in new.tallies:
            self._account.add(new.epoch, place, tally)
        lane = len(new.tokens) // lanes
        inputs = min(lane, len(new.tokens) - 1 - (lanes - 1) * lane)
        self._capacity = max(inputs, 0) // order.seq_len
        if not self._capacity and not new.number:
            raise self._too_small(len(new.tokens), lanes)
        if order.seed is not None:
            self._shuffle = Permutation(self._capacity, order.seed, new.epoch, new.number)
        if new.epoch == 1 and not cursor["epoch"]:
            logger.info("%s has been read once, and now starts over.", order.key)
        cursor["used"] = cursor["used"] if self._tokens is None else 0
        cursor.update(epoch=new.epoch, round=new.number, position=new.position)
        cursor["bad"], self._tokens = max(cursor["bad"], new.bad), new.tokens
        return True

    def take(self, count: int) -> list[Row]:
        length, lanes = self._order.seq_len, 1
        if self._order.lanes:
            if self._cursor["lanes"] not in (None, count):
                raise UserError(
                    "Each row of a recurrent model continues its own lane, so the number of rows "
                    "cannot change.\nKeep train.global_batch as it was."
                )
            self._cursor["lanes"] = lanes = count
        rows: list[Row] = []
        while len(rows) < count:
            tokens, used = self._tokens, self._cursor["used"]
            if tokens is None or used >= self._capacity:
                if not self._next_round(lanes):
                    break
                continue
            first = length * (used if self._shuffle is None else self._shuffle[used])
            for start in (first + lane * (len(tokens) // lanes) for lane in range(lanes)):
                rows.append(_row(tokens[start : start + length + 1], length, self._isolate))
            self._cursor["used"] += 1
        return rows


def validation_rows(
    data: Tokens | TextStream, isolate: bool, lanes: bool, rows: int, length: int, most: int | None
) -> Iterator[Row]:
    """Yields rows with each of the first `most` targets once.

    With lanes, a row continues the one `rows` before.
    """
    runs: Iterator[Tokens]
    if not isinstance(data, TextStream):
        runs = iter([TokenRange(data, 0, min(len(data), (most or len(data)) + 1))])
    elif most is None and not lanes:
        runs = (one.tokens for one in _cut(data, rows * length, Position()))
    else:
        runs = iter([next(_cut(data, most or sys.maxsize, Position())).tokens])
    for tokens in runs:
        inputs = len(tokens) - 1
        # Lanes are never cut shorter than a row, whose context they would lose.
        lane = max(length, -(-inputs // rows)) if lanes else inputs
        for at, row in itertools.product(range(0, lane, length), range(rows if lanes else 1)):
            start, stop = row * lane + at, row * lane + min(at + length, lane)
            yield _row(tokens[start : stop + 1 if start < inputs else start], length, isolate)
