"""Writes an HTML or Markdown page on runs or on benchmark results."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="RUN_OR_RESULTS",
        help="a run folder (local or s3://), a results file of `bench`, or a folder of such files",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="ends in .html or .md (default: report.html)",
    )


def run(args: argparse.Namespace) -> None:
    from fsdp_trainer.bench.page import describe_results
    from fsdp_trainer.bench.results import Json, read_results
    from fsdp_trainer.reporting import jsonl
    from fsdp_trainer.reporting.document import write_page
    from fsdp_trainer.reporting.runs import describe_runs, read_run

    remote.require_local(args.out, "--out")
    runs = []
    results: list[Json] = []
    for path in args.inputs:
        folder = path.parent if path.name == jsonl.FILE else path
        if remote.is_url(folder):
            url = remote.Url.parse(folder)
            remote.local_if_there(url / "config.yaml")
            runs.append(replace(read_run(remote.local(url / jsonl.FILE).parent), name=str(url)))
        elif (folder / jsonl.FILE).is_file():
            runs.append(read_run(folder))
        elif files := [path] if path.is_file() else sorted(path.glob("*.json")):
            results += map(read_results, files)
        else:
            raise UserError(
                f"{path}: has neither a {jsonl.FILE} nor benchmark results. "
                "Name a run's folder, or a JSON file that `bench` wrote."
            )
    blocks = describe_runs(runs) if runs else []
    if results:
        blocks += describe_results(results)
    write_page(args.out, "Training report" if runs else "Benchmark report", blocks)
    print(f"Wrote {args.out}")
