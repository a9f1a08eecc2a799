"""Turns results into tables and pictures for the terminal, `report`, wandb and the docs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Any

from fsdp_trainer.bench import pictures
from fsdp_trainer.bench.results import Measured, Pairing, comparisons, measured
from fsdp_trainer.bench.runners import RUNNERS
from fsdp_trainer.bench.suite import group_of
from fsdp_trainer.bench.tables import Json
from fsdp_trainer.config.schema import Config
from fsdp_trainer.reporting.document import Block, Heading, Table
from fsdp_trainer.reporting.text import MISSING, gib, is_number, rate

Row = dict[str, str]

LEGEND = (
    "tok/s is the median of the timed steps; ± is half their range, and brackets count them. "
    "A speed ratio is the geometric mean over pairs of neighbouring steps or runs, with its 95% "
    "confidence interval. With under three pairs it is a ratio of medians, and only a rough guide. "
    "Compiling is not timed. Peak memory is the largest rank's: resident on a CPU, reserved on a "
    "GPU."
)


def _shown(value: float, form: str) -> str:
    return form.format(value) if is_number(value) else ""


def _table(rows: Sequence[Row]) -> Table:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return Table(columns, [[row.get(key) or MISSING for key in columns] for row in rows]).compact()


def _multiple(pair: Pairing, scale: float = 1, power: int = 1) -> str:
    """Formats `scale` × the speed ratio to this power, with its interval."""
    text = _shown(scale * pair.speed**power, "{:.2f}×")
    if pair.interval:
        low, high = sorted(scale * end**power for end in pair.interval)
        text += f" ({low:.2f}–{high:.2f})"
    return text


def _settings(one: Measured) -> str:
    config, case = one.config, one.case
    backend, train = config["backend"], config["train"]
    precision, cache = config["precision"], config["memory"]["host_cache_mib"]
    if case.runner != "ours":
        # A reference's bf16 weights are rounded to the nearest, which `bf16_pure` does not mean.
        precision = precision.replace("_pure", " weights")
    parts = [one.label or RUNNERS[case.runner].label, precision, config["optim"]["name"]]
    if case.ranks > 1:
        parts.append(f"{case.ranks} ranks")
    if case.ranks > 1 or backend["name"] not in ("auto", "ddp"):
        parts.append(backend["name"])
    if backend["offload"] != "none":
        parts.append(f"offload {backend['offload']}")
    if config["compile"] is True:
        parts.append("compiled")
    if config["recompute"] != "none":
        parts.append(f"{config['recompute']} recomputation")
    if cache not in (0, "auto"):
        parts.append(f"{cache} MiB host cache")
    parts.append(f"{train['global_batch']}×{config['data']['seq_len']} tokens a step")
    parts.append(f"micro-batch {train['micro_batch']}")
    return ", ".join(parts)


def _case_row(one: Measured, cases: Mapping[str, Measured], name: str) -> Row:
    if one.status != "ok":
        return {"Case": name, "Result": ": ".join(filter(None, (one.status, one.reason)))}
    spread, budget = _shown(one.spread, " ±{:.0%}"), one.case.budget_gib
    ends = [one.losses[0], one.losses[-1]] if len(one.losses) > 1 else one.losses
    row = {
        "Case": name,
        "tok/s": f"{rate(one.speed)}{spread} ({len(one.rates)})" if one.rates else "",
        "MFU": _shown(one.flops_per_second / one.ceiling(cases), "{:.0%}"),
        "MFU of rated peak": _shown(one.flops_per_second / one.rated_flops, "{:.0%}"),
        "Peak memory": gib(one.peak),
        "Less idle": "" if one.on_gpu else gib(one.peak_less_idle),
        "Allocated": gib(one.memory("allocated")),
        "Host": gib(one.memory("resident")) if one.on_gpu else "",
        "Budget": f"{'within' if one.peak <= budget * 2**30 else 'OVER'} {budget:g} GiB"
        if budget
        else "",
        "Loss": " → ".join(f"{loss:.4f}" for loss in ends),
        "Data wait": _shown(one.data_wait, "{:.2%}"),
        "Warm-up": _shown(one.warmup_seconds, "{:.1f} s"),
        "Save": _shown(one.runs[0]["save_seconds"], "{:.1f} s"),
    }
    if one.case.rate_for and one.rates:
        parts = [one.parts(run) for run in one.runs]
        row["Micro-batch"] = f"{median(s for micro, _ in parts for s in micro):.3g} s"
        row["Optimizer"] = f"{median(rest for _, rest in parts):.3g} s"
    return row | {"Settings": _settings(one)}


def _predicted_bytes(one: Measured) -> float:
    """Predicts an fp32 `gpt` under AdamW: four numbers a weight, and the blocks' activations."""
    config, train = one.config, one.config["train"]
    settings = config["precision"], config["optim"]["name"], config["recompute"]
    if config["model"]["kind"] != "gpt" or settings != ("fp32", "adamw", "none"):
        return math.nan
    if one.case.ranks > 1:
        return math.nan
    model = Config(model=config["model"]).model
    kept = model.n_layers * (10 * model.d_model + 4 * model.ff_width)
    tokens = min(train["micro_batch"], train["global_batch"]) * config["data"]["seq_len"]
    return float(4 * (4 * one.runs[0]["params"] + tokens * kept))


