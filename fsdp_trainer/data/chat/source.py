"""Reads conversations as rows, in rounds that can each be made again from a few integers.

A round is some chunks of the corpus, packed together. A resume tokenises one round again.
"""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import astuple, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.contracts import IGNORE, Json, Tokenizer
from fsdp_trainer.data.account import Account, Tally
from fsdp_trainer.data.chat.encoder import ChatEncoder, Example
from fsdp_trainer.data.chat.packing import Counts, pack
from fsdp_trainer.data.chat.records import BadConversation, Conversation
from fsdp_trainer.data.documents import SURVEY, Chunk, Corpus, Place, Position, chunks
from fsdp_trainer.data.permutation import Permutation
from fsdp_trainer.data.rows import Order, Row
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.prefetch import Prefetcher

logger = logging.getLogger(__name__)

ROUND_ROWS = 256
"""A round's last row is part empty, so a round is long. A change needs a new cursor version."""


class RoundStart(NamedTuple):
    """Says where a round begins, and what the epoch's earlier rounds held."""

    position: Position = Position()
    refused: int = 0  # Conversations that could be read, but not encoded.
    counts: Counts = Counts()


class PackedRound(NamedTuple):
    start: RoundStart
    rows: list[Row]
    counts: Counts  # Of the epoch so far, as is `bad`.
    bad: int
    tally: Tally  # Of this round alone.


def _left_out(counts: Counts) -> Tally:
    longest = counts.longest if counts.too_long else 0
    return Tally(nothing_to_train=counts.untrained, too_long=counts.too_long, longest=longest)


def _shape(conversation: Conversation) -> Hashable:
    """Returns a conversation's shape.

    A template that holds one conversation of a kind will most likely hold the others.
    """
    turns = [
        (
            one["role"],
            *one,
            len(one.get("tool_calls", ())) > 1,
            bool(one["content"]),
            "</think>" in one["content"],
        )
        for one in conversation.messages
    ]
    marks = frozenset((turns[number][0], mark) for number, mark in conversation.marks.items())
    in_a_row = frozenset(itertools.pairwise([None, *turns, None]))
    return in_a_row, marks, bool(conversation.tools), frozenset(conversation.variables or ())


class Encoder(Protocol):
    def identity(self) -> Json: ...

    def encode(
        self, contents: Sequence[Any], length: int, /
    ) -> list[list[Example] | BadConversation]: ...


