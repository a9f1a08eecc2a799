"""Writes metrics.jsonl: strict JSON, one record a line, in the order of their steps.

A resume drops the steps that it will repeat, and a rollback moves them into its own record.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdp_trainer.errors import UserError

if TYPE_CHECKING:
    from fsdp_trainer.contracts import Record

FILE = "metrics.jsonl"


def strict(value: Any) -> Any:
    """Returns the value with NaN and infinities, which JSON lacks, replaced by None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yields every complete record. A line truncated by a crash is skipped."""
    with path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(strict(record), allow_nan=False).encode() + b"\n"


class JsonlSink:
    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / FILE
        self._kept: set[tuple[str, int]] = set()
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            if self._path.exists():
                self._forget_after(first_step)
            # Unbuffered, so that nothing is left to fail at close.
            self._file = self._path.open("ab", buffering=0)

    def _forget_after(self, step: int, scores: Mapping[str, Any] = {}) -> None:
        """Also gives that step's evaluation those of the `scores` that it lacks."""
        draft = self._path.with_name(f".{FILE}.tmp")
        try:
            with draft.open("wb") as out:
                for record in read_records(self._path) if step else ():
                    if (record.get("kind"), record["step"]) == ("eval", step):
                        record.update({k: v for k, v in scores.items() if k not in record})
                    if record["step"] <= step:
                        out.write(_line(record))
                    if record["step"] == step:
                        self._kept.add((str(record.get("kind")), step))
                out.flush()
                os.fsync(out.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"{self._path}: cannot be written: {error.strerror}. "
                "Free disk space or fix the folder's permissions, then continue with --resume."
            ) from error

    def _roll_back(self, rollback: dict[str, Any]) -> bytes:
        """Drops the records from its step on, and gives the lines that take their place."""
        step = rollback["step"]
        later = [record for record in read_records(self._path) if record["step"] >= step]
        self._file.close()
        self._forget_after(step - 1)
        self._kept.clear()
        self._file = self._path.open("ab", buffering=0)
        earlier = [record | {"step": step} for record in later if record["kind"] == "rollback"]
        dropped = [record for record in later if record["kind"] != "rollback"]
        return b"".join(map(_line, [*earlier, rollback | {"dropped": dropped}]))

    def _add_tasks(self, record: Record) -> None:
        """A resume at the last step may score tasks that are new, or that a stop cut short."""
        if scores := {k: v for k, v in record.values.items() if k.startswith("task/")}:
            with self._writing():
                self._file.close()
                self._forget_after(record.step, scores)
                self._file = self._path.open("ab", buffering=0)

    def write(self, record: Record) -> None:
        is_rollback = record.kind == "rollback"
        if record.kind == "sample":
            return
        if (record.kind, record.step) in self._kept and not is_rollback:
            self._add_tasks(record)
            return
        row = {"kind": record.kind, "step": record.step, **record.values}
        with self._writing():
            line = self._roll_back(row) if is_rollback else _line(row)
            while line:
                line = line[self._file.write(line) :]

    def close(self) -> None:
        self._file.close()
