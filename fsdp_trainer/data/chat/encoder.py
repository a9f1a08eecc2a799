"""Conversations to tokens, with a mask of those that are trained on."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.chat.records import BadConversation, Conversation
from fsdp_trainer.data.chat.spans import render
from fsdp_trainer.data.chat.template import HOW_TO_GIVE, ChatTemplate, read_template
from fsdp_trainer.data.formats.base import undecodable
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

Spans = list[tuple[int, int]]


class Example(NamedTuple):
    ids: np.ndarray
    """int32: the whole conversation, as transformers' `apply_chat_template` gives it."""
    trained: np.ndarray
    """bool: whether each token is a target. The first never is, since nothing predicts it."""


def _mask(text: str, offsets: Sequence[tuple[int, int]], spans: Spans) -> np.ndarray:
    """A token may join an answer to the white space beside it, but not to the template's words."""
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    trained = np.zeros(len(starts), bool)
    for start, stop in spans:
        first, last = stops.searchsorted(start, "right"), starts.searchsorted(stop)
        if first >= last:
            continue
        for token, outside in (
            (first, text[starts[first] : start]),
            (last - 1, text[stop : stops[last - 1]]),
        ):
            if outside.strip():
                raise BadConversation(
                    f"has the token {text[starts[token] : stops[token]]!r}, which is part answer "
                    "and part template",
                    "Use a template whose special tokens the tokenizer has, or data.train_on=all",
                )
        trained[first:last] = True
    return trained


class ChatEncoder:
    def __init__(
        self, tokenizer: Any, template: str | None = None, train_on: str = "assistant"
    ) -> None:
        """`tokenizer` is transformers'. It is given the template and the ids that end a turn, so
        that they are saved with it. `template` is `data.chat_template`."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(
                "data.tokenizer: conversations need a tokenizer with a tokenizer.json, which says "
                "where each token lies in the text."
            )
        source = read_template(template) if template else tokenizer.chat_template
        if not source:
            raise UserError(
                f"Conversations need a chat template, and the tokenizer has none.\n{HOW_TO_GIVE}"
            )
        self._backend, self._train_on = tokenizer.backend_tokenizer, train_on
        self._template = ChatTemplate(tokenizer, source)
        self._digest = hashlib.sha256(json.dumps(source, sort_keys=True).encode()).hexdigest()[:16]
        if not self._template.endings and train_on != "all":
            raise UserError(
                "data.chat_template: the template puts nothing after an answer, so the model would "
                "not learn to stop.\nAdd {{ eos_token }} there, or set data.train_on=all."
            )
        stops = self._template.end_of_turn_ids()
        if not stops and tokenizer.init_kwargs.get("end_of_turn_ids") != []:
            logger.warning(
                "The chat template ends a turn with %r, which is not one token of this tokenizer, "
                "so generation will not stop there.",
                "".join(self._template.endings[:1]),
            )
        tokenizer.chat_template = source
        tokenizer.init_kwargs["end_of_turn_ids"] = stops

    def identity(self) -> Json:
        """What a resume must find unchanged, by keys of `data`."""
        return {"chat_template": self._digest, "train_on": self._train_on}

    def _render(self, conversation: Conversation) -> tuple[str, Spans]:
        conversation = self._template.place_system(conversation)
        everything = self._train_on == "all"
        if not conversation.messages or not (everything or any(conversation.trained)):
            return "", []
        rendering = render(self._template, conversation)
        if undecodable(rendering.text) is not None:
            raise BadConversation("has half of a \\u surrogate pair")
        return rendering.text, [(0, len(rendering.text))] if everything else rendering.spans()

    def encode(self, conversations: Sequence[Conversation]) -> list[Example | BadConversation]:
        """One result for each, so that the caller can locate and count the bad ones."""
        results: dict[int, Example | BadConversation] = {}
        rendered: dict[int, tuple[str, Spans]] = {}
        for index, conversation in enumerate(conversations):
            try:
                rendered[index] = self._render(conversation)
            except BadConversation as error:
                results[index] = error
        # The template prints BOS if the model takes one; the tokenizer would add a second.
        texts = [text for text, _ in rendered.values()]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for (index, (text, spans)), encoding in zip(rendered.items(), encodings, strict=True):
            try:
                trained = _mask(text, encoding.offsets, spans)
            except BadConversation as error:
                results[index] = error
                continue
            trained[:1] = False
            results[index] = Example(np.array(encoding.ids, np.int32), trained)
        return [results[index] for index in range(len(conversations))]
