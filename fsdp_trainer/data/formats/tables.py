"""Reads records in columns: CSV as spreadsheets save it, Parquet and Arrow."""

from __future__ import annotations

import csv
import logging
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate, islice
from typing import Any, NamedTuple

import pyarrow as pa

from fsdp_trainer.data import files
from fsdp_trainer.data.formats.arrow import record_batches
from fsdp_trainer.data.formats.base import (
    LARGE,
    MAX_RECORD,
    NOT_UTF8,
    BadRecord,
    Entry,
    LineReader,
    Reader,
    undecodable,
)
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # Cannot occur in a line that was decoded.
_MOST_TITLES = 10
_QUOTE = 'Put text that holds a delimiter, a quote or a line end in "quotes", and double its own'


class _CsvHeader(NamedTuple):
    names: list[str]
    line: str
    delimiter: str
    after: int


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


class CsvReader(LineReader):
    """Reads CSV from the top, as one segment, since quoted line ends hide where a row begins."""

    @cached_property
    def _header(self) -> _CsvHeader | None:
        """Finds the first line that names a wanted column, which also shows the delimiter."""
        above: list[_CsvHeader] = []
        filled = (one for one in self.lines(0) if one[0].strip(_DELIMITERS + ' "\r\n'))
        for line, start, after in islice(filled, _MOST_TITLES):
            if line.strip().strip('"').lower().startswith("sep="):
                continue
            splits = [_CsvHeader(_cells(line, one), line, one, after) for one in _DELIMITERS]
            splits.sort(key=lambda split: -len(split.names))
            for split in splits:
                # Below a line as wide as itself, this is a row and not the header.
                widest = max((_filled(_cells(h.line, split.delimiter)) for h in above), default=0)
                if widest < max(_filled(split.names), 2) and (wanted := self.columns(split.names)):
                    if len(set(wanted)) < len(wanted):
                        raise UserError(f"{self.where(start)}: has more than one `{wanted[0]}`.")
                    if above:
                        logger.warning("%s: skipping the lines above its header.", self.path)
                    return split
            above.append(splits[0])
        return next((split for split in above if len(split.names) > 1), above[0] if above else None)

    def _value(self, row: list[str], names: list[str]) -> Any:
        if any(names[len(row) :]) or any(row[len(names) :]):
            return BadRecord(f"has {len(row)} fields, but the header has {len(names)}", _QUOTE)
        if undecodable("".join(row)) is not None:
            return BadRecord(*NOT_UTF8)
        return dict(zip(names, row, strict=False))

    def read(self, segment: int, offset: int) -> Iterator[Entry]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD + 1))
        if (header := self._header) is None:
            return
        start = after = offset or header.after

        def lines() -> Iterator[str]:
            nonlocal after
            length = 0
            for line, first, stop in self.lines(start):
                after, length = stop, len(line) + (0 if first == start else length)
                self.check_length(length, start)
                yield line.rstrip("\r\n") + "\n"

        # With one column, a comma in the text needs no quotes.
        delimiter = header.delimiter if len(header.names) > 1 else _NO_DELIMITER
        spaced = delimiter + " " in header.line
        while True:
            try:
                rows = csv.reader(
                    lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True
                )
                for row in rows:
                    if _filled(row) and row != header.names:
                        yield Entry(self._value(row, header.names), start, after)
                    start = after
                return
            except csv.Error:
                # An open quote swallows the rows below it, so only its own line is given up.
                _, _, after = next(self.lines(start))
                cause = "is not valid CSV: a quote is not closed where its field ends"
                yield Entry(BadRecord(cause, _QUOTE), start, after)
                start = after


def _entries(batch: Any, first: int, offset: int) -> Iterator[Entry]:
    """Yields the entries of a record batch whose first row is the file's row `first`."""
    for start in range(max(offset - first, 0), len(batch), 256):
        for row, value in enumerate(batch.slice(start, 256).to_pylist(), first + start):
            yield Entry(value, row, row + 1)


class ParquetReader(Reader):
    def segments(self) -> int:
        return max(_footer(self)[0].num_row_groups, 1) if self.local_size > LARGE else 1

    def progress(self, segment: int, after: int) -> float:
        return after / _footer(self)[1][-1]

    def read(self, segment: int, offset: int) -> Iterator[Entry]:
        import pyarrow.parquet as pq

        footer, starts = _footer(self)
        groups = range(footer.num_row_groups)
        with files.open_raw(self.path) as raw:
            file = pq.ParquetFile(raw, metadata=footer, buffer_size=1 << 20, pre_buffer=False)
            names = self.columns(file.schema_arrow.names) or None
            for group in groups[segment : segment + 1] if self.local_size > LARGE else groups:
                if starts[group + 1] <= offset:
                    continue
                first = starts[group]
                for batch in file.iter_batches(256, [group], names, use_threads=False):
                    yield from _entries(batch, first, offset)
                    first += len(batch)


@lru_cache(maxsize=8)
def _footer(reader: ParquetReader) -> tuple[Any, list[int]]:
    """Returns the footer and the first row of each row group.

    Footers are too large to keep for every file.
    """
    import pyarrow.parquet as pq

    with files.open_raw(reader.path) as raw:
        footer = pq.read_metadata(raw)
    sizes = (footer.row_group(group).num_rows for group in range(footer.num_row_groups))
    return footer, [0, *accumulate(sizes)]


class ArrowReader(Reader):
    def _batches(self) -> Iterator[Any]:
        # In a map, skipping a batch costs nothing.
        open_file = files.open_raw if files.is_remote(self.path) else pa.memory_map
        with open_file(self.path) as source:
            schema, batches = record_batches(source)
            names = self.columns(schema.names) or schema.names
            yield from (batch.select(names) for batch in batches)

    def progress(self, segment: int, after: int) -> float:
        return after / sum(map(len, self._batches()))

    def read(self, segment: int, offset: int) -> Iterator[Entry]:
        first = 0
        for batch in self._batches():
            yield from _entries(batch, first, offset)
            first += len(batch)
