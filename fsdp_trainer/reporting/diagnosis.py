"""Writes the parts of a report that explain a run: divergence, blocks' norms and time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fsdp_trainer.reporting.charts import Panel, label, picture
from fsdp_trainer.reporting.document import Block, Heading, Table
from fsdp_trainer.reporting.text import MISSING, is_number, number

Records = Sequence[dict[str, Any]]
Runs = Sequence[tuple[str, Records]]
"""Holds each run's name and records."""

_NORMS = {"grad_norm/": "Gradient norm", "update_norm/": "Update norm"}
_TIMES = ("data", "compute", "communication", "optimizer", "saving", "evaluation", "other")


def abandoned(records: Records) -> list[Records]:
    """Returns the records that each rollback dropped."""
    found = (r.get("dropped") for r in records if r.get("kind") == "rollback")
    return [[r for r in each if isinstance(r, dict)] for each in found if isinstance(each, list)]


def _outcome(record: Mapping[str, Any]) -> str:
    if record["kind"] == "diverged":
        return f"The run failed after step {record['step']:,}."
    restored, batches, at = (number(record.get(k), ",") for k in ("restored", "batches", "skip_at"))
    return f"Went back to step {restored}, and skipped {batches} batches at step {at}."


def describe_divergence(runs: Runs) -> list[Block]:
    rows = [
        [name, number(record.get("onset"), ","), str(record.get("reason")), _outcome(record)]
        for name, records in runs
        for record in records
        if record.get("kind") in ("rollback", "diverged")
    ]
    return [Heading("Divergence"), Table(["Run", "Step", "Sign", "Outcome"], rows)] if rows else []


def _norm_panel(title: str, prefix: str, records: Records, axes: Any) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import LogFormatter

    keys = [key for key in records[-1] if key.startswith(prefix)]
    grid = [
        [r[key] if is_number(r.get(key)) and r[key] > 0 else math.nan for r in records]
        for key in keys
    ]
    steps = [record["step"] for record in records]
    mesh = axes.pcolormesh(steps, range(len(keys)), grid, norm=LogNorm(), shading="nearest")
    # The default labels need math mode, which is off.
    scale = axes.figure.colorbar(mesh, format=LogFormatter()).ax.yaxis
    scale.set_minor_formatter(LogFormatter())
    named = sorted({*range(0, len(keys) - 1, -(-len(keys) // 14)), len(keys) - 1})
    axes.set_yticks(named, [label(keys[at].removeprefix(prefix)) for at in named])
    axes.set(title=title, xlabel="step")
    axes.locator_params(axis="x", integer=True)


def _norm_panels(name: str, records: Records) -> list[Panel]:
    panels: list[Panel] = []
    for prefix, title in _NORMS.items():
        having = [r for r in records if any(key.startswith(prefix) for key in r)]
        having = [record for record in having if isinstance(record.get("step"), int)]
        latest = having[-1].items() if having else ()
        if len(having) > 1 and any(
            k.startswith(prefix) and is_number(v) and v > 0 for k, v in latest
        ):
            panels.append(partial(_norm_panel, f"{title}: {name}", prefix, having))
    return panels


def describe_blocks(runs: Runs) -> list[Block]:
    panels: list[Panel] = []
    for name, records in runs:
        panels += _norm_panels(label(name), records)
        for count, dropped in enumerate(abandoned(records), 1):
            panels += _norm_panels(f"{label(name)}, dropped by rollback {count}", dropped)
    return [Heading("Blocks"), picture("Each block's norms over time", panels)] if panels else []


def _seconds(records: Records) -> dict[str, float]:
    """Returns the mean for a step, without the first record, which includes warm-up."""
    timed = [record for record in records if is_number(record.get("time/compute"))]
    spans = [(b["step"] - a["step"], b) for a, b in zip(timed, timed[1:], strict=False)]
    steps = sum(span for span, _ in spans)
    return {
        part: sum(span * r[key] for span, r in spans if is_number(r.get(key))) / steps
        for part in _TIMES
        if steps > 0 and (key := f"time/{part}") in timed[-1]
    }


def describe_time(runs: Runs) -> list[Block]:
    rows = []
    for name, records in runs:
        seconds = _seconds(records)
        if (total := sum(seconds.values())) > 0:
            shares = (f"{seconds[p] / total:.1%}" if p in seconds else MISSING for p in _TIMES)
            rows.append([name, f"{1000 * total:,.1f} ms", *shares])
    table = Table(["Run", "Step", *map(str.capitalize, _TIMES)], rows).compact()
    note = "Means over rank 0's steps after the first. On GPUs, compute includes communication."
    return [Heading("Where the time goes"), table, note] if rows else []
