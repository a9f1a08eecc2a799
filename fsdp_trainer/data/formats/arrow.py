"""Tokenised `save_to_disk` data sets. Arrow only says where the columns lie in the file."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from fsdp_trainer.data.files import retrying
from fsdp_trainer.data.formats.token_headers import Column, TokenShard
from fsdp_trainer.errors import UserError


def record_batches(source: Any) -> tuple[Any, Any]:
    """The schema and the batches, of either of Arrow's two file formats."""
    indexed = source.read(6) == b"ARROW1"
    source.seek(0)
    if not indexed:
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
    dtype = np.dtype(str(array.type))
    offset = array.buffers()[1].address - whole.address + array.offset * dtype.itemsize
    if not 0 <= offset < whole.size:
        raise UserError(f"{path}: is compressed. Write the data set with save_to_disk.")
    return Column(path, offset, dtype, len(array))


def _shard(path: str, whole: Any, batch: Any) -> TokenShard | None:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    rows = batch.column("input_ids")
    values = {}
    for name in ("input_ids", "labels", "attention_mask"):
        if name not in batch.schema.names:
            continue
        column = batch.column(name)
        if not (isinstance(column.type, lists) and pa.types.is_integer(column.type.value_type)):
            raise UserError(f"{path}: {name} is {column.type}. Make it lists of integers.")
        values[name] = column.flatten()
        if column.null_count or values[name].null_count:
            raise UserError(f"{path}: {name} holds nulls. Filter those rows out.")
        if not np.array_equal(column.value_lengths(), rows.value_lengths()):
            raise UserError(f"{path}: {name} must be as long as input_ids in every row.")
    if not len(values["input_ids"]):
        return None
    found = {name: _locate(path, whole, array) for name, array in values.items()}
    fixed = isinstance(rows.type, pa.FixedSizeListType)
    starts = rows.type.list_size if fixed else _locate(path, whole, rows.offsets)
    return TokenShard(found["input_ids"], found.get("labels"), found.get("attention_mask"), starts)


def read_shards(path: str) -> list[TokenShard]:
    """One for each record batch. The map is closed again, so that no page stays resident."""
    with pa.memory_map(path) as source:
        whole = source.read_buffer()
        source.seek(0)
        schema, batches = record_batches(source)
        if "input_ids" not in schema.names:
            raise UserError(f"{path}: has no input_ids column, unlike the files before it.")
        return [shard for batch in batches if (shard := _shard(path, whole, batch))]
