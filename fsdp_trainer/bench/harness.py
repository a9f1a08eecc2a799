"""Runs a suite, saving after every run so that an interrupted one carries on."""

from __future__ import annotations

import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from fsdp_trainer import hardware
from fsdp_trainer.bench import corpus, launch, references, tables
from fsdp_trainer.bench.results import Measured, read_results
from fsdp_trainer.bench.suite import Case, Suite, group_of
from fsdp_trainer.config.credentials import scrub, scrub_text
from fsdp_trainer.errors import UserError
from fsdp_trainer.reporting.text import duration, gib, rate

Json = dict[str, Any]


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from error


def check_cases(suite: Suite, names: Sequence[str]) -> None:
    """Finds a mistake now, not an hour into the suite."""
    for name in names:
        with _naming(name):
            case = suite.cases[name]
            references.check(case, case.config())


def _starting_point(suite: Suite, names: Sequence[str], path: Path) -> Json:
    """Cases that were not chosen are kept, as are the runs of those that were interrupted."""
    environment = tables.environment()
    nothing: Json = {"kind": "suite", "cases": {}, "unfinished": []}
    old = read_results(path) if path.exists() else nothing
    if old["kind"] != "suite":
        raise UserError(f"{path}: holds other results than a suite's. Choose another --out.")
    cases = {}
    for name, case in suite.cases.items():
        entry = {"spec": scrub(case.model_dump(mode="json")), "world_size": case.ranks, "runs": []}
        before = old["cases"].get(name)
        same = before and Case(**before["spec"]).work() == Case(**entry["spec"]).work()
        if same and name not in names:
            cases[name] = before | {"spec": entry["spec"]}
        elif same and name in old["unfinished"]:
            runs = [run for run in before["runs"] if run["status"] != "failed"]
            cases[name] = before | entry | {"runs": runs}
        elif name in names:
            cases[name] = entry
    reused = any(entry["runs"] for entry in cases.values())
    if reused and old["environment"]["hardware"] != environment["hardware"]:
        raise UserError(f"{path}: was measured on other hardware. Choose another --out.")
    return {
        "version": tables.VERSION,
        "kind": "suite",
        "name": suite.name,
        "title": suite.title,
        "method": suite.method,
        "environment": environment,
        "notes": suite.notes,
        "unfinished": [name for name in cases if name in names or name in old["unfinished"]],
        "cases": cases,
    }


def _run(case: Case, scratch: Path, log: Path) -> Json:
    gpus = 0 if case.config().device == "cpu" else hardware.count_gpus()
    if 0 < gpus < case.ranks:
        return {"status": "skipped", "reason": f"needs {case.ranks} GPUs, and there are {gpus}"}
    changes, cap = corpus.provide(case, scratch), (case.cap_gib or math.inf) * 2**30
    if gpus and case.cap_gib:
        changes["memory.fraction"] = min(1.0, cap / hardware.total_memory(torch.device(0)))
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        config = case.config(changes | {"out": str(folder / "run")})
        result = launch.run_once(case, config, folder, math.inf if gpus else cap)
        if result["status"] == "failed":
            log.write_text(scrub_text((folder / launch.LOG).read_text(errors="replace")))
        else:
            log.unlink(missing_ok=True)
    if "config" in result:
        # Scratch paths mean nothing afterwards.
        result["config"]["out"] = None
        data = result["config"]["data"]
        data |= {key: None for key, value in data.items() if str(value).startswith(str(scratch))}
    return result


def _interleaved(suite: Suite, names: Sequence[str], repeats: int | None) -> list[tuple[str, int]]:
    """A group's cases take turns, so that a machine's slow minutes are shared among them."""
    order = []
    for _, members in groupby(names, group_of):
        counts = {name: repeats or suite.cases[name].repeats for name in members}
        for turn in range(max(counts.values())):
            order += [(name, turn) for name, count in counts.items() if turn < count]
    return order


def run_suite(
    suite: Suite,
    names: Sequence[str],
    out: Path,
    *,
    repeats: int | None = None,
    say: Callable[[str], None] = print,
) -> Json:
    check_cases(suite, names)
    path, scratch = out / f"{suite.name}.json", out.resolve() / f".{suite.name}.scratch"
    results = _starting_point(suite, names, path)
    order = _interleaved(suite, names, repeats)
    tables.write_json(path, results)
    # Not the system's temporary folder: that may be in memory, and a checkpoint is large.
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        for number, (name, turn) in enumerate(order, 1):
            entry, head = results["cases"][name], f"[{number}/{len(order)}] {name}"
            if turn < len(entry["runs"]) or any(run["status"] != "ok" for run in entry["runs"]):
                say(f"{head}: done earlier")
                continue
            began, started = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
            log = out / f"{suite.name}.{name.replace('/', '.')}.log"
            with _naming(name):
                run = _run(suite.cases[name], scratch, log)
            if "config" in run:
                entry["config"] = scrub(run.pop("config"))
            entry["runs"].append(run | {"started": started, "commit": tables.current_commit()})
            tables.write_json(path, results)
            if run["status"] == "ok":
                latest = Measured(name, entry | {"runs": [run]})
                outcome = f"{rate(latest.speed)} tok/s, {gib(latest.peak)}"
            else:
                outcome = f"{run['status']}: {run['reason']}"
                outcome += f" (see {log})" if run["status"] == "failed" else ""
            say(f"{head}: {outcome}, after {duration(time.monotonic() - began)}")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    results["unfinished"] = [name for name in results["unfinished"] if name not in names]
    tables.write_json(path, results)
    return results
