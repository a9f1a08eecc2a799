"""Reads preference pairs as rows, by way of the rounds that conversations are read in."""

from __future__ import annotations

import hashlib
import logging
import math
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.contracts import Json, Tokenizer
from fsdp_trainer.data.chat.encoder import HUGE, NOTHING, ChatEncoder, Example, too_long
from fsdp_trainer.data.chat.fields import first_records
from fsdp_trainer.data.chat.packing import Counts, row_of
from fsdp_trainer.data.chat.preferences import NO_PAIR, ChatPair, Pair, PairFields, TextPair, Texts
from fsdp_trainer.data.chat.records import BadConversation
from fsdp_trainer.data.chat.source import ConversationStream
from fsdp_trainer.data.documents import Corpus, Document
from fsdp_trainer.data.formats import holds_tokens, open_reader
from fsdp_trainer.data.formats.base import BadRecord
from fsdp_trainer.data.rows import Row
from fsdp_trainer.data.tokenizer import choose_bos
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

_LOOKED_AT = 1000  # Records. Which are held out depends on it, so a change needs a new cursor.


def _shared(first: np.ndarray, second: np.ndarray) -> int:
    return len(os.path.commonprefix([first.tolist(), second.tolist()]))


def _compared(chosen: Example, rejected: Example, length: int) -> list[Example]:
    """Starts both answers at one token, as a token may join the prompt's end to one of them."""
    sides = [chosen, rejected]
    if max(len(one.ids) for one in sides) > length:
        return sides
    if np.array_equal(chosen.ids, rejected.ids):
        return [NOTHING, NOTHING]
    start = min(int(one.trained.argmax()) for one in sides)
    if _shared(chosen.ids, rejected.ids) < start:
        raise BadConversation(
            "has answers that share no token of a prompt, or for which the template prints "
            "different prompts",
            "Change the record or data.chat_template",
        )
    for one in sides:
        one.trained[start : one.trained.argmax()] = True
    return sides


