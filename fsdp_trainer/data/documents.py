"""Turns entries into documents, in an order that can be entered again from a few integers.

    segments, permuted -> windows of documents, permuted -> chunks

A resume reads one window again, wherever in the corpus that is.
"""

from __future__ import annotations

import hashlib
import logging
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from itertools import accumulate, islice
from typing import Any, NamedTuple, Protocol

from fsdp_trainer.data import files
from fsdp_trainer.data.account import Tally
from fsdp_trainer.data.fields import MissingField
from fsdp_trainer.data.formats.base import BadRecord, Entry, MemoryReader, Reader
from fsdp_trainer.data.formats.plain import cut_point
from fsdp_trainer.data.permutation import Permutation
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

# Cursors count in these, so a change needs a new cursor and manifest version.
WINDOW = 8 << 20
CHUNK = 1 << 18
_OVERHEAD = 64  # A record's cost in characters, so that a window of tiny ones stays small.
_GOLDEN = (math.sqrt(5) - 1) / 2
_LEAST_TAIL = 1 / 32  # Shorter held-out scraps of running text would have no context.

SAMPLE = 1 << 20
SURVEY = 16 << 20
_SURVEYED_SEGMENTS = 256
_LOOKED_AT = 1000  # Records that must all lack the field, for its name to count as wrong.
_LOCATED_BY_LINE = 20  # Counting lines reads the file again, so later ones go by offset.


class Parser(Protocol):
    """Takes the content of a document from a record: its text, or its conversation."""

    def columns(self, names: Sequence[str]) -> list[str]: ...

    def parse(self, value: Any) -> Any:
        """Returns None for an empty record, and raises BadRecord for one that cannot be used."""

    def size(self, content: Any) -> int:
        """Returns the content's size in characters."""


class Place(NamedTuple):
    segment: int = 0  # In the order of reading.
    offset: int = 0
    records: int = 0  # Documents that came before in this segment.
    bad: int = 0  # Records that were skipped before in this epoch.


class Document(NamedTuple):
    """Holds a document, or a piece of a long one."""

    content: Any
    begins: bool
    ends: bool
    after: Place
    reader: Reader
    start: int
    # The records that were passed over to reach it, by the fields of a `Tally`.
    passed: Mapping[str, int] | None = None

    def where(self) -> str:
        return self.reader.where(self.start)


class Position(NamedTuple):
    """Locates a chunk: its window's number and Place, and its number in the window."""

    window: int = 0
    segment: int = 0
    offset: int = 0
    records: int = 0
    chunk: int = 0
    token: int = 0
    bad: int = 0


class Chunk(NamedTuple):
    position: Position
    documents: list[Document]
    bad: int  # Records skipped in this epoch, up to the end of the chunk's window.

    @property
    def place(self) -> tuple[int, int]:
        return self.position.window, self.position.chunk

    def tally(self) -> Tally:
        """Counts its records, with those that were passed over between them."""
        counts = Counter(records=sum(document.ends for document in self.documents))
        for document in self.documents:
            if document.passed:
                counts.update(document.passed)
        return Tally(**counts)


