"""Chooses the reader for a file's format.

Text formats give entries; token formats say where their ids lie.
"""

from __future__ import annotations

from fsdp_trainer.data.files import is_remote, open_bytes, retrying, suffix
from fsdp_trainer.data.formats.arrow import has_token_column
from fsdp_trainer.data.formats.base import ARROW_SUFFIXES, Columns, Reader
from fsdp_trainer.data.formats.builtin import BUILT_IN
from fsdp_trainer.data.formats.json_records import JsonReader
from fsdp_trainer.data.formats.plain import PlainReader
from fsdp_trainer.data.formats.tables import ArrowReader, CsvReader, ParquetReader
from fsdp_trainer.data.formats.token_headers import TOKEN_SUFFIXES

_READERS: dict[str, type[Reader]] = {
    ".txt": PlainReader,
    ".jsonl": JsonReader,
    ".ndjson": JsonReader,
    ".json": JsonReader,
    ".csv": CsvReader,
    ".tsv": CsvReader,
    ".parquet": ParquetReader,
    ".arrow": ArrowReader,
    ".feather": ArrowReader,
}


def holds_tokens(path: str) -> bool:
    if suffix(path) in ARROW_SUFFIXES and not is_remote(path):
        return has_token_column(path)
    return suffix(path) in TOKEN_SUFFIXES


def _unnamed(path: str) -> type[Reader]:
    """Records in a file with no known suffix must not be trained on as running text."""
    with open_bytes(path) as file:
        head = file.read(8).removeprefix(b"\xef\xbb\xbf")
    if head.startswith(b"PAR1"):
        return ParquetReader
    if head.startswith((b"ARROW1", b"FEA1")):
        return ArrowReader
    return JsonReader if head.startswith(b'{"') else PlainReader


def open_reader(path: str, columns: Columns) -> Reader:
    if path in BUILT_IN:
        return BUILT_IN[path]()
    return (_READERS.get(suffix(path)) or retrying(path, _unnamed, path))(path, columns)
