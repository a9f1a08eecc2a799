"""Finds what a template would leave out of a conversation.

Nothing that a record says goes unnoticed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.chat.records import Arguments, BadConversation, Conversation
from fsdp_trainer.data.chat.spans import OTHER_TEMPLATE, Rendering
from fsdp_trainer.data.chat.template import ChatTemplate
from fsdp_trainer.data.chat.turns import TURN_REASONING

_TAGS = re.compile(r"<[^<>\s]{1,30}>|\[/?THINK\]")
_TOOLS_OF_A_TURN = ("tools", "functions", "function_calls")


def _omitted(what: str, otherwise: str) -> BadConversation:
    return BadConversation(
        f"has {what}, which the template omits", f"{OTHER_TEMPLATE}, or {otherwise}"
    )


def fitted(template: ChatTemplate, conversation: Conversation) -> Conversation:
    """Puts reasoning under the names that the template reads, and adds ids if it matches by id."""
    names = list(filter(template.mentions, TURN_REASONING))
    messages = [
        one | dict.fromkeys(names, one["reasoning_content"]) if "reasoning_content" in one else one
        for one in conversation.messages
    ]
    if template.mentions("tool_call_id"):
        messages = template.form.with_ids(messages)
    return replace(conversation, messages=messages)


def _shows_tools(rendering: Rendering, tools: list[Json]) -> bool:
    messages = rendering.conversation.messages
    names = [str(tool.get("function", {}).get("name", "")) for tool in tools]
    # Some data sets write the schemas into the system prompt, and list them as well.
    if set(names) <= set(re.findall(r"""["']name["']: *["']([^"']+)""", messages[0]["content"])):
        return True
    is_named = all(name in rendering.text for name in names)
    return is_named and rendering.template.trial(messages) != rendering.text


def require_context(rendering: Rendering) -> None:
    """Refuses a rendering that drops tools, arguments, or variables other than switches."""
    template, conversation = rendering.template, rendering.conversation
    messages, tools, variables = conversation.messages, conversation.tools, conversation.variables
    if tools and not _shows_tools(rendering, tools):
        raise _omitted("`tools`", "remove the field")
    for name, value in (variables or {}).items():
        is_switch = name == "reasoning_effort" or isinstance(value, int | float)
        if value and not is_switch and not template.mentions(name):
            raise _omitted(f"the template variable `{name}`", "remove it")
    for number, message in enumerate(messages, 1):
        for name in _TOOLS_OF_A_TURN:
            if not message.get(name):
                continue
            others = [{key: one[key] for key in one if key != name} for one in messages]
            if template.trial(others, tools) == rendering.text:
                raise _omitted(f"`{name}` in message {number}", "remove the field")
        calls = message.get("tool_calls", ())
        if not template.form.shows_arguments and any(one["function"]["arguments"] for one in calls):
            bare = [
                {**one, "function": {**one["function"], "arguments": Arguments()}} for one in calls
            ]
            others = [*messages[: number - 1], {**message, "tool_calls": bare}, *messages[number:]]
            if template.trial(others, tools) == rendering.text:
                raise _omitted(f"a call's arguments in message {number}", "remove the call")


def _in_order(said: Iterable[str], printed: str) -> bool:
    """Templates trim, escape and re-tag what they print, so only its words are looked for."""
    at = 0
    for text in said:
        if (found := printed.find(text.strip(), at)) >= 0:
            at = found + len(text.strip())
            continue
        for word in re.findall(r"\w+", _TAGS.sub(" ", text)):
            if (at := printed.find(word, at)) < 0:
                return False
            at += len(word)
    return True


def shortened(rendering: Rendering, numbers: Iterable[int]) -> list[int]:
    """Returns those of these answers that lose some of their reasoning or words."""
    lost = []
    for number in numbers:
        message = rendering.conversation.messages[number]
        said = (message.get("reasoning_content", ""), message["content"])
        is_dropped = message["content"].strip() and 0 not in rendering.places[number]
        if is_dropped or not _in_order(said, rendering.printed(number)):
            lost.append(number)
    return lost


def refusal_of(conversation: Conversation, number: int) -> BadConversation:
    message = conversation.messages[number]
    if "tool_calls" in message and "reasoning_content" not in message:
        return _omitted(
            f"words or reasoning beside the call in message {number + 1}", "remove them"
        )
    return _omitted(f"reasoning in the answer of message {number + 1}", "remove the reasoning")
