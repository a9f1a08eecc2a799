"""Writes result files, as versioned JSON that says where and with what they were measured."""

from __future__ import annotations

import json
import platform
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from fsdp_trainer.errors import UserError
from fsdp_trainer.reporting.jsonl import strict

Json = dict[str, Any]

VERSION = 2
ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("fsdp-trainer", "torch", "transformers", "deepspeed", "litgpt", "trl", "liger-kernel")


def current_commit() -> str | None:
    # An installed package may lie inside somebody else's repository.
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
            return subprocess.check_output(command, cwd=ROOT, text=True).strip()
    return None


def environment() -> Json:
    import torch

    from fsdp_trainer.runtime import hardware

    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "hardware": {
            "cpu": hardware.device_name(hardware.CPU),
            "cores": hardware.count_cores(),
            "memory_bytes": hardware.total_memory(hardware.CPU),
            "gpus": [hardware.device_name(torch.device(i)) for i in range(hardware.count_gpus())],
        },
        "cpu_has_bf16": hardware.has_bf16(hardware.CPU),
        "versions": versions,
        "commit": current_commit(),
        "date": datetime.now(UTC).date().isoformat(),
    }


def same_hardware(old: Json, new: Json) -> bool:
    """Virtual machines give CPUs of several generations one name."""
    bf16 = new["cpu_has_bf16"]
    return bool(old["hardware"] == new["hardware"] and old.get("cpu_has_bf16", bf16) == bf16)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """An interruption leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(strict(content), indent=1, allow_nan=False) + "\n")
        draft.replace(path)
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}.") from error


def save_table(
    path: str | Path,
    *,
    title: str,
    method: str,
    columns: Sequence[str],
    rows: Sequence[Sequence[Any]],
    data: Mapping[str, Any] | None = None,
) -> None:
    """Stores a script's table for `report` and the docs.

    `method` is plain text. Cells are shown as they are, floats to four significant digits, so
    format a cell as a string to choose. `data` holds raw measurements, and is not shown.
    """
    if any(len(row) != len(columns) for row in rows):
        raise ValueError(f"every row needs {len(columns)} cells, one for each column")
    table = {"title": title, "method": method, "columns": columns, "rows": rows}
    head = {"version": VERSION, "kind": "table"}
    write_json(Path(path), {**head, **table, "environment": environment(), "data": data or {}})
