"""Reads tokenised `save_to_disk` data sets. Arrow only says where the columns lie in the file."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pyarrow as pa

from fsdp_trainer.data.files import retrying
from fsdp_trainer.data.formats.token_headers import Bits, Column, TokenShard
from fsdp_trainer.errors import UserError

_MASKS = (
    *("attention_mask", "completion_mask", "assistant_mask", "assistant_masks"),
    *("assistant_tokens_mask", "loss_mask", "loss_masks", "label_mask", "labels_mask"),
)
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def record_batches(source: Any) -> tuple[Any, Any]:
    """Returns the schema and the batches, of Arrow's two file formats or Feather's first."""
    mark = source.read(6)
    source.seek(0)
    if mark.startswith(b"FEA1"):
        from pyarrow import feather

        table = feather.read_table(source)
        return table.schema, table.to_batches()
    if mark != b"ARROW1":
        reader = pa.ipc.open_stream(source)
        return reader.schema, reader
    reader = pa.ipc.open_file(source)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def has_token_column(path: str) -> bool:
    def look() -> bool:
        with pa.memory_map(path) as source:
            return "input_ids" in record_batches(source)[0].names

    return retrying(path, look)


def _locate(path: str, whole: Any, array: Any) -> Column:
    dtype = np.dtype(array.type.to_pandas_dtype())
    offset = array.buffers()[1].address - whole.address + array.offset * dtype.itemsize
    if not 0 <= offset < whole.size:
        raise UserError(f"{path}: is compressed. Write the data set with save_to_disk.")
    return Column(path, offset, dtype, len(array))


def _locate_mask(path: str, whole: Any, name: str, array: Any) -> Column | Bits:
    if pa.types.is_boolean(array.type):
        bits = array.buffers()[1]
        packed = pa.Array.from_buffers(pa.uint8(), bits.size, [None, bits])
        return Bits(_locate(path, whole, packed), array.offset)
    if pa.types.is_floating(array.type) and not np.isin(array.to_numpy(), (0, 1)).all():
        raise UserError(f"{path}: {name} holds weights. Tokens are not weighted: use 0 and 1.")
    return _locate(path, whole, array)


def _require_understood(path: str, batch: Any) -> None:
    """Refuses unknown columns that may say which tokens to train on, or not to imitate a row."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        verdict = name in ("label", "kto_tag") and pa.types.is_boolean(column.type)
        if name.startswith(("chosen", "rejected")) or (verdict and column.false_count):
            raise UserError(
                f"{path}: `{name}` marks preference records, which are not to be imitated.\n"
                "Keep only the rows to learn from, and remove that column."
            )
        marks = isinstance(column.type, _LISTS) and re.search("mask|weight", name)
        known = name in (*_MASKS, "special_tokens_mask")
        if (marks and not known) or name in ("prompt_len", "prompt_length"):
            raise UserError(
                f"{path}: `{name}` may say which tokens to train on, and is not read.\n"
                "Give a `loss_mask` with 1 for each of those in its place, or remove it."
            )


def _shard(path: str, whole: Any, batch: Any) -> TokenShard | None:
    rows = batch.column("input_ids")
    values = {}
    for name in ("input_ids", "labels", *_MASKS):
        if name not in batch.schema.names:
            continue
        column = batch.column(name)
        item = column.type.value_type if isinstance(column.type, _LISTS) else pa.null()
        flags = name in _MASKS and (pa.types.is_boolean(item) or pa.types.is_floating(item))
        if not (flags or pa.types.is_integer(item)):
            raise UserError(f"{path}: {name} is {column.type}. Make it lists of integers.")
        values[name] = column.flatten()
        if column.null_count or values[name].null_count:
            raise UserError(f"{path}: {name} holds nulls. Filter those rows out.")
        if not np.array_equal(column.value_lengths(), rows.value_lengths()):
            raise UserError(f"{path}: {name} must be as long as input_ids in every row.")
    if not len(values["input_ids"]):
        return None
    marks = tuple(_locate_mask(path, whole, n, values.pop(n)) for n in _MASKS if n in values)
    found = {name: _locate(path, whole, array) for name, array in values.items()}
    fixed = isinstance(rows.type, pa.FixedSizeListType)
    starts = rows.type.list_size if fixed else _locate(path, whole, rows.offsets)
    return TokenShard(found["input_ids"], found.get("labels"), marks, starts)


def read_shards(path: str) -> list[TokenShard]:
    """Returns a shard for each record batch.

    The map is closed again, so that no page stays resident.
    """
    with pa.memory_map(path) as source:
        whole = source.read_buffer()
        source.seek(0)
        schema, batches = record_batches(source)
        if "input_ids" not in schema.names:
            raise UserError(f"{path}: has no input_ids column, unlike the files before it.")
        shards = []
        for batch in batches:
            _require_understood(path, batch)
            if shard := _shard(path, whole, batch):
                shards.append(shard)
        return shards
