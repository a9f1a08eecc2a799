"""Runs a suite, saving after every run so that an interrupted one carries on."""

from __future__ import annotations

import math
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path

import torch

from fsdp_trainer.bench import corpus, launch, runners, tables
from fsdp_trainer.bench.results import Measured, read_results
from fsdp_trainer.bench.suite import Case, Suite, group_of
from fsdp_trainer.bench.tables import Json
from fsdp_trainer.config.credentials import scrub, scrub_text
from fsdp_trainer.errors import UserError
from fsdp_trainer.reporting.text import duration, gib, rate
from fsdp_trainer.runtime import hardware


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
            runners.check(case, case.config())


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
    if reused and not tables.same_hardware(old["environment"], environment):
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


def _job(case: Case, scratch: Path) -> launch.Launch:
    folder, cap = Path(tempfile.mkdtemp(dir=scratch)), (case.cap_gib or math.inf) * 2**30
    gpus = 0 if case.config().device == "cpu" else hardware.count_gpus()
    if reason := runners.reason_to_skip(case, gpus):
        return launch.Launch(case, {}, folder, cap, result={"status": "skipped", "reason": reason})
    changes = corpus.provide(case, scratch) | {"out": str(folder / "run")}
    if gpus and case.cap_gib:
        changes["memory.fraction"] = min(1.0, cap / hardware.total_memory(torch.device(0)))
    return launch.Launch(case, changes, folder, math.inf if gpus else cap)


def _record(job: launch.Launch, entry: Json, stamp: Json, log: Path) -> str:
    """Adds the job's run to its case's entry, and describes it."""
    run = job.result | stamp
    if config := run.pop("config", None):
        # Scratch paths mean nothing afterwards.
        data, scratch = config["data"], str(job.folder.parent)
        data |= {key: None for key, value in data.items() if str(value).startswith(scratch)}
        entry["config"] = scrub(config | {"out": None})
    entry["runs"].append(run)
    if run["status"] == "failed":
        log.write_text(scrub_text((job.folder / launch.LOG).read_text(errors="replace")))
        return f"failed: {run['reason']} (see {log})"
    log.unlink(missing_ok=True)
    if run["status"] != "ok":
        return f"{run['status']}: {run['reason']}"
    latest = Measured("", entry | {"runs": [run]})
    return ", ".join([f"{rate(latest.speed)} tok/s", gib(latest.peak), *run.get("fallbacks", ())])


def _launches(
    suite: Suite, names: Sequence[str], repeats: int | None
) -> Iterator[tuple[int, list[str]]]:
    """Yields each repeat's number, with the cases that run at once. A group's cases alternate."""
    for _, members in groupby(names, group_of):
        counts = {name: repeats or suite.cases[name].repeats for name in members}
        for repeat in range(max(counts.values())):
            due = [name for name, count in counts.items() if repeat < count]
            if together := [name for name in due if suite.cases[name].alternate == "steps"]:
                yield repeat, together
            for name in reversed(due) if repeat % 2 else due:
                if name not in together:
                    yield repeat, [name]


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
    launches, cases = list(_launches(suite, names, repeats)), results["cases"]
    if path.exists() and not read_results(path)["unfinished"]:
        # The new results start empty, and may never be finished.
        shutil.copyfile(path, path.with_suffix(".json.previous"))
    tables.write_json(path, results)
    # Not the system's temporary folder: that may be in memory, and a checkpoint is large.
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        for number, (repeat, planned) in enumerate(launches, 1):
            head, began = f"[{number}/{len(launches)}]", time.monotonic()
            members = [
                name
                for name in planned
                if all(run["status"] == "ok" for run in cases[name]["runs"][:repeat])
            ]
            if all(repeat < len(cases[name]["runs"]) for name in members):
                say(f"{head} {', '.join(planned)}: done earlier")
                continue
            stamp: Json = {"started": datetime.now(UTC).isoformat(timespec="seconds")}
            stamp["commit"] = tables.current_commit()
            if len(members) > 1:
                stamp["turns"] = uuid.uuid4().hex[:8]
            with _naming(", ".join(members)):
                jobs = [_job(suite.cases[name], scratch) for name in members]
                launch.run([job for job in jobs if not job.result])
            for name, job in zip(members, jobs, strict=True):
                del cases[name]["runs"][repeat:]  # It runs again beside a case that had failed.
                log = out / f"{suite.name}.{name.replace('/', '.')}.log"
                outcome = _record(job, cases[name], stamp, log)
                say(f"{head} {name}: {outcome}, after {duration(time.monotonic() - began)}")
                shutil.rmtree(job.folder)
            tables.write_json(path, results)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    results["unfinished"] = [name for name in results["unfinished"] if name not in names]
    tables.write_json(path, results)
    return results