def _cost_row(pair: Pairing) -> Row:
    big, base = pair.subject, pair.base
    tokens = big.step_tokens / base.step_tokens
    flops = big.runs[0]["flops_per_token"] / base.runs[0]["flops_per_token"]
    extra, predicted = big.peak - base.peak, _predicted_bytes(big) - _predicted_bytes(base)
    return {
        "Time of a step": _multiple(pair, tokens, -1),
        "FLOPs of a step": f"{tokens * flops:.2f}×",
        "Added memory": f"{round(extra / 2**20):+,} MiB",
        "Added bytes, predicted": _shown(predicted / 2**20, "{:+,.0f} MiB"),
    }


def _ratio_row(pair: Pairing) -> Row:
    subject, base = pair.subject, pair.base
    gap = f"{pair.loss_gap(0):.1e} (limit {subject.case.tolerance:g})"
    if not pair.counts:
        return {"Speed": "does not count", "First loss differs by": gap}
    same_length = len(subject.losses) == len(base.losses) > 1
    return {
        "Speed": _multiple(pair),
        "Pairs": str(len(pair.ratios)),
        "tok/s": f"{rate(subject.speed)} / {rate(base.speed)}",
        "Peak memory": f"{pair.peak:.0%}",
        "Peak GiB": f"{subject.peak / 2**30:.2f} / {base.peak / 2**30:.2f}",
        "Less idle": f"{subject.peak_less_idle / max(1, base.peak_less_idle):.0%}",
        "First loss differs by": gap,
        "Last loss differs by": f"{pair.loss_gap(-1):.1e}" if same_length else "",
    }


def suite_tables(results: Json, group: str | None = None) -> dict[str, Table]:
    """Returns `cases` and `comparisons`, of one group or of all. An empty table is left out."""
    cases = measured(results)

    def short(one: Measured) -> str:
        return one.name.removeprefix(f"{group}/") if group else one.name

    chosen = [one for one in cases.values() if group in (None, group_of(one.name))]
    rows = {
        "cases": [_case_row(one, cases, short(one)) for one in chosen],
        "comparisons": [
            {"Case": short(pair.subject), "Against": pair.base.name.rpartition("/")[2]}
            | (_cost_row(pair) if pair.subject.case.predict else _ratio_row(pair))
            for pair in comparisons(cases)
            if pair.subject in chosen
        ],
    }
    return {key: _table(content) for key, content in rows.items() if content}


def setup_of(results: Json) -> str:
    """Describes the machine and the libraries' versions."""
    environment = results["environment"]
    machine = environment["hardware"]
    gpus = ", ".join(f"{machine['gpus'].count(g)} × {g}" for g in dict.fromkeys(machine["gpus"]))
    bf16 = {True: ", with bf16 instructions", False: ", no bf16 instructions", None: ""}
    cpu = machine["cpu"] + bf16[environment.get("cpu_has_bf16")]
    software = [f"{name} {version}" for name, version in environment["versions"].items()]
    return (
        f"{machine['cores']} CPU cores ({cpu}) with {machine['memory_bytes'] / 2**30:.0f} GiB of "
        f"memory and {gpus or 'no GPU'}: {', '.join(software)}"
    )


def provenance(results: Json, setup: str | None = None) -> str:
    """Says when, on what and at which commits it was measured. `setup` shortens the second."""
    environment = results["environment"]
    runs = [run for entry in results.get("cases", {}).values() for run in entry["runs"]]
    commits = dict.fromkeys([run["commit"] for run in runs] or [environment["commit"]])
    return (
        f"Measured on {environment['date']} on {setup or setup_of(results)}, "
        f"commit {', '.join(commit or 'unknown' for commit in commits)}."
    )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return MISSING if value is None else str(value)


def stored_table(results: Json) -> Table:
    rows = [list(map(_cell, row)) for row in results["rows"]]
    return Table(list(map(str, results["columns"])), rows)


def describe_file(results: Json) -> list[Block]:
    """Returns one file's method, hardware and tables."""
    blocks: list[Block] = [Heading(results["title"])]
    blocks += filter(None, (results["method"], provenance(results)))
    if results["kind"] == "table":
        return [*blocks, stored_table(results)]
    if results["unfinished"]:
        blocks.append("This suite was interrupted, so some of its runs are missing.")
    for group in dict.fromkeys(map(group_of, results["cases"])):
        tables = suite_tables(results, group)
        blocks += [Heading(group, 3), *filter(None, [results["notes"].get(group)])]
        blocks += reversed(tables.values())
    return blocks


def describe_results(files: Iterable[Json]) -> list[Block]:
    blocks: list[Block] = []
    for results in files:
        blocks += describe_file(results)
        if results["kind"] == "suite":
            cases = measured(results)
            blocks += [LEGEND, *pictures.ratios(comparisons(cases)), *pictures.details(cases)]
    return blocks
