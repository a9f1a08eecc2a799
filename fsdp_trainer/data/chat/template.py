"""Reads a chat template, and finds out about it from trial conversations."""

from __future__ import annotations

import copy
import inspect
import json
import logging
import re
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.chat import tools
from fsdp_trainer.data.chat.records import BadConversation, Conversation
from fsdp_trainer.data.chat.time_limit import TemplateLoops, time_limit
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

SECONDS = 3.0  # For one rendering, which takes about a millisecond. Each 100 messages add a second.

_QUESTION, _ANSWER = "QuestionOfTrial", "AnswerOfTrial"
_SYSTEM = {"role": "system", "content": "SystemOfTrial"}
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_RESULT = {"role": "tool", "content": "ResultOfTrial", "tool_call_id": "abcdefghi"}

# Jinja text, or several by name, as a tokenizer's `chat_template` holds it.
Source = str | dict[str, str]


def read_template(name: str) -> Source:
    """Reads a Jinja file, or the template of a model's folder or Hugging Face name."""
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
        self._words = set(re.findall(r"\w+", " ".join(named.values())))
        # Gemma's vocabulary adds runs of white space as tokens; those end nothing.
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._variables: Json = {}
        self._with_variables = lru_cache(maxsize=64)(self._copy_with)
        self._told_of_system = False
        self.form = tools.ToolForm()
        try:
            if _ANSWER not in self.render([_USER, _ASSISTANT]):
                raise BadConversation("does not appear in what the template prints")
        except BadConversation as error:
            raise UserError(
                f"data.chat_template: a plain question with its answer {error}.\n{HOW_TO_GIVE}"
            ) from error
        self.form = tools.find_form(self._trial_of_form)

    def mentions(self, word: str) -> bool:
        return word in self._words

    def _copy_with(self, variables: str) -> ChatTemplate:
        other = copy.copy(self)
        other._variables = json.loads(variables)
        ours = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        if reserved := (ours - {"documents"}) & other._variables.keys():
            raise BadConversation(
                f"has `{min(reserved)}` in `chat_template_kwargs`, which is no template variable"
            )
        for found_by_trial in ("prompt_only", "header", "endings", "call_endings"):
            vars(other).pop(found_by_trial, None)
        return other

    def given(self, variables: Json | None) -> ChatTemplate:
        """Returns this template with a record's own variables, which may change how turns open and
        end.
        """
        return self._with_variables(json.dumps(variables, default=str)) if variables else self

    def render(
        self, messages: list[Json], offered: list[Json] | None = None, *, prompt: bool = False
    ) -> str:
        """Returns the text; with `prompt`, up to where the assistant would begin its next turn."""
        name = "tool_use" if offered and "tool_use" in self._sources else "default"
        try:
            with time_limit(SECONDS + len(messages) / 100):
                return self._tokenizer.apply_chat_template(
                    list(map(self.form.turn, messages)),
                    tools=self.form.schemas(offered),
                    chat_template=self._sources[name],
                    add_generation_prompt=prompt,
                    tokenize=False,
                    **self._variables,
                )
        except TemplateLoops:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadConversation(f"is refused by the chat template ({error!s:.200})") from error

    def trial(
        self, messages: list[Json], offered: list[Json] | None = None, *, prompt: bool = False
    ) -> str:
        """Renders a conversation, and gives no text if the template fails."""
        try:
            return self.render(messages, offered, prompt=prompt)
        except BadConversation:
            return ""

    def _trial_of_form(self, form: tools.ToolForm, answer: Json) -> str:
        other = copy.copy(self)
        other.form = form
        return other.trial([_USER, answer], tools.TRIAL_TOOLS)

    def _after(self, text: str, messages: list[Json]) -> str:
        return self.trial(messages).partition(text)[2]

    @cached_property
    def prompt_only(self) -> str:
        """Returns the end of the generation prompt that an earlier turn lacks, such as
        `<think>\\n`.
        """
        lead = self.render([_USER], prompt=True).rpartition(_QUESTION)[2]
        between = self._after(_QUESTION, [_USER, _ASSISTANT, _USER, _ASSISTANT])
        between, found, _ = between.partition(_ANSWER)
        if found and lead.startswith(between) and lead != between:
            return lead.removeprefix(between)
        return reasoning[0] if (reasoning := _OPENS_REASONING.search(lead)) else ""

    @cached_property
    def header(self) -> str:
        """Returns what opens the assistant's turn, or "" where the end of the user's turn does
        that.
        """
        plain, prompt = self.render([_USER]), self.render([_USER], prompt=True)
        return prompt.removeprefix(plain).removesuffix(self.prompt_only)

    @cached_property
    def _openers(self) -> set[str]:
        """Returns the tokens that begin a turn.

        Cohere's templates print them after the last turn too.
        """
        text = self.render([_USER, _ASSISTANT])
        text = text.lstrip().removeprefix(self._tokenizer.bos_token or "").lstrip()
        return {
            token[0]
            for token in self._added.finditer(text)
            if not token.start() or text[token.end() :].lstrip().startswith((_QUESTION, _ANSWER))
        } - {self._tokenizer.eos_token}

    def _closing(self, rest: str) -> str:
        """Returns what follows a turn, through the last token before another turn opens."""
        tokens = list(self._added.finditer(rest))
        closers = tokens[:1] + list(takewhile(lambda one: one[0] not in self._openers, tokens[1:]))
        return rest[: closers[-1].end()] if closers else rest.rstrip() or rest

    @cached_property
    def endings(self) -> list[str]:
        """Returns what may follow an answer's text, through its end-of-turn token."""
        last = self._closing(self._after(_ANSWER, [_USER, _ASSISTANT]))
        between = self._after(_ANSWER, [_USER, _ASSISTANT, _USER]).partition(_QUESTION)[0]
        if between.startswith(last) or not self._added.match(between.lstrip()):
            return [last] if last else []
        # An answer in the middle may end with another token than the last one does, as in gpt-oss.
        # What the last one only adds, as Phi-3 adds EOS, comes after generation has stopped.
        middle = self._closing(between)
        return [middle] if last.startswith(middle) else [last, middle]

    def end_token(self, ending: str) -> str:
        return next(reversed(self._added.findall(ending)), ending.strip())

    @cached_property
    def call_endings(self) -> list[str]:
        """Returns the tokens that may end a turn of tool calls, first the one a trial shows."""
        turns = [_USER, tools.trial_call()]
        text = self.trial(turns, tools.TRIAL_TOOLS) or self.trial(turns)
        if tools.CALLED not in text:
            return []
        rest = re.split(f"{tools.CALLED}|{tools.ARGUMENT}", text)[-1]
        usual = [token for token in map(self.end_token, self.endings) if token]
        if any(token in rest for token in usual):
            return sorted(usual, key=lambda token: token not in rest)
        return self._added.findall(self._closing(rest))[-1:]

    def end_of_turn_ids(self) -> list[int]:
        """Returns the tokens at which generation should stop, or none if turns end in ordinary
        text.
        """
        tokens = dict.fromkeys([*map(self.end_token, self.endings[:1]), *self.call_endings[:1]])
        encoded = {t: self._tokenizer.encode(t, add_special_tokens=False) for t in tokens if t}
        unknown, spelled = self._tokenizer.unk_token_id, self._tokenizer.unk_token
        return [
            ids[0]
            for token, ids in encoded.items()
            if len(ids) == 1 and (ids[0] != unknown or token == spelled)
        ]

    def token_ids(self) -> list[int]:
        """Returns the added tokens that its text names, or that it puts together in a trial."""
        call = [_USER, tools.trial_call(), _RESULT, _ASSISTANT]
        texts = [
            *self._sources.values(),
            self.trial([_SYSTEM, _USER, _ASSISTANT]),
            self.trial([_USER, _ASSISTANT, _USER, _ASSISTANT]),
            self.trial([_USER], prompt=True),
            self.trial(call, tools.TRIAL_TOOLS),
        ]
        ids = self._tokenizer.get_added_vocab()
        return sorted({ids[token] for text in texts for token in self._added.findall(text)})

    @cached_property
    def _takes_system(self) -> bool:
        return _SYSTEM["content"] in self.trial([_SYSTEM, _USER, _ASSISTANT])

    def place_system(self, conversation: Conversation) -> Conversation:
        """For a template with no system turn, that text opens the first user turn instead."""
        roles = [message["role"] for message in conversation.messages[:2]]
        if roles != ["system", "user"] or self._takes_system:
            return conversation
        if not self._told_of_system:
            self._told_of_system = True
            logger.info(
                "The chat template has no system turn, so that text opens the first user turn."
            )
        system, user, *rest = conversation.messages
        content = "\n\n".join(filter(None, (system["content"], user["content"])))
        messages = [{**user, "content": content}, *rest]
        marks = {max(number - 1, 0): mark for number, mark in conversation.marks.items()}
        return replace(
            conversation, messages=messages, trained=conversation.trained[1:], marks=marks
        )


def stop_token_ids(tokenizer: Any) -> list[int]:
    """Returns the tokens at which generation should stop under the tokenizer's template."""
    source = tokenizer.chat_template
    return ChatTemplate(tokenizer, source).end_of_turn_ids() if source else []


def template_token_ids(tokenizer: Any, template: str | None = None) -> list[int]:
    """Returns the added tokens that the template may print. `template` is `data.chat_template`."""
    source = read_template(template) if template else tokenizer.chat_template
    return ChatTemplate(tokenizer, source).token_ids() if source else []
