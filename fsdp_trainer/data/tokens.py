"""Gives tokens, from documents or from token files.

Any part of either can be read as a span: int32 [tokens, 3], holding each id, its label (not
shifted), and 1 where a document ends.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import numpy as np

from fsdp_trainer.contracts import IGNORE, Tokenizer
from fsdp_trainer.data.account import Account, Tally
from fsdp_trainer.data.documents import Chunk, Corpus, Document, Position, chunks
from fsdp_trainer.data.files import is_remote, retrying, spread, suffix
from fsdp_trainer.data.formats.arrow import read_shards
from fsdp_trainer.data.formats.base import ARROW_SUFFIXES
from fsdp_trainer.data.formats.token_headers import Column, TokenShard, read_header
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.hardware import count_cores

IDS, LABELS, ENDS = range(3)
MOST_THREADS = 8
_CHECKED_AT_START = 1 << 21


class Tokens(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> np.ndarray: ...


def _span(ids: np.ndarray, eos_id: int | None) -> np.ndarray:
    span = np.empty((len(ids), 3), np.int32, order="F")
    span[:, IDS] = span[:, LABELS] = ids
    span[:, ENDS] = 0 if eos_id is None else span[:, IDS] == eos_id
    return span


@dataclass(frozen=True)
class TextTokens:
    marked: np.ndarray
    """An id that ends a document is stored as ~id, which takes no further memory."""

    def __len__(self) -> int:
        return len(self.marked)

    def __getitem__(self, part: slice) -> np.ndarray:
        marked = self.marked[part]
        span = _span(np.maximum(marked, ~marked), None)
        span[:, ENDS] = marked < 0
        return span


@dataclass(frozen=True)
class TextStream:
    corpus: Corpus
    tokenizer: Tokenizer
    vocab_size: int
    bos_id: int | None = None  # Put before each document.

    def encode(self, documents: Sequence[Document]) -> np.ndarray:
        """Returns ids as `TextTokens.marked` holds them."""
        eos_id, bos_id = self.tokenizer.eos_id, self.bos_id
        end, bos = np.array([~eos_id], np.int32), np.array([bos_id or 0], np.int32)
        encoded = self.tokenizer.encode([document.content for document in documents])
        parts = []
        for document, ids in zip(documents, encoded, strict=True):
            if document.begins and bos_id is not None and ids[:1].tolist() != [bos_id]:
                parts.append(bos)
            if document.reader.running_text:  # An EOS inside a record ends no document.
                ids = np.where(ids == eos_id, end, ids)
            parts += [ids, end] if document.ends else [ids]
        marked = np.concatenate(parts)
        if (worst := max(marked.max(initial=0), eos_id)) >= self.vocab_size:
            raise UserError(
                f"data.tokenizer gives the id {worst} for {self.corpus.paths[0]}, outside the "
                f"model's vocabulary of {self.vocab_size}.\nSet model.vocab_size to "
                f"{self.tokenizer.vocab_size}, or use the model's own tokenizer."
            )
        return marked

    def encoded(self, start: Position, key: object = None) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Yields the chunks in order.

        The tokenizer releases the GIL, so it keeps the cores busy while we read.
        """
        threads = min(count_cores() + 1, MOST_THREADS)
        waiting: deque[tuple[Chunk, Future[np.ndarray]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for chunk in chunks(self.corpus, start, key):
                waiting.append((chunk, pool.submit(self.encode, chunk.documents)))
                if len(waiting) > threads:
                    chunk, future = waiting.popleft()
                    yield chunk, future.result()
            for chunk, future in waiting:
                yield chunk, future.result()

    def account(self, key: str, limit: float) -> Account:
        """Returns a new account, unless a survey shows that too many records are left out."""
        account = Account(key, limit)
        if limit < 1:
            survey = self.corpus.survey()
            account.judge(survey.tally, survey.whole)
            account.expect(survey.tally.records, survey.whole)
        return account

    def count(self) -> tuple[int, Tally]:
        """Counts its tokens, and its records."""
        tokens, tally = 0, Tally()
        for chunk, ids in self.encoded(Position()):
            tokens, tally = tokens + len(ids), tally + chunk.tally()
        return tokens, tally

    def estimate(self) -> int:
        documents, share = self.corpus.sample()
        # One record may be too long to tokenise whole.
        heads = [one._replace(content=one.content[: 1 << 20]) for one in documents]
        kept = sum(len(one.content) for one in heads) / sum(len(one.content) for one in documents)
        return round(len(self.encode(heads)) / kept / share)


@dataclass(frozen=True)
class TokenRange:
    whole: Tokens
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        return self.whole[self.start + start : self.start + stop]


class TokenFiles:
    """Reads files as if laid end to end.

    A document ends at an EOS, or with its row in a data set of rows.
    """

    def __init__(
        self,
        paths: Sequence[str],
        vocab_size: int,
        token_type: str = "auto",
        eos_id: int | None = None,
    ) -> None:
        self._vocab_size, self._eos_id = vocab_size, eos_id
        shards: list[TokenShard] = []
        for path in paths:
            if is_remote(path):
                raise UserError(f"{path}: token files are read in place. Download it first.")
            if suffix(path) in ARROW_SUFFIXES:
                shards += retrying(path, read_shards, path)
            else:
                shards.append(retrying(path, read_header, path, token_type))
        self._shards = [shard for shard in shards if shard.ids.count]
        self._starts = [0, *accumulate(shard.ids.count for shard in self._shards)]
        self.knows_ends = eos_id is not None or all(one.rows is not None for one in self._shards)
        # Every read is checked, but the wrong tokenizer should not have to wait for that.
        sample = spread(self._shards, 64)
        for shard in sample:
            self._checked(shard.ids, 0, min(shard.ids.count, _CHECKED_AT_START // len(sample)))

    def __len__(self) -> int:
        return self._starts[-1]

    def _checked(self, column: Column, start: int, stop: int, labels: bool = False) -> np.ndarray:
        values = column.read(start, stop)
        known = values[values != IGNORE] if labels else values
        if len(known) and not 0 <= int(known.min()) <= int(known.max()) < self._vocab_size:
            worst = int(known.min() if known.min() < 0 else known.max())
            raise UserError(
                f"{column.path}: holds the {'label' if labels else 'token id'} {worst}, outside "
                f"the model's vocabulary of {self._vocab_size}.\n"
                "Set model.vocab_size to that of the tokenizer that wrote this file, or tokenise "
                "the text again with the model's."
            )
        return values

    def _read(self, shard: TokenShard, start: int, stop: int) -> np.ndarray:
        eos_id = self._eos_id if shard.rows is None else None
        span = _span(self._checked(shard.ids, start, stop), eos_id)
        if shard.labels is not None:
            span[:, LABELS] = self._checked(shard.labels, start, stop, labels=True)
        for mask in shard.masks:
            span[mask.read(start, stop) == 0, LABELS] = IGNORE
        if isinstance(shard.rows, int):
            span[(-start - 1) % shard.rows :: shard.rows, ENDS] = 1
        elif shard.rows is not None:
            offsets = shard.rows.read(0, shard.rows.count).astype(np.int64)
            lasts = offsets - offsets[0] - start - 1
            span[lasts[(lasts >= 0) & (lasts < stop - start)], ENDS] = 1
        return span

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        spans = [np.empty((0, 3), np.int32)]
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            first, end = self._starts[index], min(stop, self._starts[index + 1])
            spans.append(self._read(self._shards[index], start - first, end - first))
            start, index = end, index + 1
        return np.concatenate(spans)
