"""Turns stored samples into medians, paired ratios with their intervals, and regressions."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean, median, stdev
from typing import Any

from fsdp_trainer.bench.suite import Case, group_of
from fsdp_trainer.bench.tables import VERSION, Json
from fsdp_trainer.errors import UserError
from fsdp_trainer.reporting.text import gib, is_number, rate

SPEED_NOISE = 0.05
"""The least that counts as slower: a few samples can agree by chance."""
MEMORY_NOISE = 0.10
_NEEDED = {
    "suite": {"name", "title", "method", "environment", "notes", "unfinished", "cases"},
    "table": {"title", "method", "environment", "columns", "rows"},
}
_LEAST_PAIRS = 3
# Student's t at 97.5%, by degrees of freedom. A count between two takes the wider interval.
_T = {2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 9: 2.262, 15: 2.131, 30: 2.042}
# The makers' dense 16-bit TFLOP/s with fp32 accumulation. The first match wins.
_RATED = {
    "H100 PCIe": 756,
    "H100 80GB HBM3": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100-": 312,
    "A100 ": 312,
    "L40S": 362,
    "MI300X": 1307,
}


def read_results(path: Path) -> Json:
    """Reads a file that `bench` or `save_table` wrote."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot be read as benchmark results: {error}") from error
    fields = content if isinstance(content, dict) else {}
    if isinstance(version := fields.get("version"), int) and version > VERSION:
        raise UserError(
            f"{path}: version {version} is newer than this program, which reads version "
            f"{VERSION}. Upgrade fsdp-trainer."
        )
    needed = _NEEDED.get(str(fields.get("kind")))
    if needed is None or not needed <= fields.keys():
        raise UserError(f"{path}: not benchmark results. Name a JSON file that `bench` wrote.")
    if fields["kind"] == "suite":
        _migrate(fields["cases"])
    return fields


def _migrate(cases: Json) -> None:
    """Rewrites stored cases in today's form.

    A case that ran an earlier release becomes one of ours with a label, and the cases that were
    compared with it by default now name it.
    """
    bases = [name for name, entry in cases.items() if entry["spec"].get("runner", "ours") != "ours"]
    releases = [name for name in bases if cases[name]["spec"]["runner"] == "release"]
    for name, entry in cases.items():
        spec, group = entry["spec"], group_of(name)
        revision = spec.pop("revision", None)
        if group in map(group_of, releases) and spec.get("against") is None:
            own = [base.rpartition("/")[2] for base in bases if group_of(base) == group]
            spec["against"] = [] if name in bases else own
        if name in releases:
            spec["runner"], entry["label"] = "ours", f"fsdp-trainer at {revision}"
        if "config" in entry:
            entry["config"]["memory"].setdefault("host_cache_mib", 0)


class Measured:
    """Holds a case's runs. Figures exist only if `status` is `ok`."""

    def __init__(self, name: str, entry: Mapping[str, Any]) -> None:
        self.name, self.case = name, Case(**entry["spec"])
        self.label: str | None = entry.get("label")
        self.config: Json = entry.get("config", {})
        self.runs: list[Json] = entry["runs"]
        bad = [run for run in self.runs if run["status"] != "ok"]
        self.status: str = bad[0]["status"] if bad else "ok" if self.runs else "not run yet"
        self.reason: str = bad[0]["reason"] if bad else ""

    @property
    def step_tokens(self) -> float:
        """Returns the tokens of a step. For conversations, that is the mean of the trained ones."""
        if self.case.data == "chat":
            return fmean(step["trained"] for run in self.runs for step in run["steps"])
        return float(self.config["train"]["global_batch"] * self.config["data"]["seq_len"])

    def parts(self, run: Json) -> tuple[list[float], float]:
        """Returns the seconds for each timed micro-batch, and for the rest of a step."""
        warmup, steps = self.case.warmup, run["steps"]
        micro = [seconds for step in steps[warmup:] for seconds in step.get("micro_seconds", ())]
        later = steps[max(1, warmup) :] or steps
        rest = median(step["seconds"] - sum(step.get("micro_seconds", ())) for step in later)
        return micro if warmup else micro[1:], rest

    def rates_of(self, run: Json) -> list[float]:
        if not self.case.rate_for:
            return [self.step_tokens / step["seconds"] for step in run["steps"][self.case.warmup :]]
        scale = self.case.rate_for / self.config["train"]["global_batch"]
        count = scale * len(run["steps"][0].get("micro_seconds", ()))
        micro, rest = self.parts(run)
        return [scale * self.step_tokens / (count * seconds + rest) for seconds in micro]

    @property
    def rates(self) -> list[float]:
        return [sample for run in self.runs for sample in self.rates_of(run)]

    @property
    def speed(self) -> float:
        return median(self.rates or [math.nan])

    @property
    def spread(self) -> float:
        """Returns half the range of the samples, as a share of their median."""
        rates = self.rates
        return (max(rates) - min(rates)) / 2 / self.speed if len(rates) > 1 else math.nan

    @property
    def warmup_seconds(self) -> float:
        """Returns the first run's, since later ones find the compiler's cache warm."""
        steps = self.runs[0]["steps"]
        if self.case.warmup:
            return float(sum(step["seconds"] for step in steps[: self.case.warmup]))
        return float(steps[0].get("micro_seconds", [math.nan])[0])

    def memory(self, key: str) -> float:
        """Returns the largest over ranks and runs."""
        return float(max(rank.get(key, math.nan) for run in self.runs for rank in run["memory"]))

    @property
    def on_gpu(self) -> bool:
        return "reserved" in self.runs[0]["memory"][0]

    @property
    def peak(self) -> float:
        return self.memory("reserved" if self.on_gpu else "resident")

    @property
    def peak_less_idle(self) -> float:
        if self.on_gpu:
            return self.peak
        ranks = [rank for run in self.runs for rank in run["memory"]]
        return float(max(rank["resident"] - rank["idle"] for rank in ranks))

    @property
    def losses(self) -> list[float]:
        losses = [step["loss"] for step in self.runs[0]["steps"]]
        return [loss if is_number(loss) else math.nan for loss in losses]

    @property
    def data_wait(self) -> float:
        """Returns the share of the timed steps' seconds that was spent waiting for data."""
        steps = [step for run in self.runs for step in run["steps"][self.case.warmup :]]
        if not self.case.warmup or not all(is_number(step.get("data_wait")) for step in steps):
            return math.nan
        waited = sum(step["data_wait"] * step["seconds"] for step in steps)
        return float(waited / sum(step["seconds"] for step in steps))

    @property
    def flops_per_second(self) -> float:
        """Returns NaN for conversations, whose speed leaves out the prompts' tokens."""
        flops = math.nan if self.case.data == "chat" else self.runs[0]["flops_per_token"]
        return float(self.speed * flops)

    @property
    def rated_flops(self) -> float:
        rated = [peak for card, peak in _RATED.items() if card in self.runs[0]["device"]]
        if not rated or self.config["precision"] == "fp32":
            return math.nan
        return rated[0] * 1e12 * self.case.ranks

    def ceiling(self, others: Mapping[str, Measured]) -> float:
        """Returns the best reading in this type on these ranks, since a low one would flatter."""

        def kind(one: Measured) -> tuple[Any, ...]:
            precision = one.config["precision"].removesuffix("_pure")
            return precision, one.case.ranks, one.runs[0]["threads"], one.on_gpu

        peers = [one for one in others.values() if one.status == "ok" and kind(one) == kind(self)]
        return float(max(run["ceiling"] for one in peers for run in one.runs))


