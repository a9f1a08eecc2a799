"""Text in a column: CSV as spreadsheets save it, Parquet and Arrow."""

from __future__ import annotations

import csv
import logging
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

from fsdp_trainer.data.arrow_tokens import record_batches
from fsdp_trainer.data.files import is_remote, open_raw
from fsdp_trainer.data.text_file import (
    LARGE,
    MAX_RECORD,
    TOO_LONG,
    Record,
    TextFile,
    match_column,
    no_column,
)
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # Cannot occur in a line that was decoded.
_MOST_TITLES = 10
_QUOTE = 'Put text that holds a delimiter, a quote or a line end in "quotes", and double its own'


class _Header(NamedTuple):
    names: list[str]
    column: int
    delimiter: str
    spaced: bool
    after: int


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


class CsvText(TextFile):
    """One segment: with quoted line ends, only reading from the top tells where a row begins."""

    @cached_property
    def _header(self) -> _Header | None:
        first: tuple[int, list[str]] | None = None
        titles: list[dict[str, list[str]]] = []
        filled = (one for one in self.lines(0) if one[0].strip(_DELIMITERS + ' "\r\n'))
        for line, start, after in islice(filled, _MOST_TITLES):
            if line.strip().strip('"').lower().startswith("sep="):
                continue
            splits = {
                delimiter: next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                for delimiter in _DELIMITERS
            }
            for delimiter, names in sorted(splits.items(), key=lambda item: -len(item[1])):
                # A line as wide as this one was the header, and this is a row.
                if any(_filled(title[delimiter]) >= max(_filled(names), 2) for title in titles):
                    continue
                columns = match_column(tuple(names), self.column)
                if len(columns) > 1:
                    raise self.mistake(start, *no_column(names, self.column))
                if columns:
                    if titles:
                        logger.warning("%s: skipping the lines above its header.", self.path)
                    # With one column, a comma in the text needs no quotes.
                    delimiter = delimiter if len(names) > 1 else _NO_DELIMITER
                    return _Header(names, columns[0], delimiter, delimiter + " " in line, after)
            widest = max(splits.values(), key=len)
            if first is None or len(first[1]) == 1 < len(widest):
                first = start, widest
            titles.append(splits)
        if first is not None:
            raise self.mistake(first[0], *no_column(first[1], self.column))
        return None

    def read(self, segment: int, offset: int) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD + 1))
        if (header := self._header) is None:
            return
        start = after = offset or header.after
        length = 0

        def lines() -> Iterator[str]:
            nonlocal after, length
            for line, _, stop in self.lines(after):
                after, length = stop, length + len(line)
                if length > MAX_RECORD:
                    raise self.mistake(start, *TOO_LONG)
                yield line.rstrip("\r\n") + "\n"

        width = len(header.names)
        named = max(index for index, name in enumerate(header.names) if name) + 1
        try:
            for row in csv.reader(
                lines(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
            ):
                if _filled(row) and row != header.names:
                    if len(row) < named or any(row[width:]):
                        cause = f"has {len(row)} fields, but the header has {width}"
                        raise self.mistake(start, cause, _QUOTE)
                    yield Record(row[header.column], after)
                elif row:
                    yield Record("", after)
                start, length = after, 0
        except csv.Error as error:
            cause = "a quote is not closed where its field ends"
            raise self.mistake(start, f"is not valid CSV: {cause}", _QUOTE) from error


class _Columnar(TextFile):
    """Offsets count rows."""

    def _name(self, schema: Any) -> str:
        columns = match_column(tuple(schema.names), self.column)
        if len(columns) != 1:
            raise UserError("{}: {}.\n{}.".format(self.path, *no_column(schema.names, self.column)))
        return schema.names[columns[0]]

    def _records(self, column: Any, first: int, offset: int) -> Iterator[Record]:
        """Of a column whose first row is the file's row `first`."""
        for start in range(max(offset - first, 0), len(column), 256):
            for row, text in enumerate(column[start : start + 256].to_pylist(), first + start + 1):
                if not isinstance(text, str | None):
                    raise UserError(
                        f"{self.path}, row {row}: `{self.column}` holds {column.type}, not text.\n"
                        "Name another column in data.text_column (--text-column)."
                    )
                yield Record(text or "", row)


class ParquetText(_Columnar):
    def segments(self) -> int:
        return max(_footer(self)[0].num_row_groups, 1) if self.size > LARGE else 1

    def read(self, segment: int, offset: int) -> Iterator[Record]:
        import pyarrow.parquet as pq

        footer, starts = _footer(self)
        groups = range(footer.num_row_groups)
        with open_raw(self.path) as raw:
            file = pq.ParquetFile(raw, metadata=footer, buffer_size=1 << 20, pre_buffer=False)
            name = self._name(file.schema_arrow)
            for group in groups[segment : segment + 1] if self.size > LARGE else groups:
                if starts[group + 1] <= offset:
                    continue
                first = starts[group]
                for batch in file.iter_batches(256, [group], [name], use_threads=False):
                    yield from self._records(batch.column(0), first, offset)
                    first += len(batch)


@lru_cache(maxsize=8)
def _footer(file: ParquetText) -> tuple[Any, list[int]]:
    """And the first row of each row group. Footers are too large to keep for every file."""
    import pyarrow.parquet as pq

    with open_raw(file.path) as raw:
        footer = pq.read_metadata(raw)
    starts = [0]
    for group in range(footer.num_row_groups):
        starts.append(starts[-1] + footer.row_group(group).num_rows)
    return footer, starts


class ArrowText(_Columnar):
    def read(self, segment: int, offset: int) -> Iterator[Record]:
        import pyarrow as pa

        # In a map, skipping a batch costs nothing.
        with open_raw(self.path) if is_remote(self.path) else pa.memory_map(self.path) as source:
            schema, batches = record_batches(source)
            name, first = self._name(schema), 0
            for batch in batches:
                yield from self._records(batch.column(name), first, offset)
                first += len(batch)
