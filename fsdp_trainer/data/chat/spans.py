"""Finds which characters of a rendered conversation are the assistant's.

A turn begins where the template's generation prompt would leave the model, and runs through its
end-of-turn token. Rendering ever longer prefixes does not find those places, because templates
rewrite earlier turns; nor does searching for the text, which they trim and users quote. So a
marker is put into every message, and the conversation is rendered again. If that gives the same
text apart from the markers, they show where each message went.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from fsdp_trainer.contracts import Json
from fsdp_trainer.data.chat.records import BadConversation, Conversation
from fsdp_trainer.data.chat.template import ChatTemplate

# Letters and digits alone, which no filter escapes or trims. Part 0 is a message's content, and
# the others are its tool calls.
_MARKER = "Zq7m{message}p{part}qZ"
_MARKERS = re.compile(_MARKER.format(message=r"(\d+)", part=r"(\d+)"))
OTHER_TEMPLATE = "Give a data.chat_template that has a place for this"

Place = Callable[[Json], int]


def _unclear(cause: str) -> BadConversation:
    return BadConversation(
        f"{cause}, so the assistant's tokens cannot be told from the others",
        "Change the record or data.chat_template",
    )


def _before_trailing_space(message: Json) -> int:
    return len(message["content"].rstrip())


def _clear_of_the_ends(message: Json) -> int:
    """Serves a template that looks at how a question ends, or trims the inside of an answer."""
    length = len(message["content"])
    return length if message["role"] == "assistant" else length // 2


def _with_markers(message: Json, number: int, place: Place) -> Json:
    marked, content, at = dict(message), message["content"], place(message)
    if content.strip() or (message["role"] != "system" and "tool_calls" not in message):
        marked["content"] = content[:at] + _MARKER.format(message=number, part=0) + content[at:]
    if "tool_calls" in message:
        marked["tool_calls"] = []
        for part, call in enumerate(message["tool_calls"], 1):
            name = call["function"]["name"] + _MARKER.format(message=number, part=part)
            marked["tool_calls"].append({**call, "function": {**call["function"], "name": name}})
    return marked


@dataclass(frozen=True)
class Rendering:
    """Holds a conversation's text, and where its messages are in it."""

    template: ChatTemplate
    conversation: Conversation
    text: str
    marked: list[Json]
    places: list[dict[int, int]]  # For each message, the offset in `text` of each part's marker.

    def _after_marker(self, number: int) -> str:
        """Returns the end of a message's content, which is white space in an answer."""
        return _MARKERS.split(self.marked[number]["content"])[-1]

    def _start(self, number: int, known: dict[tuple[str, str], str]) -> int:
        """`known` holds the leads found so far, which spares a long conversation most renders."""
        before = next((n for n in reversed(range(number)) if self.places[n]), None)
        if before is None:
            return self._opening(number)
        part, at = max(self.places[before].items(), key=lambda item: item[1])
        key = (self.marked[before]["role"], self._after_marker(before))
        if part or key not in known or not self.text.startswith(known[key], at):
            prompt = self.template.render(
                self.marked[:number], self.conversation.tools, prompt=True
            )
            _, found, lead = prompt.partition(_MARKER.format(message=before, part=part))
            lead = _MARKERS.sub("", lead)
            if not self.text.startswith(lead, at):
                # A prompt may open a reasoning block, which earlier turns do not have.
                lead = lead.removesuffix(self.template.prompt_only)
            if not found or not self.text.startswith(lead, at):
                raise _unclear(f"has message {number + 1} begin unlike the generation prompt")
            if part or self.template.prompt_only or before != number - 1:
                return at + len(lead)
            known[key] = lead
        return at + len(known[key])

    def _opening(self, number: int) -> int:
        """Returns the start of a turn that no message precedes."""
        header = self.template.header
        at = self.text.find(header, 0, min(self.places[number].values())) if header else -1
        if at < 0:
            raise _unclear("opens with the assistant's turn")
        return at + len(header)

    def _stop(self, number: int) -> int:
        part, at = max(self.places[number].items(), key=lambda item: item[1])
        if part:
            tokens = re.compile("|".join(map(re.escape, self.template.call_endings)) or "(?!)")
            quoted = tokens.search(repr(self.marked[number]["tool_calls"]))
            if not quoted and (found := tokens.search(self.text, at)):
                return found.end()
        else:
            for space in (self._after_marker(number), ""):
                for ending in self.template.endings:
                    if self.text.startswith(space + ending, at):
                        return at + len(space + ending)
        raise _unclear(f"has no clear end-of-turn token in message {number + 1}")

    @cached_property
    def _markers(self) -> list[tuple[int, int]]:
        """Finds the offset and the message of each marker, in the order of the text."""
        return sorted((at, n) for n, parts in enumerate(self.places) for at in parts.values())

    def printed(self, number: int) -> str:
        """Returns the text from the end of the message before it to its own last marker."""
        own = self.places[number].values()
        before = bisect_left(self._markers, (min(own), number))
        return self.text[self._markers[before - 1][0] if before else 0 : max(own)]

    def spans(self, numbers: Iterable[int]) -> list[tuple[int, int]]:
        """Returns the start and stop in `text` of each of these turns of the assistant."""
        spans = []
        known: dict[tuple[str, str], str] = {}
        offsets = [at for at, _ in self._markers]
        for number in numbers:
            start, stop = self._start(number, known), self._stop(number)
            inside = self._markers[bisect_right(offsets, start) : bisect_left(offsets, stop)]
            if start > min(self.places[number].values()) or any(n != number for _, n in inside):
                raise _unclear(f"has message {number + 1} joined to another")
            spans.append((start, stop))
        return spans


def _require_all(marked: list[Json], places: list[dict[int, int]]) -> None:
    """No call and no whole message may be missing. `omissions` looks for what is lost within."""
    for number, (message, found) in enumerate(zip(marked, places, strict=True), 1):
        if any(part not in found for part in range(1, len(message.get("tool_calls", ())) + 1)):
            raise BadConversation(
                f"has tool calls in message {number}, which the template omits", OTHER_TEMPLATE
            )
        if not found and _MARKERS.search(message["content"]):
            role = message["role"]
            raise BadConversation(
                f"has a {role} turn, message {number}, which the template omits", OTHER_TEMPLATE
            )


def render(template: ChatTemplate, conversation: Conversation) -> Rendering:
    messages, tools = conversation.messages, conversation.tools
    text = template.render(messages, tools)
    for place in (_before_trailing_space, _clear_of_the_ends):
        marked = [_with_markers(message, n, place) for n, message in enumerate(messages)]
        with_markers = template.render(marked, tools)
        if _MARKERS.sub("", with_markers) != text:
            continue
        places: list[dict[int, int]] = [{} for _ in messages]
        removed = 0
        for marker in _MARKERS.finditer(with_markers):
            # Some templates repeat a function's name in the tool's turn. The first is the call.
            places[int(marker[1])].setdefault(int(marker[2]), marker.start() - removed)
            removed += len(marker[0])
        _require_all(marked, places)
        return Rendering(template, conversation, text, marked, places)
    raise _unclear("is rewritten by the chat template according to its words")
