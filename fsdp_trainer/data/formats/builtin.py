"""Serves data that is in memory: `pydoc`, the English that ships with Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from fsdp_trainer.data.chat.pydoc import conversations, pairs
from fsdp_trainer.data.formats.base import Entry, MemoryReader
from fsdp_trainer.data.formats.dataset import DATASET, given

PYDOC, PYDOC_CHAT, PYDOC_PAIRS = "pydoc", "pydoc-chat", "pydoc-pairs"
_PIECE = 1000


class ListReader(MemoryReader):
    def __init__(self, name: str, entries: Sequence[Entry]) -> None:
        super().__init__(name, list)
        self.entries = entries

    @classmethod
    def of(cls, name: str, records: Sequence[Any]) -> ListReader:
        return cls(name, [Entry(record, row, row + 1) for row, record in enumerate(records)])

    def read(self, segment: int, offset: int) -> Iterator[Entry]:
        return iter(self.entries[offset:])

    def progress(self, segment: int, after: int) -> float:
        return after / len(self.entries)

    def content(self) -> bytes:
        """Returns the bytes for the digest. Stored runs have one of exactly this spelling."""
        form = "Record(text={0.value!r}, after={0.after}, ends={0.ends})"
        return f"[{', '.join(map(form.format, self.entries))}]".encode()


@cache
def pydoc_pieces() -> list[Entry]:
    """Returns Python's language reference, in pieces small enough for a held-out share to be
    typical.

    Many topics are also sections of larger ones. Each paragraph is kept once, or the held-out
    part would have been trained on.
    """
    from pydoc_data.topics import topics

    pieces: list[Entry] = []
    seen = set()
    for name in sorted(topics, key=lambda name: (-len(topics[name]), name)):
        texts = [""]
        for paragraph in topics[name].strip().split("\n\n"):
            if (words := " ".join(paragraph.split())) not in seen:
                seen.add(words)
                if len(texts[-1]) >= _PIECE:
                    texts.append("")
                texts[-1] += paragraph + "\n\n"
        if len(texts) > 1 or len(texts[0]) > 200:  # Less is a heading whose text was all seen.
            for index, text in enumerate(texts, 1):
                row = len(pieces)
                pieces.append(Entry(text, row, row + 1, index == 1, index == len(texts)))
    return pieces


# Names that `data.train` takes in place of a path.
BUILT_IN: dict[str, Callable[[], MemoryReader]] = {
    DATASET: given,
    PYDOC: lambda: ListReader(PYDOC, pydoc_pieces()),
    PYDOC_CHAT: lambda: ListReader.of(PYDOC_CHAT, conversations()),
    PYDOC_PAIRS: lambda: ListReader.of(PYDOC_PAIRS, pairs()),
}
