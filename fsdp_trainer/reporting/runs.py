"""Reports on one or more runs, from their metrics.jsonl and config.yaml alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from fsdp_trainer.config.credentials import scrub
from fsdp_trainer.errors import UserError
from fsdp_trainer.reporting import diagnosis, jsonl
from fsdp_trainer.reporting.charts import Panel, label, picture
from fsdp_trainer.reporting.document import Block, Heading, Table
from fsdp_trainer.reporting.text import MISSING, gib, is_number, number, rate

_CURVES = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_bits_per_byte": "Validation bits per byte",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tok_per_s": "Tokens per second",
    "aux_loss": "Auxiliary loss",
    "experts_used": "Experts in use in the worst block",
}
_MOST_TASK_CURVES = 8
_MAIN_SETTINGS = ("model.", "train.", "optim.name", "optim.lr", "backend.name", "precision")


@dataclass(frozen=True)
class LoggedRun:
    name: str
    records: list[dict[str, Any]]
    settings: dict[str, str]

    def values(self, key: str) -> list[float]:
        return [record[key] for record in self.records if is_number(record.get(key))]

    def last(self, key: str) -> float | None:
        """Returns NaN if the latest value was not finite, which an earlier one would hide."""
        found = [record[key] for record in self.records if key in record]
        return None if not found else found[-1] if is_number(found[-1]) else math.nan

    def typical(self, key: str) -> float | None:
        """Returns the median, without the first record, which includes warm-up."""
        found = self.values(key)
        return median(found[1:] or found) if found else None

    @property
    def best(self) -> dict[str, Any]:
        """Returns the record with the lowest loss on the latest validation data, the later of
        equals, if any.
        """
        validated = [record for record in self.records if is_number(record.get("val_loss"))]
        since = validated[-1].get("validation_since") if validated else None
        alike = [record for record in validated if record.get("validation_since") == since]
        return min(reversed(alike), key=lambda record: record["val_loss"], default={})

    @property
    def peak(self) -> float | None:
        return max(self.values("peak_mem_bytes"), default=None)


def _flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", str(value)


def read_run(folder: Path) -> LoggedRun:
    recipe = folder / "config.yaml"
    try:
        records = list(jsonl.read_records(folder / jsonl.FILE))
        tree = yaml.safe_load(recipe.read_bytes()) if recipe.exists() else {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{folder}: cannot be read as a run: {error}") from error
    settings = dict(_flat(scrub(tree))) if isinstance(tree, dict) else {}
    return LoggedRun(str(folder), records, settings)


def _ratio(value: float | None, base: float | None) -> str:
    return f"{value / base:.2f}×" if value and base else MISSING


def _summary(runs: Sequence[LoggedRun]) -> Table:
    first, several = runs[0], len(runs) > 1
    columns = ["Run", "Step", "Tokens", "Loss", "Validation loss", "tok/s", "Speed ratio", "MFU"]
    rows = [
        [
            run.name,
            number(run.last("step"), ","),
            number(run.last("tokens"), ","),
            number(run.last("loss"), ".4f"),
            number(run.last("val_loss"), ".4f"),
            rate(run.typical("tok_per_s")),
            _ratio(run.typical("tok_per_s"), first.typical("tok_per_s")) if several else "",
            number(run.typical("mfu"), ".0%"),
            gib(run.peak),
            _ratio(run.peak, first.peak) if several else "",
            number(run.last("skipped") or None, ","),
        ]
        for run in runs
    ]
    return Table([*columns, "Peak memory", "Memory ratio", "Skipped steps"], rows).compact()


def _keys(runs: Sequence[LoggedRun], prefix: str) -> list[str]:
    records = (record for run in runs for record in run.records)
    return list(dict.fromkeys(key for each in records for key in each if key.startswith(prefix)))


def _latest(run: LoggedRun, key: str) -> str:
    """Names the step of a measure that later evaluations lack, as they may after a resume."""
    steps = [record["step"] for record in run.records if key in record]
    evaluated = (record["step"] for record in run.records if record.get("kind") == "eval")
    is_stale = steps and steps[-1] < max(evaluated, default=0)
    return number(run.last(key), ".4f") + (f" at step {steps[-1]:,}" if is_stale else "")


def _quality(runs: Sequence[LoggedRun]) -> Table:
    """Has a column for each run, since a group of tasks may have a hundred scores."""
    names = {"val_bits_per_byte": "Bits per byte"}
    names |= {key: f"Loss on {key.partition('/')[2]}" for key in _keys(runs, "val_loss/")}
    names |= {key: key.removeprefix("task/") for key in _keys(runs, "task/")}
    rows = [
        ["Best step", *(number(run.best.get("step"), ",") for run in runs)],
        ["Best validation loss", *(number(run.best.get("val_loss"), ".4f") for run in runs)],
        *([name, *(_latest(run, key) for run in runs)] for key, name in names.items()),
    ]
    known = [row for row in rows if set(row[1:]) != {MISSING}]
    return Table(["Measure", *(run.name for run in runs)], known)


def _settings(runs: Sequence[LoggedRun]) -> Table:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "out")
    rows = [[key, *(run.settings.get(key, MISSING) for run in runs)] for key in keys]
    if len(runs) == 1:
        rows = [row for row in rows if row[0].startswith(_MAIN_SETTINGS)]
    else:
        rows = [row for row in rows if len(set(row[1:])) > 1]
    return Table(["Key", *(run.name for run in runs)], rows)


def _curve(runs: Sequence[LoggedRun], key: str, axes: Any) -> None:
    lines = []
    for run in runs:
        records = [r for r in run.records if key in r and is_number(r.get("tokens"))]
        # NaN leaves a gap where a value was not finite.
        values = [r[key] if is_number(r[key]) else math.nan for r in records]
        marker = "o" if len(records) < 30 else ""
        lines += axes.plot([r["tokens"] for r in records], values, marker=marker, ms=3, lw=1.2)
        for dropped in diagnosis.abandoned(run.records):
            shown = [r for r in dropped if is_number(r.get(key)) and is_number(r.get("tokens"))]
            points = [r["tokens"] for r in shown], [r[key] for r in shown]
            axes.plot(*points, ":", color=lines[-1].get_color(), lw=1)
    axes.set(title=_CURVES.get(key) or label(key.removeprefix("task/")), xlabel="tokens")
    axes.grid(alpha=0.25)
    if len(runs) > 1:
        axes.legend(lines, [label(run.name) for run in runs])


def _speed_against_memory(runs: Sequence[LoggedRun], axes: Any) -> None:
    points = [
        axes.scatter((run.peak or math.nan) / 2**30, run.typical("tok_per_s") or math.nan)
        for run in runs
    ]
    axes.update_datalim([(0, 0)])
    axes.set(title="Speed against memory", xlabel="peak memory (GiB)", ylabel="tok/s")
    axes.legend(points, [label(run.name) for run in runs])


def _expert_loads(run: LoggedRun) -> list[tuple[int, list[float]]]:
    """Returns every expert's load in each record, as a multiple of an even share."""
    loads = []
    for record in run.records:
        counts = record.get("expert_histogram")
        if isinstance(counts, list) and all(map(is_number, counts)) and sum(counts) > 0:
            scale = len(counts) / sum(counts)
            loads.append((record["step"], [count * scale for count in counts]))
    return [load for load in loads if len(load[1]) == len(loads[-1][1])]


