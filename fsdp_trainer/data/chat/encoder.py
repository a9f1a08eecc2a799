"""Turns conversations into tokens, with a mask of those that are trained on."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.chat import omissions
from fsdp_trainer.data.chat.records import BadConversation, Conversation
from fsdp_trainer.data.chat.spans import Rendering, render
from fsdp_trainer.data.chat.template import HOW_TO_GIVE, ChatTemplate, read_template
from fsdp_trainer.data.formats.base import undecodable
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

Spans = list[tuple[int, int]]

# Characters. Tokenising takes some 200 bytes for each, so a longer text is tried in pieces.
HUGE = 1 << 18
_PIECE = 1 << 15
_SPECIAL_LOOKING = re.compile(r"(<[^<>\s]+>|\[[^][\s]+\])\Z")


class Example(NamedTuple):
    # int32: the whole conversation, as transformers' `apply_chat_template` gives it.
    ids: np.ndarray
    # bool: whether each token is a target. The first never is, since nothing predicts it.
    trained: np.ndarray


NOTHING = Example(np.empty(0, np.int32), np.empty(0, bool))


def too_long(tokens: int) -> Example:
    """Returns a stand-in for a conversation of that length, which takes no memory."""
    return Example(np.broadcast_to(np.int32(0), tokens), np.broadcast_to(True, tokens))


def _surely_printed(conversation: Conversation) -> list[str]:
    """Returns its texts without their reasoning, which templates drop from most turns."""
    texts = [message["content"].rpartition("</think>")[2] for message in conversation.messages]
    calls = [call for message in conversation.messages for call in message.get("tool_calls", ())]
    parts = (calls, conversation.tools, conversation.variables)
    return texts + [json.dumps(part, ensure_ascii=False, default=str) for part in parts if part]


def _mask(text: str, offsets: Sequence[tuple[int, int]], spans: Spans) -> np.ndarray:
    """Returns whether each token is trained on.

    A token may join an answer to the white space beside it, but not to the template's words.
    """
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
            self._explain_no_stop(is_bytes=tokenizer.eos_token == "\0")
        tokenizer.chat_template = source
        tokenizer.init_kwargs["end_of_turn_ids"] = stops

    def _explain_no_stop(self, is_bytes: bool) -> None:
        """A template may end its turns in ordinary text on purpose, and on bytes it has to."""
        ending = "".join(self._template.endings[:1])
        if (token := _SPECIAL_LOOKING.search(ending)) and not is_bytes:
            raise UserError(
                f"data.chat_template: the template ends a turn with {token[0]}, which is not a "
                "token of this tokenizer, so the model would never stop.\nEnd turns with "
                "{{ eos_token }}, or set data.tokenizer to one that has the template's tokens."
            )
        logger.warning(
            "The chat template ends a turn with %r, which is not one token of this tokenizer, "
            "so generation will not stop there.",
            ending,
        )

    def identity(self) -> Json:
        """Returns what a resume must find unchanged, by keys of `data`."""
        return {"chat_template": self._digest, "train_on": self._train_on}

    def _far_too_long(self, texts: Sequence[str], length: int) -> int | None:
        """Returns a generous estimate of their tokens, if they are huge and over twice `length`."""
        if (characters := sum(map(len, texts)) + 64 * len(texts)) <= HUGE:
            return None
        tokens = read = 0
        for text in texts:
            for start in range(0, len(text) + 1, _PIECE):
                piece = text[start : start + _PIECE].encode(errors="replace").decode()
                tokens += len(self._backend.encode(piece, add_special_tokens=False)) + 1
                read += len(piece) + 64 * (not start)
                if tokens > 2 * length and read >= HUGE:
                    return round(1.1 * tokens * characters / read) + 8 * len(texts)
        return None

    def _rendering(self, template: ChatTemplate, conversation: Conversation) -> Rendering:
        rendering = render(template, conversation)
        if undecodable(rendering.text) is not None:
            raise BadConversation("has half of a \\u surrogate pair")
        omissions.require_context(rendering)
        return rendering

    def _whole(self, template: ChatTemplate, conversation: Conversation) -> tuple[str, Spans]:
        """Returns the text and the spans that are not trained on, for `train_on=all`."""
        answers = conversation.answers()
        spared = [number for number, trained in conversation.marks.items() if not trained]
        if others := set(spared) - set(answers):
            raise BadConversation(
                f"marks message {min(others) + 1} as not to be trained on, against "
                "data.train_on=all",
                "Set data.train_on=assistant, or remove the mark",
            )
        rendering = self._rendering(template, conversation)
        checked = sorted(set(answers) - set(spared))
        if lost := omissions.shortened(rendering, checked):
            raise omissions.refusal_of(conversation, lost[0])
        return rendering.text, rendering.spans(spared)

    def _answers(
        self, template: ChatTemplate, conversation: Conversation
    ) -> Iterator[tuple[str, Spans]]:
        """Yields each text to train on, with the spans of its answers.

        Most templates keep only the last answer's reasoning. An answer that loses its own is
        trained in a copy of the conversation that ends with it.
        """
        marks = conversation.marks
        wanted = [n for n, trained in enumerate(conversation.trained) if marks.get(n, trained)]
        if others := set(wanted) - set(conversation.answers()):
            raise BadConversation(
                f"marks message {min(others) + 1}, which is no answer, as one to train on",
                "Set data.train_on=all, or remove the mark",
            )
        while wanted:
            rendering = self._rendering(template, conversation)
            lost = omissions.shortened(rendering, wanted)
            if len(conversation.messages) - 1 in lost:
                raise omissions.refusal_of(conversation, lost[-1])
            if kept := [number for number in wanted if number not in lost]:
                yield rendering.text, rendering.spans(kept)
            wanted, stop = lost, max(lost, default=0) + 1
            conversation = replace(conversation, messages=conversation.messages[:stop])

    def _render(self, conversation: Conversation) -> list[tuple[str, Spans]]:
        template = self._template.given(conversation.variables)
        conversation = omissions.fitted(template, self._template.place_system(conversation))
        if self._train_on == "assistant":
            return list(self._answers(template, conversation))
        return [self._whole(template, conversation)] if conversation.messages else []

    def _example(self, text: str, spans: Spans, encoding: Any) -> Example:
        trained = _mask(text, encoding.offsets, spans) != (self._train_on == "all")
        trained[:1] = False
        return Example(np.array(encoding.ids, np.int32), trained)

    def encode(
        self, conversations: Sequence[Conversation], length: int
    ) -> list[list[Example] | BadConversation]:
        """Returns one result for each, so that the caller can locate and count the bad ones.

        One that is longer than `length`, or has nothing to train on, gives exactly one example.
        """
        results: dict[int, list[Example] | BadConversation] = {}
        rendered: dict[int, list[tuple[str, Spans]]] = {}
        for index, conversation in enumerate(conversations):
            try:
                has_answer = self._train_on == "all" or any(conversation.trained)
                tokens = has_answer and self._far_too_long(_surely_printed(conversation), length)
                copies = [] if tokens else self._render(conversation)
                # Reasoning, or the template's own words, may have made it huge.
                for text, _ in copies:
                    tokens = tokens or self._far_too_long([text], length)
                if tokens:
                    results[index] = [too_long(tokens)]
                else:
                    rendered[index] = copies
            except BadConversation as error:
                results[index] = error
        # The template prints BOS if the model takes one; the tokenizer would add a second.
        texts = [text for copies in rendered.values() for text, _ in copies]
        encodings = iter(self._backend.encode_batch(texts, add_special_tokens=False))
        for index, copies in rendered.items():
            encoded = [(text, spans, next(encodings)) for text, spans in copies]
            try:
                examples = [self._example(*one) for one in encoded] or [NOTHING]
            except BadConversation as error:
                results[index] = error
                continue
            longest = max(examples, key=lambda example: len(example.ids))
            results[index] = [longest] if len(longest.ids) > length else examples
        return [results[index] for index in range(len(conversations))]