class PairEncoder:
    """Turns each pair into two examples, the chosen one first."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig) -> None:
        self._tokenizer, self._bos_id = tokenizer, choose_bos(tokenizer, config.bos)
        self._pretrained = tokenizer.pretrained  # type: ignore[attr-defined]
        self._chat: ChatEncoder | None = None
        if config.chat_template or self._pretrained.chat_template:
            self._chat = ChatEncoder(self._pretrained, config.chat_template)

    def identity(self) -> Json:
        return {"bos": self._bos_id is not None, **(self._chat.identity() if self._chat else {})}

    def _begun(self, text: str) -> np.ndarray:
        (ids,) = self._tokenizer.encode([text])
        if self._bos_id is None or ids[:1].tolist() == [self._bos_id]:
            return ids
        return np.insert(ids, 0, self._bos_id)

    def _continuation(self, prompt: str, answer: str, length: int) -> Example:
        eos_id = self._tokenizer.eos_id
        eos = self._tokenizer.decode([eos_id])
        while eos.strip() and answer.rstrip().endswith(eos):
            answer = answer.rstrip().removesuffix(eos)
        text = prompt + answer
        if len(text) > HUGE and (tokens := len(self._begun(text[:HUGE]))) > length:
            return too_long(tokens * len(text) // HUGE + 1)
        ids = np.append(self._begun(text), np.int32(eos_id))
        start = min(max(_shared(self._begun(prompt), ids), 1), len(ids) - 1)
        return Example(ids, np.arange(len(ids)) >= start)

    def _sides(self, pair: Pair, length: int) -> list[Example]:
        if isinstance(pair, TextPair):
            return [self._continuation(pair.prompt, answer, length) for answer in pair[1:]]
        chat = self._chat or ChatEncoder(self._pretrained)  # It says that there is no template.
        sides: list[Example] = []
        for result in chat.encode(pair, length):
            if isinstance(result, BadConversation):
                raise result
            sides += result
        return sides

    def encode(self, pairs: Sequence[Pair], length: int) -> list[list[Example] | BadConversation]:
        results: list[list[Example] | BadConversation] = []
        for pair in pairs:
            try:
                chosen, rejected = [NOTHING] * 2 if pair == NO_PAIR else self._sides(pair, length)
                results.append(_compared(chosen, rejected, length))
            except BadConversation as error:
                results.append(error)
        return results


class PairStream(ConversationStream):
    """Gives each pair a row, which counts as `length` tokens however short the pair is."""

    noun = "pair"

    def _encoder(self, config: DataConfig) -> PairEncoder:
        return PairEncoder(self.tokenizer, config)

    def _kind(self, content: Any) -> Hashable:
        if isinstance(content, ChatPair):
            return super()._kind(content.chosen), super()._kind(content.rejected)
        return content == NO_PAIR

    def _pack(self, examples: Sequence[Example], length: int) -> tuple[list[Row], Counts]:
        every = zip(examples[::2], examples[1::2], strict=True)
        useful = [pair for pair in every if pair[0] is not NOTHING]
        sizes = [max(len(one.ids) for one in pair) for pair in useful]
        kept = [pair for pair, size in zip(useful, sizes, strict=True) if size <= length]
        rows = [row_of(chosen)._replace(rejected=row_of(rejected)) for chosen, rejected in kept]
        return rows, Counts(
            packed=len(rows),
            too_long=len(useful) - len(rows),
            untrained=len(examples) // 2 - len(useful),
            tokens=len(rows) * length,
            trained_tokens=sum(int(one.trained.sum()) for pair in kept for one in pair),
            longest=max(sizes, default=0),
        )

    def _summary(self, counts: Counts) -> str:
        text = f"{counts.packed:,} pairs, with {counts.trained_tokens:,} tokens in their answers."
        return f"{text} {counts.skips()}".rstrip()


def _lot(pair: Pair) -> float:
    """Returns a number below 1 that looks random, and is the same for pairs with one prompt."""
    text = " ".join(pair.prompt.split())
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big") / 2**48


class _PairCorpus(Corpus):
    """Holds out prompts rather than records, since data sets often have several pairs for one."""

    highest_held = 0.0

    def _our_side(self, document: Document, segment: int, index: int) -> Document | None:
        return document if (_lot(document.content) <= self.highest_held) == self._held else None


def _meaning_of_texts(records: Sequence[Any], config: DataConfig, tokenizer: Any) -> Texts | None:
    """Returns what most records of three texts look like, so that all are read in one way."""
    tokens = tuple(tokenizer.pretrained.get_added_vocab())
    votes: Counter[Texts | None] = Counter()
    for record in records:
        with suppress(BadRecord, RecursionError):
            votes[PairFields(config.columns).meaning(record, tokens)] += 1
    del votes[None]
    meaning = max(Texts, key=votes.__getitem__) if votes else None
    has_template = config.chat_template or tokenizer.pretrained.chat_template
    return Texts.CONTINUED if meaning is Texts.ASKED and not has_template else meaning


def pair_corpus(
    key: str,
    paths: Sequence[str],
    config: DataConfig,
    tokenizer: Tokenizer | None,
    holdout: float,
    held: bool,
) -> Corpus:
    """Opens files of pairs; with a `holdout` share, that share if `held` and else the rest."""
    if config.train_on != "assistant":
        raise UserError("DPO compares the last answers alone. Set data.train_on=assistant.")
    fields = PairFields(config.columns)
    if holds_tokens(paths[0]) or open_reader(paths[0], fields.columns).running_text:
        raise UserError(
            f"{key}: {paths[0]} holds {'tokens' if holds_tokens(paths[0]) else 'text'}, and "
            "objective.kind=dpo takes records with `chosen` and `rejected`.\n"
            "Give those, or set objective.kind=lm."
        )
    if tokenizer is None:
        raise UserError("data.tokenizer is not set, and pairs need one. Name it.")
    records = list(first_records(paths[0], fields.columns, _LOOKED_AT))
    if meaning := _meaning_of_texts(records, config, tokenizer):
        fields = PairFields(config.columns, meaning)
        if not held:
            logger.info("%s: %s.", key, meaning.value)
    readers = [open_reader(path, fields.columns) for path in paths]
    corpus = _PairCorpus(readers, fields, holdout, held, config.bad_records)
    lots: set[float] = set()
    for record in records if holdout else ():
        with suppress(BadRecord):
            if (pair := fields.parse(record)) != NO_PAIR:
                lots.add(_lot(pair))
    # Chance would give a small file the wrong share, or none.
    if lots and len(records) < _LOOKED_AT and len(paths) == 1:
        corpus.highest_held = sorted(lots)[math.ceil(round(holdout * len(lots), 6)) - 1]
    else:
        corpus.highest_held = max(holdout, min(lots, default=0))
    return corpus