class Survey(NamedTuple):
    tally: Tally
    contents: list[Any]  # Of the records that are not left out.
    whole: bool  # Whether that is all of the corpus.

    def thinned(self, size: Callable[[Any], int]) -> Survey:
        """Returns a random part that is quick to tokenise."""
        order, budget = Permutation(len(self.contents), "survey"), 4 * SAMPLE
        contents: list[Any] = []
        while len(contents) < min(len(self.contents), _LOOKED_AT) and budget > 0:
            contents.append(self.contents[order[len(contents)]])
            budget -= min(size(contents[-1]), SAMPLE // 16)  # One huge record is no sample.
        if len(contents) == len(self.contents):
            return self
        share = len(contents) / len(self.contents)
        return Survey(Tally(*(round(n * share) for n in astuple(self.tally))), contents, False)


def entries(reader: Reader, segment: int = 0, offset: int = 0) -> Iterator[Entry]:
    """Yields a segment's entries. After a failed read, it goes on from the last that it gave."""
    reading: Iterator[Entry] | None = None

    def following() -> Entry | None:
        nonlocal reading
        try:
            reading = reading or iter(reader.read(segment, offset))
            return next(reading, None)
        except Exception:
            reading = None
            raise

    while (entry := files.retrying(reader.path, following)) is not None:
        offset = entry.after
        yield entry


def _chosen(segment: int, record: int, share: float) -> bool:
    """Chooses evenly spaced records, from the corpus's first on.

    Segments begin at different phases.
    """
    phase = segment * _GOLDEN % 1
    return math.ceil((record + 1) * share - phase) > math.ceil(record * share - phase)


class Corpus:
    """Reads documents from files.

    With a `holdout` share, it is that share if `held`, else the rest.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        parser: Parser,
        holdout: float = 0,
        held: bool = False,
        bad_records: int = 0,
    ) -> None:
        self._readers, self.parser = readers, parser
        self.paths = [reader.path for reader in readers]
        self._starts = [0, *accumulate(files.retrying(one.path, one.segments) for one in readers)]
        self.segments = self._starts[-1]
        self._holdout, self._held, self._bad_records = holdout, held, bad_records
        self._has_field: dict[str, bool] = {}
        self._reported: set[object] = set()

    def digest(self) -> str:
        paths = [one.path for one in self._readers if not isinstance(one, MemoryReader)]
        listed = b"".join(one.content() for one in self._readers if isinstance(one, MemoryReader))
        return hashlib.sha256(files.digest(paths).encode() + listed).hexdigest()[:16]

    def skip(self, document: Document, error: BadRecord, count: int) -> None:
        """Reports the epoch's `count`th bad record, or stops if that is one too many."""
        reader, start = document.reader, document.start
        if count > self._bad_records:
            place = files.retrying(reader.path, reader.where, start, error.lines_down)
            usual = Counter(map(files.suffix, self.paths))
            usual[files.suffix(reader.path)] -= 1
            remedy, commonest = f"{error.remedy}.", usual.most_common()[0][0]
            if len(self.paths) > 1:
                remedy += f" If this file is not data, give a glob such as *{commonest}."
            raise UserError(
                f"{place}: {error.cause}.\n{remedy} To skip such records instead, set "
                f"data.bad_records (--bad-records) to {count} or more, which a resume allows."
            )
        if (key := (reader.path, start, error.lines_down)) not in self._reported:
            self._reported.add(key)
            place = f"{reader.path}, offset {start}"
            if len(self._reported) <= _LOCATED_BY_LINE:
                place = files.retrying(reader.path, reader.where, start, error.lines_down)
            limit = self._bad_records
            logger.warning(
                "Skipping bad record %d of %d: %s: %s.", count, limit, place, error.cause
            )

    def _is_field_in(self, reader: Reader) -> bool:
        for entry in islice(entries(reader), _LOOKED_AT):
            with suppress(BadRecord):
                if isinstance(entry.value, dict) and self.parser.parse(entry.value) is not None:
                    return True
        return False

    def _content(self, reader: Reader, entry: Entry, passed: Counter[str]) -> Any:
        """Returns None for a record that is left out, and counts it in `passed`."""
        if isinstance(entry.value, BadRecord):
            raise entry.value
        try:
            content = None if entry.value is None else self.parser.parse(entry.value)
        except MissingField as error:
            if reader.path not in self._has_field:
                self._has_field[reader.path] = found = self._is_field_in(reader)
                if found:
                    place = files.retrying(reader.path, reader.where, entry.start)
                    logger.info("%s: %s. Such records are left out.", place, error.cause)
            if not self._has_field[reader.path]:
                raise
            passed.update(records=1, no_text=1)
            return None
        if content is None and reader.running_text:
            return entry.value or None  # White space is part of running text.
        if content is None:
            passed.update(records=1, empty=1)
        return content

    def _our_side(self, document: Document, segment: int, index: int) -> Document | None:
        """Returns the document's part on this side of the holdout.

        Running text gives up the tails of pieces, as it may have few.
        """
        share, text = self._holdout, document.content
        one_of_many = document.ends and index == 0 and share * len(self._readers) >= 5
        tail = max(share, _LEAST_TAIL) if document.reader.running_text and not one_of_many else 1
        chosen = _chosen(segment, index, share / tail)
        if tail == 1 or not chosen:
            return document if chosen == self._held else None
        cut = cut_point(text, int(len(text) * (1 - tail)), lookback=16)
        part = text[cut:] if self._held else text[:cut]
        begins = document.begins and not (self._held and cut)
        return document._replace(content=part, begins=begins) if part else None

    def _segment(self, segment: int) -> tuple[Reader, int]:
        number = bisect_right(self._starts, segment) - 1
        return self._readers[number], segment - self._starts[number]

    def documents(self, start: Place, order: Permutation | None = None) -> Iterator[Document]:
        """Yields one behind the reading, so that the last can count the bad records after it."""
        bad, waiting = start.bad, None
        passed: Counter[str] = Counter()
        for turn in range(start.segment, self.segments):
            segment = turn if order is None else order[turn]
            reader, within = self._segment(segment)
            offset, index = start[1:3] if turn == start.segment else (0, 0)
            for entry in entries(reader, within, offset):
                after = Place(turn, entry.after, index + 1, bad)
                document = Document(None, entry.begins, entry.ends, after, reader, entry.start)
                try:
                    if (content := self._content(reader, entry, passed)) is None:
                        continue
                except BadRecord as error:
                    bad += 1
                    self.skip(document, error, bad)
                    continue
                document = document._replace(content=content)
                ours = self._our_side(document, segment, index) if self._holdout else document
                index += 1
                if ours is None:
                    passed["records"] += entry.ends
                    continue
                if waiting is not None:
                    yield waiting
                waiting = ours
                if passed:
                    waiting, passed = ours._replace(passed=passed), Counter()
        if waiting is not None:
            passed.update(waiting.passed)
            yield waiting._replace(after=waiting.after._replace(bad=bad), passed=passed)

    def survey(self) -> Survey:
        """Samples records from all over the corpus, on both sides of the holdout."""
        remote = any(map(files.is_remote, self.paths))
        segments = files.spread(range(self.segments), 2 if remote else _SURVEYED_SEGMENTS)
        budget, whole = SAMPLE if remote else SURVEY, len(segments) == self.segments
        counts: Counter[str] = Counter()
        contents = []
        for turn, segment in enumerate(segments):
            reader, within = self._segment(segment)
            spared = budget - budget // (len(segments) - turn)  # For the segments after this.
            if reader.running_text:
                counts["records"] += not within
                continue
            for entry in entries(reader, within):
                if budget <= spared:
                    whole = False
                    break
                budget -= _OVERHEAD
                try:
                    if (content := self._content(reader, entry, counts)) is None:
                        continue
                except BadRecord as error:
                    # Bad records are counted as they are read, but a stray file need not wait.
                    if isinstance(error, MissingField) and not self._bad_records:
                        self.skip(
                            Document(None, True, True, Place(), reader, entry.start), error, 1
                        )
                    continue
                contents.append(content)
                counts["records"] += entry.ends
                budget -= self.parser.size(content)
        return Survey(Tally(**counts), contents, whole)

    def is_empty(self) -> bool:
        """This also finds a wrong column or encoding before the model is built."""
        return next(self.documents(Place()), None) is None

    def sample(self) -> tuple[list[Document], float]:
        """Returns the first documents, and roughly their share of the corpus."""
        documents = self.documents(Place())
        first = next(_groups(documents, self.parser.size, SAMPLE))
        if next(documents, None) is None:
            return first, 1.0
        reader, within = self._segment(first[-1].after.segment)
        done = min(
            1.0, files.retrying(reader.path, reader.progress, within, first[-1].after.offset)
        )
        if len(self._readers) == 1:
            return first, done
        number = self._readers.index(reader)
        before = _bytes_in(self.paths[:number]) + done * _bytes_in([reader.path])
        return first, min(1.0, before / _bytes_in(self.paths))


def _bytes_in(paths: Sequence[str]) -> float:
    sample = files.spread(paths, 8 if any(map(files.is_remote, paths)) else 4096)
    sizes = [files.retrying(path, files.stored_size, path) for path in sample]
    return sum(sizes) * len(paths) / max(len(sizes), 1)


def _groups(
    documents: Iterable[Document], size: Callable[[Any], int], characters: int
) -> Iterator[list[Document]]:
    group, total = [], 0
    for document in documents:
        group.append(document)
        total += size(document.content) + _OVERHEAD
        if total >= characters:
            yield group
            group, total = [], 0
    if group:
        yield group


def _bounded(documents: Iterable[Document]) -> Iterator[Document]:
    """A tokenizer needs about a hundred times a text's size, so long texts go in pieces."""
    for document in documents:
        text, start = document.content, 0
        while isinstance(text, str) and len(text) - start > 2 * CHUNK:
            stop = cut_point(text, start + CHUNK, min(CHUNK, 1024))
            yield document._replace(content=text[start:stop], ends=False)
            document, start = document._replace(begins=False, passed=None), stop
        yield document._replace(content=text[start:]) if start else document


def chunks(corpus: Corpus, start: Position, key: object = None) -> Iterator[Chunk]:
    """Yields the rest of one epoch, shuffled if there is a `key`."""
    place, size = Place(start.segment, start.offset, start.records, start.bad), corpus.parser.size
    order = None if key is None else Permutation(corpus.segments, "segments", key)
    windows = _groups(corpus.documents(place, order), size, CHUNK if key is None else WINDOW)
    for number, window in enumerate(windows, start.window):
        following = window[-1].after
        if key is not None:
            shuffle = Permutation(len(window), "window", key, number)
            window = [window[shuffle[index]] for index in range(len(window))]
        for index, documents in enumerate(_groups(_bounded(window), size, CHUNK)):
            if (number, index) >= (start.window, start.chunk):
                position = Position(number, *place[:3], index, 0, place.bad)
                yield Chunk(position, documents, following.bad)
        place = following