def measured(results: Json) -> dict[str, Measured]:
    return {name: Measured(name, entry) for name, entry in results["cases"].items()}


@dataclass(frozen=True)
class Pairing:
    subject: Measured
    base: Measured

    def loss_gap(self, step: int) -> float:
        mine, theirs = self.subject.losses[step], self.base.losses[step]
        return abs(mine - theirs) / abs(theirs) if theirs else abs(mine)

    @property
    def counts(self) -> bool:
        """Returns whether both started from the same weights and batch."""
        return self.loss_gap(0) <= self.subject.case.tolerance

    @property
    def ratios(self) -> list[float]:
        """Returns the ratios of neighbouring steps if the two took turns, and otherwise of runs."""
        found = []
        for mine, theirs in zip(self.subject.runs, self.base.runs, strict=False):
            a, b = self.subject.rates_of(mine), self.base.rates_of(theirs)
            if "turns" in mine and mine["turns"] == theirs.get("turns"):
                found += [x / y for x, y in zip(a, b, strict=False)]
            elif a and b:
                found.append(median(a) / median(b))
        return found

    @property
    def speed(self) -> float:
        if len(ratios := self.ratios) < _LEAST_PAIRS:
            return self.subject.speed / self.base.speed
        return geometric_mean(ratios)

    @property
    def interval(self) -> tuple[float, float] | None:
        """Returns Student's 95% interval on the ratios' logarithms."""
        logs = [math.log(ratio) for ratio in self.ratios]
        if len(logs) < _LEAST_PAIRS:
            return None
        t = _T[max(freedom for freedom in _T if freedom < len(logs))]
        margin = math.exp(t * stdev(logs) / math.sqrt(len(logs)))
        return self.speed / margin, self.speed * margin

    @property
    def peak(self) -> float:
        return self.subject.peak / self.base.peak


def comparisons(cases: Mapping[str, Measured]) -> Iterator[Pairing]:
    """Pairs each case with its `against`, or each of ours with the references in its group."""
    done = [one for one in cases.values() if one.status == "ok"]
    for subject in done:
        against, group = subject.case.against, group_of(subject.name)
        for base in done:
            if against is None:
                wanted = subject.case.runner == "ours" and base.case.runner != "ours"
            else:
                wanted = base.name.rpartition("/")[2] in against
            if wanted and base is not subject and group_of(base.name) == group:
                yield Pairing(subject, base)


def regressions(new: Measured, old: Measured) -> Iterator[str]:
    if new.status != "ok":
        yield f"{new.name}: ran before, and is now {new.status}"
        return
    noise = max(SPEED_NOISE, sum(one.spread for one in (new, old) if is_number(one.spread)))
    if new.speed < old.speed * (1 - noise):
        yield (
            f"{new.name}: {rate(new.speed)} tok/s, down from {rate(old.speed)}, "
            f"which is beyond the noise of {noise:.0%}"
        )
    if new.peak > old.peak * (1 + MEMORY_NOISE):
        yield f"{new.name}: peaks at {gib(new.peak)}, up from {gib(old.peak)}"
