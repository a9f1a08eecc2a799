"""Reads back what the offline wandb client wrote: protobuf records in LevelDB's log format."""

import json
import struct

BLOCK, HEADER = 32768, 7


def _records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if (left := -at % BLOCK) < HEADER:
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pending)
            pending = b""


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def sessions(folder):
    """Each start of the client, oldest first."""
    found = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda p: p.stat().st_mtime):
        records = list(_records(path))
        run = next(record.run for record in records if record.HasField("run"))
        rows = [_values(record.history.item) for record in records if record.HasField("history")]
        tables = [json.loads(t.read_text()) for t in sorted(path.parent.rglob("*.table.json"))]
        found.append(
            {
                "id": run.run_id,
                "project": run.project,
                "config": _values(run.config.update),
                "axes": {r.metric.step_metric for r in records if r.HasField("metric")},
                "rows": rows,
                "tables": tables,
            }
        )
    return found
