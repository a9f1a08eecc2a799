"""A chat template: where it comes from, and what trial conversations show about it."""

from __future__ import annotations

import json
import logging
import re
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.chat.records import BadConversation, Conversation
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

HOW_TO_GIVE = (
    "Set data.chat_template to a Jinja file, or to a model whose template to take, such as "
    "HuggingFaceTB/SmolLM2-135M-Instruct."
)
# Some templates print today's date. A resumed run must get the tokens that it would have had.
_DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OPENS_REASONING = re.compile(r"(</?think>\s*)+\Z")

_ANSWER = "AnswerOfTrial"
_SYSTEM = {"role": "system", "content": "SystemOfTrial"}
_USER = {"role": "user", "content": "Question"}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": _ANSWER, "arguments": {}}}

Source = str | dict[str, str]
"""Jinja text, or several by name, as a tokenizer's `chat_template` holds it."""


def read_template(name: str) -> Source:
    """From a Jinja file, or from the tokenizer of a model's folder or Hugging Face name."""
    from transformers import AutoTokenizer

    path = Path(name).expanduser()
    try:
        if path.is_file():
            return path.read_text(encoding="utf-8-sig")
        if not path.exists() and (path.suffix in (".jinja", ".j2") or name[0] in "/.~"):
            raise FileNotFoundError("there is no such file")
        folder = str(path) if path.is_dir() else name
        source = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).chat_template
    except Exception as error:  # The tokenizers library raises plain Exception.
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise UserError(
            f"data.chat_template: cannot read {name}: {cause}\n{HOW_TO_GIVE}"
        ) from error
    if not source:
        raise UserError(f"data.chat_template: {name} has no chat template.\n{HOW_TO_GIVE}")
    return source


def _with_fixed_date(source: str) -> str:
    return _TODAY.sub(lambda call: json.dumps(_DATE.strftime(call[2])), source)


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: Source) -> None:
        """`tokenizer` is transformers'. It supplies the special tokens that templates print."""
        self._tokenizer = tokenizer
        named = source if isinstance(source, dict) else {"default": source}
        self._sources = {name: _with_fixed_date(text) for name, text in named.items()}
        # Gemma's vocabulary adds runs of white space as tokens; those end nothing.
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._told: set[str] = set()
        try:
            if _ANSWER not in self.render([_USER, _ASSISTANT]):
                raise BadConversation("does not appear in what the template prints")
        except BadConversation as error:
            raise UserError(
                f"data.chat_template: a plain question with its answer {error}.\n{HOW_TO_GIVE}"
            ) from error

    def render(
        self, messages: list[Json], tools: list[Json] | None = None, *, prompt: bool = False
    ) -> str:
        """With `prompt`, up to where the assistant would begin its next turn."""
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._sources[name],
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadConversation(f"is refused by the chat template ({error!s:.200})") from error

    def _after(self, text: str, messages: list[Json]) -> str | None:
        """What follows `text` in a trial, or None if the template refuses it or leaves it out."""
        try:
            _, found, rest = self.render(messages).partition(text)
        except BadConversation:
            return None
        return rest if found else None

    @cached_property
    def prompt_only(self) -> str:
        """The end of the generation prompt that an earlier turn lacks, such as `<think>\\n`."""
        lead = self.render([_USER], prompt=True).rpartition(_USER["content"])[2]
        between = self._after(_USER["content"], [_USER, _ASSISTANT, _USER, _ASSISTANT]) or ""
        between, found, _ = between.partition(_ANSWER)
        if found and lead.startswith(between) and lead != between:
            return lead.removeprefix(between)
        return reasoning[0] if (reasoning := _OPENS_REASONING.search(lead)) else ""

    @cached_property
    def header(self) -> str:
        """What opens the assistant's turn. Empty where the end of the user's turn does that."""
        plain, prompt = self.render([_USER]), self.render([_USER], prompt=True)
        return prompt.removeprefix(plain).removesuffix(self.prompt_only)

    @cached_property
    def endings(self) -> list[str]:
        """What may follow an answer's text, through its end-of-turn token."""
        last = self._after(_ANSWER, [_USER, _ASSISTANT]) or ""
        token = self._added.search(last)
        ending = last[: token.end()] if token else last.rstrip() or last
        # An answer in the middle may end with another token than the last one does.
        middle = self._after(_ANSWER, [_USER, _ASSISTANT, _USER]) or ""
        other = None if middle.startswith(ending) else self._added.match(middle)
        return [text for text in (ending, other and other[0]) if text]

    def _end_token(self, ending: str) -> str:
        return next(iter(self._added.findall(ending)), ending.strip())

    @cached_property
    def call_endings(self) -> list[str]:
        """The tokens that end a turn of tool calls, which are not always those of an answer."""
        turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        rest = self._after(_ANSWER, [_USER, turn]) or ""
        usual = [token for token in map(self._end_token, self.endings) if token]
        return usual if any(token in rest for token in usual) else self._added.findall(rest)[-1:]

    def end_of_turn_ids(self) -> list[int]:
        """The tokens at which generation should stop. Empty if turns end in ordinary text."""
        tokens = dict.fromkeys([*map(self._end_token, self.endings[:1]), *self.call_endings])
        encoded = (self._tokenizer.encode(t, add_special_tokens=False) for t in tokens if t)
        return [ids[0] for ids in encoded if len(ids) == 1]

    @cached_property
    def _takes_system(self) -> bool:
        return self._after(_SYSTEM["content"], [_SYSTEM, _USER, _ASSISTANT]) is not None

    def _tell_once(self, level: int, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            logger.log(level, message)

    def adapt(self, conversation: Conversation) -> Conversation:
        """For a template with no system turn, that text opens the first user turn instead."""
        if conversation.tools and not any("tools" in text for text in self._sources.values()):
            self._tell_once(
                logging.WARNING,
                "The chat template has no place for `tools`, so the model does not see them.",
            )
        roles = [message["role"] for message in conversation.messages[:2]]
        if roles != ["system", "user"] or self._takes_system:
            return conversation
        self._tell_once(
            logging.INFO,
            "The chat template has no system turn, so that text opens the first user turn.",
        )
        system, user, *rest = conversation.messages
        content = "\n\n".join(filter(None, (system["content"], user["content"])))
        messages = [{**user, "content": content}, *rest]
        return Conversation(messages, conversation.trained[1:], conversation.tools)
