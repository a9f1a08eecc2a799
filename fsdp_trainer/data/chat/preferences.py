"""Reads a preference record as one prompt with a chosen and a rejected answer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from fsdp_trainer.config.data import ColumnsConfig
from fsdp_trainer.contracts import Json
from fsdp_trainer.data.chat import conventions
from fsdp_trainer.data.chat.conventions import ANSWERS, LISTS, PREFERENCES, VERDICTS
from fsdp_trainer.data.chat.fields import ConversationFields, plain_name, renamed
from fsdp_trainer.data.chat.records import BadConversation, Conversation, expect
from fsdp_trainer.data.chat.turns import (
    REASONING,
    given,
    is_given,
    read_turns,
    role_of,
    text_or_turns,
)
from fsdp_trainer.data.formats.base import undecodable

SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "question", "query")
# Beside a pair, these hold another model's answer, or a judge's verdict and reasons.
_BOOKKEEPING = {*ANSWERS, *PREFERENCES, *REASONING, *VERDICTS, *_PROMPTS[1:]}
_OF_A_CHAT = (*LISTS, *conventions.MATERIAL, *conventions.SYSTEM, "history", "tools", "functions")
_LAST_TURN = "\n\nAssistant:"  # In Anthropic's transcripts.
_NAME_THE_PROMPT = "Name the question in data.columns.prompt"


class TextPair(NamedTuple):
    """Holds a text and two continuations of it."""

    prompt: str
    chosen: str
    rejected: str


class ChatPair(NamedTuple):
    """Holds two conversations that differ only in their last message, which is the answer."""

    chosen: Conversation
    rejected: Conversation

    @property
    def prompt(self) -> str:
        return repr([(one["role"], one["content"]) for one in self.chosen.messages[:-1]])


Pair = TextPair | ChatPair
NO_PAIR = TextPair("", "", "")


class Texts(Enum):
    """Says what a source means by a `prompt`, `chosen` and `rejected` that are all text."""

    ASKED = "the prompt is a question, and goes through the chat template with each answer"
    CONTINUED = "the answers continue the prompt's text, with no chat template"
    REPEATED = "the answers begin with the prompt's text, and get no chat template"


def _answers(fields: Json) -> list[Any]:
    answers = []
    for side in SIDES:
        names = [name for name in (side, f"{side}_response") if name in fields]
        if not names and not fields.keys().isdisjoint(VERDICTS):
            raise BadConversation(
                "has one answer with a verdict, as KTO takes it, and DPO needs two",
                "Put a good and a bad answer to one prompt in `chosen` and `rejected`",
            )
        if not names:
            raise BadConversation(
                f"is not a preference record: it has no `{side}`",
                "Name the two answers in data.columns.chosen and data.columns.rejected, or set "
                "objective.kind=lm to train on text or conversations",
            )
        found = given(fields, tuple(names))
        answer = text_or_turns(fields[found[0]], side) if found else ""
        answers.append(answer if isinstance(answer, list) else expect(answer, str, f"`{side}`"))
    return answers


def _context(fields: Json) -> Json:
    """Returns the fields that both answers share."""
    context = {name: one for name, one in fields.items() if name not in _BOOKKEEPING}
    if asks := given(fields, _PROMPTS):
        context["prompt"] = text_or_turns(fields[asks[0]], asks[0])
    return context


def _are_texts(context: Json, answers: list[Any]) -> bool:
    parts = (context["prompt"] if given(context, ("prompt",)) else "", *answers)
    return all(isinstance(part, str) for part in parts) and not given(context, _OF_A_CHAT)


def _split(chosen: str, rejected: str) -> TextPair:
    """Takes the start of two whole texts for their prompt.

    Words that both answers begin with cancel in the loss, on whichever side of the cut they lie.
    """
    shared = os.path.commonprefix([chosen, rejected])
    if not shared.strip():
        raise BadConversation("has no `prompt`, and its answers share no start", _NAME_THE_PROMPT)
    before, turn, _ = shared.rpartition(_LAST_TURN)
    prompt = before + turn or shared.removesuffix(" ")
    return TextPair(prompt, chosen[len(prompt) :], rejected[len(prompt) :])


def _conversation(context: Json, answer: str | list[Json]) -> Conversation:
    prompt, lists = context.get("prompt"), given(context, LISTS)
    is_whole = isinstance(answer, list) and role_of(answer[0]) in ("system", "user")
    # A prompt beside whole conversations is a copy, unless it is a list that they lack.
    if is_whole and not (isinstance(prompt, list) and prompt and prompt[0] not in answer):
        rest = {name: one for name, one in context.items() if name not in LISTS}
        return conventions.read({**rest, "messages": answer})
    if lists and role_of(read_turns(context[lists[0]], lists[0])[-1]) == "assistant":
        raise BadConversation(
            f"has an answer at the end of `{lists[0]}`, as well as `chosen` and `rejected`",
            "End the messages with the question",
        )
    if not given(context, ("prompt", *LISTS, *conventions.MATERIAL)):
        raise BadConversation("has two answers, and nothing as `prompt`", _NAME_THE_PROMPT)
    return conventions.read({**context, "completion": answer})


def _said(message: Json) -> list[Any]:
    return [message.get(part) for part in ("content", "tool_calls", "reasoning_content")]


def _chat_pair(chosen: Conversation, rejected: Conversation) -> Pair:
    if not (chosen.messages and rejected.messages):
        return NO_PAIR
    for side, one in zip(SIDES, (chosen, rejected), strict=True):
        if one.messages[-1]["role"] != "assistant":
            raise BadConversation(f"has no answer of the assistant at the end of `{side}`")
        if not (one.trained[-1] and any(map(is_given, _said(one.messages[-1])))):
            return NO_PAIR
    first, second = (
        [(message["role"], _said(message)) for message in one.messages[:-1]]
        for one in (chosen, rejected)
    )
    if first != second:
        raise BadConversation(
            "has `chosen` and `rejected` that differ before their last message",
            "DPO compares two answers to one prompt. End both with the first answer that differs",
        )
    prompt, trained = chosen.messages[:-1], [False] * len(first) + [True]
    better, worse = (
        replace(chosen, messages=[*prompt, one.messages[-1]], trained=trained, marks={})
        for one in (chosen, rejected)
    )
    return ChatPair(better, worse)


@dataclass(frozen=True)
class PairFields:
    """Parses preference records. One that lacks an answer gives `NO_PAIR`."""

    named: ColumnsConfig
    texts: Texts = Texts.CONTINUED

    def columns(self, names: Sequence[str]) -> list[str]:
        known = ConversationFields("text", self.named).columns(names)
        return [name for name in names if name in known or plain_name(name) in _PROMPTS]

    def _fields(self, record: Any) -> Json:
        names = {key: name for key, name in self.named.named().items() if key != "completion"}
        return renamed(expect(record, dict, "a record"), names)

    def meaning(self, record: Any, tokens: tuple[str, ...]) -> Texts | None:
        """Returns what a record of three texts looks like. `tokens` are the special ones."""
        fields = self._fields(record)
        context, answers = _context(fields), _answers(fields)
        if not (_are_texts(context, answers) and given(context, ("prompt",)) and all(answers)):
            return None
        prompt = context["prompt"]
        if all(answer.startswith(prompt) for answer in answers):
            return Texts.REPEATED
        is_spaced = prompt[-1].isspace() or all(answer[0].isspace() for answer in answers)
        return Texts.CONTINUED if is_spaced or prompt.endswith(tokens) else Texts.ASKED

    def _pair(self, fields: Json) -> Pair:
        context, answers = _context(fields), _answers(fields)
        if not all(answers) or answers[0] == answers[1]:
            return NO_PAIR
        has_prompt = bool(given(context, ("prompt",)))
        if not _are_texts(context, answers) or (has_prompt and self.texts is Texts.ASKED):
            return _chat_pair(*(_conversation(context, answer) for answer in answers))
        if self.texts is Texts.ASKED and not fields.keys().isdisjoint(_PROMPTS):
            return NO_PAIR  # Its question is empty.
        # This obeys the record's weight, and refuses its images and masks.
        if not _conversation({**context, "prompt": "?"}, "!").messages:
            return NO_PAIR
        pair = TextPair(context["prompt"], *answers) if has_prompt else _split(*answers)
        if undecodable("".join(pair)) is not None:
            raise BadConversation("has half of a \\u surrogate pair")
        if has_prompt and self.texts is Texts.REPEATED:
            return TextPair(pair.prompt, *(one.removeprefix(pair.prompt) for one in answers))
        return pair

    def parse(self, value: Any) -> Pair:
        try:
            return self._pair(self._fields(value))
        except RecursionError as error:
            raise BadConversation("is nested too deeply") from error

    def size(self, content: Pair) -> int:
        return len(repr(content))