def _expert_panel(name: str, loads: list[tuple[int, list[float]]], axes: Any) -> None:
    steps, shares = zip(*loads, strict=True)
    mesh = axes.pcolormesh(steps, range(len(shares[0])), list(zip(*shares, strict=True)), vmin=0)
    axes.figure.colorbar(mesh, label="load (1 is even)")
    axes.set(title=f"Expert load: {label(name)}", xlabel="step", ylabel="expert")
    axes.locator_params(integer=True)


def describe_runs(runs: Sequence[LoggedRun]) -> list[Block]:
    note = "Losses are the latest. Speed and MFU are medians over the records after the first."
    if len(runs) > 1:
        note += " Ratios are to the first run."
    blocks: list[Block] = [Heading("Runs"), _summary(runs), note]
    if (quality := _quality(runs)).rows:
        note = "The best is on the latest validation data. The others are the latest."
        blocks += [Heading("Quality"), quality, note]
    named = [(run.name, run.records) for run in runs]
    blocks += diagnosis.describe_divergence(named)
    curves = [*_CURVES, *_keys(runs, "task/")[:_MOST_TASK_CURVES]]
    panels: list[Panel] = [
        partial(_curve, runs, key) for key in curves if any(run.values(key) for run in runs)
    ]
    if panels and len(runs) > 1:
        panels.append(partial(_speed_against_memory, runs))
    if panels:
        blocks += [Heading("Curves"), picture("Metrics against tokens", panels)]
        if any(diagnosis.abandoned(run.records) for run in runs):
            blocks.append("Dotted lines are the steps that a rollback dropped.")
    panels = [partial(_expert_panel, r.name, loads) for r in runs if (loads := _expert_loads(r))]
    if panels:
        blocks += [Heading("Experts"), picture("The load of each expert over time", panels)]
    blocks += diagnosis.describe_blocks(named) + diagnosis.describe_time(named)
    if (settings := _settings(runs)).rows:
        blocks += [Heading("Settings" if len(runs) == 1 else "Settings that differ"), settings]
    return blocks