class ConversationStream:
    noun = "conversation"

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        vocab_size: int,
        config: DataConfig,
        key: str,
        alone: bool,
    ) -> None:
        """`key` names the data in messages. With `alone`, each conversation has its own row."""
        self.corpus, self.tokenizer, self.alone = corpus, tokenizer, alone
        self.encoder = self._encoder(config)
        self._vocab_size, self._most_bad, self._key = vocab_size, config.bad_records, key
        self._length = config.seq_len
        self._reported: set[str] = set()
        if not self._most_bad:
            self._try_each_kind()

    def _encoder(self, config: DataConfig) -> Encoder:
        pretrained = self.tokenizer.pretrained  # type: ignore[attr-defined]
        return ChatEncoder(pretrained, config.chat_template, config.train_on)

    def _kind(self, content: Any) -> Hashable:
        return _shape(content)

    def _pack(self, examples: Sequence[Example], length: int) -> tuple[list[Row], Counts]:
        return pack(examples, length, self.alone)

    def _summary(self, counts: Counts) -> str:
        return counts.summary()

    def _try_each_kind(self) -> None:
        """Refuses now what the template cannot hold, not at the step that first meets it."""
        kinds: set[Hashable] = set()
        budget = SURVEY
        for document in self.corpus.documents(Place()):
            if (kind := self._kind(document.content)) not in kinds:
                kinds.add(kind)
                (result,) = self.encoder.encode([document.content], self._length)
                if isinstance(result, BadConversation):
                    self.corpus.skip(document, result, 1)
            budget -= self.corpus.parser.size(document.content)
            # A small held-out share would take much reading to use up the budget.
            if budget < 0 or document.after.segment > 256 or document.after.records > 50_000:
                return

    def _usable(self, conversations: Sequence[Conversation]) -> list[Example]:
        results = self.encoder.encode(conversations, self._length)
        return [one for result in results if isinstance(result, list) for one in result]

    def _examples(self, chunk: Chunk, refused: int, length: int) -> list[list[Example]]:
        """Returns the examples of each conversation that is not refused."""
        examples = []
        results = self.encoder.encode([document.content for document in chunk.documents], length)
        for document, result in zip(chunk.documents, results, strict=True):
            if isinstance(result, BadConversation):
                refused += 1
                self.corpus.skip(document, result, chunk.bad + refused)
            elif (highest := max(one.ids.max(initial=0) for one in result)) >= self._vocab_size:
                raise UserError(
                    f"data.tokenizer gives the id {highest} for {document.where()}, outside the "
                    f"model's vocabulary of {self._vocab_size}.\nUse the model's own tokenizer."
                )
            else:
                examples.append(result)
        # The corpus counts only the records that it could not read.
        if (bad := chunk.bad + refused) > self._most_bad:
            raise UserError(
                f"{self._key} has {bad} bad records so far.\nFix them, or set data.bad_records to "
                f"{bad} or more, which a resume allows."
            )
        return examples

    def account(self, key: str, limit: float) -> Account:
        """Returns a new account, unless a sample shows that too many conversations are left out."""
        account, survey = Account(key, limit), self.corpus.survey()
        sample = survey.thinned(self.corpus.parser.size)
        examples = self._usable(sample.contents)
        account.judge(sample.tally + _left_out(self._pack(examples, self._length)[1]), sample.whole)
        account.expect(survey.tally.records, survey.whole)
        return account

    def estimate(self) -> int:
        """Estimates the tokens of one epoch, without padding."""
        documents, share = self.corpus.sample()
        examples = self._usable([document.content for document in documents])
        return round(self._pack(examples, self._length)[1].tokens / share)

    def _report(self, counts: Counts, part: str = "") -> None:
        if (line := f"{self._key}{part}: {self._summary(counts)}") not in self._reported:
            self._reported.add(line)
            logger.info("%s", line)

    def rounds(
        self, length: int, start: RoundStart, key: object, report: bool, rows: int | None = None
    ) -> Iterator[PackedRound]:
        """Yields the rest of one epoch, shuffled if there is a `key`, in rounds of about `rows`."""
        examples: list[Example] = []
        tokens, refused, tally = 0, start.refused, Tally()
        every = itertools.chain(chunks(self.corpus, start.position, key), [None])
        for chunk, following in itertools.pairwise(every):
            assert chunk is not None
            usable = self._examples(chunk, refused, length)
            encoded = list(itertools.chain.from_iterable(usable))
            examples += encoded
            tally += chunk.tally()
            refused += len(chunk.documents) - len(usable)
            tokens += sum(min(len(one.ids), length) for one in encoded)
            if following and tokens < length * (rows or ROUND_ROWS):
                continue
            packed, counts = self._pack(examples, length)
            tally += _left_out(counts)
            counts += start.counts
            if not (following or counts.packed):
                raise UserError(
                    f"{self._key} has no {self.noun} to train on. {counts.skips()}\nRaise "
                    f"data.seq_len if they are too long, or give {self.noun}s with answers."
                )
            if report and (not following or start.counts == Counts()):
                self._report(counts, ", so far" if following else "")
            yield PackedRound(start, packed, counts, chunk.bad + refused, tally)
            if following:
                tally = Tally()
                start, examples, tokens = RoundStart(following.position, refused, counts), [], 0

    def require_one_that_fits(self, length: int) -> None:
        """Refuses validation data that is all too long, while data.seq_len can still be changed."""
        for document in self.corpus.documents(Place()):
            if self._pack(self._usable([document.content]), length)[0]:
                return
        list(self.rounds(length, RoundStart(), None, report=False))  # It says why none does.

    def validation_rows(self, rows: int, length: int, most: int | None) -> Iterator[Row]:
        """Returns whole rows, enough to hold `most` tokens."""
        count = most and -(-most // length)
        rounds = self.rounds(length, RoundStart(), None, True, count and min(count, ROUND_ROWS))
        return itertools.islice((row for one in rounds for row in one.rows), count or None)


def _epochs(
    stream: ConversationStream, order: Order, first: int, start: RoundStart
) -> Iterator[tuple[int, PackedRound]]:
    for epoch in itertools.count(first) if order.repeat else [first]:
        key = None if order.seed is None else (order.seed, epoch)
        for one in stream.rounds(order.seq_len, start, key, report=epoch == 0):
            if key is not None:
                shuffle = Permutation(len(one.rows), "rows", key, *one.start.position)
                one = one._replace(rows=[one.rows[shuffle[at]] for at in range(len(one.rows))])
            yield epoch, one
        start = RoundStart()


class ConversationRows:
    """Serves conversations as a RowSource. The cursor's `used` counts a round's rows."""

    def __init__(self, stream: ConversationStream, order: Order) -> None:
        if order.lanes:
            raise UserError(
                f"{order.key} holds {stream.noun}s, which a recurrent model cannot keep apart.\n"
                f"Use another model.kind, or give the {stream.noun}s as text."
            )
        if stream.alone:
            logger.warning(
                "This model cannot keep packed conversations apart, so each has a row to itself. "
                "A shorter data.seq_len wastes less on padding."
            )
        self._stream, self._order = stream, order
        self._account = stream.account(order.key, order.max_left_out)
        self.seek({"epoch": 0, "used": 0, "metrics": {}, **self._stored(RoundStart())})

    @staticmethod
    def _stored(start: RoundStart) -> Json:
        counts = list(astuple(start.counts))
        return {"position": list(start.position), "refused": start.refused, "counts": counts}

    def cursor(self) -> Json:
        return {**self._cursor, "metrics": self.metrics(), "account": self._account.state()}

    def seek(self, cursor: Json) -> None:
        if "counts" not in cursor:
            raise UserError(
                f"{self._order.key} holds conversations, but the checkpoint read it as text, so "
                "its place in the data is unknown.\nStart a new stage with train.continue_from."
            )
        self._cursor = dict(cursor)
        self._account.restore(cursor.get("account"))
        self._metrics: Counter[str] = Counter(cursor["metrics"])
        self._rounds: Iterator[tuple[int, PackedRound]] | None = None
        self._rows: Sequence[Row] | None = None

    def metrics(self) -> Json:
        return {name: count for name, count in self._metrics.items() if count}

    @cached_property
    def _count(self) -> int:
        """Counts the rows in the first epoch. Another order packs into very nearly as many."""
        once = replace(self._order, repeat=False)
        rows, tally = 0, Tally()
        for _, one in _epochs(self._stream, once, 0, RoundStart()):
            rows, tally = rows + len(one.rows), tally + one.tally
        self._account.judge(tally)
        return rows

    def tokens_per_epoch(self) -> int:
        return self._count * self._order.seq_len

    def estimate_tokens(self) -> int:
        return self._stream.estimate()

    def _next_round(self) -> bool:
        cursor = self._cursor
        if self._rounds is None:
            counts = Counts(*cursor["counts"])
            start = RoundStart(Position(*cursor["position"]), cursor["refused"], counts)
            rounds = _epochs(self._stream, self._order, cursor["epoch"], start)
            self._rounds = Prefetcher(rounds, depth=2)
        if (found := next(self._rounds, None)) is None:
            return False
        epoch, new = found
        position = new.start.position
        self._account.add(epoch, (position.window, position.chunk), new.tally)
        if epoch == 1 and not cursor["epoch"]:
            logger.info("%s has been read once, and now starts over.", self._order.key)
        used = cursor["used"] if self._rows is None else 0
        cursor.update(self._stored(new.start), epoch=epoch, used=used)
        self._rows = new.rows
        # A union keeps the larger count, so a record counts once however many epochs skip it.
        self._metrics |= Counter(bad_records=new.bad, **self._account.tally.counts())
        return True

    def take(self, count: int) -> list[Row]:
        rows: list[Row] = []
        while len(rows) < count:
            if self._rows is not None and self._cursor["used"] < len(self._rows):
                rows.append(self._rows[self._cursor["used"]])
                self._cursor["used"] += 1
            elif not self._next_round():
                break
        sides = [side for row in rows for side in row.sides()]
        padded = [row for row in rows if row.rejected is None]  # A pair's padding is never run.
        self._metrics.update(
            trained_tokens=sum(int((side.targets != IGNORE).sum()) for side in sides),
            padding_tokens=sum(self._order.seq_len - len(row.targets) for row in padded),
        )
        return rows
