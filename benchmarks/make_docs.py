"""Writes docs/benchmarks.md and its picture from everything in benchmarks/results/."""

from __future__ import annotations

from pathlib import Path

from fsdp_trainer.bench import pictures
from fsdp_trainer.bench.page import LEGEND, describe_file
from fsdp_trainer.bench.results import comparisons, measured, read_results
from fsdp_trainer.bench.suite import suite_names
from fsdp_trainer.reporting.document import to_markdown

ROOT = Path(__file__).resolve().parents[1]
RESULTS, PAGE = ROOT / "benchmarks" / "results", ROOT / "docs" / "benchmarks.md"
FIRST = ("reference", "gpu", "fit", "sharding", "backends", "scaling")
HEAD = """\
# Benchmarks

`python benchmarks/make_docs.py` generates this page from `benchmarks/results/`.
[Benchmarking](benchmarking.md) explains the harness and the references.
"""


def command(path: Path, kind: str) -> str:
    if kind == "suite":
        suite = path.stem if path.stem in suite_names() else f"benchmarks/{path.stem}.yaml"
        return f"fsdp-trainer bench {suite} --out benchmarks/results"
    script = f"benchmarks/{path.stem}.py"
    return f"python {script}" if (ROOT / script).exists() else ""


def render(folder: Path, page: Path) -> str:
    """The page's text. Its picture is written beside `page`."""
    order = {name: index for index, name in enumerate(FIRST)}
    paths = sorted(folder.glob("*.json"), key=lambda p: (order.get(p.stem, len(order)), p.stem))
    files = {path: read_results(path) for path in paths}
    suites = [results for results in files.values() if results["kind"] == "suite"]
    parts = [HEAD]
    if not any(results["environment"]["hardware"]["gpus"] for results in files.values()):
        parts.append("Nothing on this page was measured on a GPU.\n")
    if suites:
        headline = [results for results in suites if results["name"] in FIRST[:2]] or suites
        pairs = [pair for results in headline for pair in comparisons(measured(results))]
        parts.append(to_markdown([*pictures.ratios(pairs), LEGEND], page))
    for path, results in files.items():
        heading, *rest = describe_file(results)
        parts.append(to_markdown([heading]))
        if line := command(path, results["kind"]):
            parts.append(f"```sh\n{line}\n```\n")
        parts.append(to_markdown(rest))
        # A script may have drawn a picture of its own beside its results.
        if (drawn := path.with_suffix(".png")).exists():
            parts.append(f"![{path.stem}](../benchmarks/results/{drawn.name})\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(RESULTS, PAGE), encoding="utf-8")
    print(f"Wrote {PAGE.relative_to(ROOT)}")
