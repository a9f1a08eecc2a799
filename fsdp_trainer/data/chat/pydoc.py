"""Makes `pydoc-chat` and `pydoc-pairs`: questions about Python, answered from its docstrings."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import cycle

from fsdp_trainer.contracts import Json

_MODULES = """argparse ast base64 bisect builtins calendar cmath collections csv datetime decimal
    difflib fnmatch fractions functools glob gzip heapq html inspect io ipaddress itertools json
    math operator pathlib pprint queue random re shlex shutil statistics string struct tarfile
    tempfile textwrap threading time traceback unicodedata uuid zipfile"""
_QUESTIONS = ("What does `{}` do?", "Explain `{}` in Python.", "What is `{}` for?")
_SYSTEM = "You answer questions about Python's standard library, in the words of its manual."
_SHORTEST, _LONGEST = 30, 450  # Characters in an answer.
_SUMMARY = re.compile(r"[A-Z][^.()]{20,70}\.(?=\s|$)")
_POINTERS = (
    "See `help({})`.",
    "`help({})` says more.",
    "For details, run `help({})`.",
    "Try `help({})`.",
)
_PLEASANTRIES = (
    "I hope this helps!",
    "Let me know if you have any other questions.",
    "Feel free to ask if anything is unclear.",
    "Happy coding!",
    "Is there anything else I can help you with?",
)


def _public(owner: object, prefix: str) -> Iterator[tuple[str, object]]:
    for name in sorted(vars(owner)):
        if not name.startswith("_") and callable(value := getattr(owner, name, None)):
            yield prefix + name, value


def _documented() -> Iterator[tuple[str, object]]:
    """Finds only what a module defines or takes from its C half, not what a program has added to
    it.
    """
    for module in _MODULES.split():
        for name, value in _public(import_module(module), f"{module}.".removeprefix("builtins.")):
            if str(getattr(value, "__module__", "")).lstrip("_").split(".")[0] == module:
                yield name, value
                if inspect.isclass(value):
                    yield from _public(value, f"{name}.")


def _exchanges(name: str, value: object, question: str) -> list[tuple[str, str]]:
    answer = ""
    for paragraph in (inspect.getdoc(value) or "").split("\n\n"):
        if len(answer) + len(paragraph) > _LONGEST or ">>>" in paragraph:
            break
        answer += " ".join(paragraph.split()) + "\n\n"
    if len(answer) < _SHORTEST:
        return []
    exchanges = [(question.format(name), f"From Python's manual: {answer.strip()}")]
    try:
        signature = str(inspect.signature(value))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return exchanges
    # A default that prints as <object at 0x...> differs from one process to the next.
    if "<" not in signature and signature.count(",") > 1 and len(signature) < _LONGEST / 3:
        exchanges.append(("Which arguments does it take?", f"`{name}{signature}`"))
    return exchanges


@cache
def conversations() -> list[Json]:
    """Each docstring is used once, so that a held-out answer has not been trained on."""
    topics: dict[str, list[tuple[str, str]]] = {}
    for (name, value), question in zip(_documented(), cycle(_QUESTIONS)):
        if exchanges := _exchanges(name, value, question):
            topics.setdefault(exchanges[0][1], exchanges)
    records: list[Json] = []
    waiting = list(topics.values())
    for size in cycle((1, 2, 1, 3)):
        if not waiting:
            break
        messages = [{"role": "system", "content": _SYSTEM}] if len(records) % 5 == 4 else []
        for question, answer in (exchange for topic in waiting[:size] for exchange in topic):
            messages += [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
        records.append({"messages": messages})
        del waiting[:size]
    return records


@cache
def pairs() -> list[Json]:
    """Prefers an answer that says where to read on to one that ends with a pleasantry.

    Each question and each docstring is used once.
    """
    names: dict[str, str] = {}
    for name, value in _documented():
        if summary := _SUMMARY.match(" ".join((inspect.getdoc(value) or "").split())):
            names.setdefault(summary[0], name)
    wordings = zip(cycle(_QUESTIONS), cycle(_POINTERS), cycle(_PLEASANTRIES))
    return [
        {
            "system": "Be brief.",
            "prompt": question.format(name),
            "chosen": f"{summary} {pointer.format(name)}",
            "rejected": f"{summary} {pleasantry}",
        }
        for (summary, name), (question, pointer, pleasantry) in zip(
            names.items(), wordings, strict=False
        )
    ]
