"""Runs a suite of benchmarks, and compares it with earlier results."""

from __future__ import annotations

import argparse
import logging
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fsdp_trainer.errors import UserError

if TYPE_CHECKING:
    from fsdp_trainer.bench.results import Measured
    from fsdp_trainer.bench.suite import Suite

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite",
        metavar="SUITE",
        help="smoke, speed, reference, fit, sharding, backends, scaling, gpu, or a YAML file",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/bench"),
        metavar="DIR",
        help="the folder for SUITE.json (default: runs/bench)",
    )
    parser.add_argument(
        "--against",
        type=Path,
        metavar="RESULTS",
        help="earlier results, or their folder; exit with status 1 on a regression",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="run the groups or cases that match, and add them to the results in DIR; repeatable",
    )
    parser.add_argument("--repeats", type=int, metavar="N", help="run each case this many times")
    parser.add_argument("--wandb", metavar="PROJECT", help="also log the tables to wandb")


def _baseline(path: Path, suite: Suite, names: Sequence[str]) -> dict[str, Measured]:
    """Returns our cases that the earlier results also hold."""
    from fsdp_trainer.bench.results import measured, read_results
    from fsdp_trainer.bench.tables import environment, same_hardware

    results = read_results(path / f"{suite.name}.json" if path.is_dir() else path)
    earlier = measured(results) if results["kind"] == "suite" else {}
    ours = [name for name in names if suite.cases[name].runner == "ours"]
    shared = {
        name: old
        for name, old in earlier.items()
        if name in ours and old.status == "ok" and old.case.work() == suite.cases[name].work()
    }
    if not shared:
        raise UserError(
            f"--against {path}: holds none of these cases with the same settings. "
            f"Name results of the suite {suite.name}."
        )
    if missing := [name for name in ours if name not in shared]:
        log.warning("--against %s has nothing to compare with %s.", path, ", ".join(missing))
    if not same_hardware(results["environment"], environment()):
        log.warning("--against %s was measured on other hardware.", path)
    return shared


def run(args: argparse.Namespace) -> int:
    from fsdp_trainer.bench.suite import load_suite

    suite = load_suite(args.suite)
    names = suite.select(args.only)
    if args.repeats is not None and args.repeats < 1:
        raise UserError(f"--repeats {args.repeats}: expected 1 or more.")

    from fsdp_trainer.bench.harness import run_suite
    from fsdp_trainer.bench.page import suite_tables
    from fsdp_trainer.bench.results import comparisons, measured, regressions
    from fsdp_trainer.reporting.document import print_table
    from fsdp_trainer.reporting.wandb_sink import log_tables
    from fsdp_trainer.runtime import hardware

    if suite.needs_gpu and not hardware.count_gpus():
        print(f"Skipped: the suite {suite.name} needs a CUDA or ROCm card, and there is none.")
        return 0
    # Read first, because this run may replace that file.
    baseline = _baseline(args.against, suite, names) if args.against else {}
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        say = partial(print, flush=True)
        results = run_suite(suite, names, args.out, repeats=args.repeats, say=say)
    except KeyboardInterrupt:
        log.info("Interrupted. Run the same command to continue.")
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)

    tables, cases = suite_tables(results), measured(results)
    for table in tables.values():
        print()
        print_table(table, without={"Settings"})
    print(f"\nWrote {args.out / suite.name}.json")
    if args.wandb:
        log_tables(args.out, args.wandb, suite.name, results["environment"], tables)
    problems = [f"{name}: failed" for name in names if cases[name].status == "failed"]
    problems += [
        f"{pair.subject.name}: its first loss is not that of {pair.base.name}"
        for pair in comparisons(cases)
        if not (pair.counts or pair.subject.case.predict)
    ]
    for name, old in baseline.items():
        problems += [f"regression: {text}" for text in regressions(cases[name], old)]
    if baseline and not problems:
        print(f"No regression against {args.against}.")
    for problem in problems:
        print(problem)
    return 1 if problems else 0
