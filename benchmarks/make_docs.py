"""Writes docs/benchmarks.md and its picture from everything in benchmarks/results/."""

from __future__ import annotations

from pathlib import Path

from fsdp_trainer.bench import page, pictures
from fsdp_trainer.bench.results import comparisons, measured, read_results
from fsdp_trainer.bench.suite import group_of, suite_names
from fsdp_trainer.reporting.document import Heading, Table, to_markdown

ROOT = Path(__file__).resolve().parents[1]
RESULTS, PAGE = ROOT / "benchmarks" / "results", ROOT / "docs" / "benchmarks.md"
FIRST = ("speed", "speed_others", "speed_moe", "gpu", "continuing", "fit", "large", "sharding")
HEAD = """\
# Benchmarks

`make docs` writes this page from `benchmarks/results/`, where `fsdp-trainer report` finds more
detail. [Benchmarking](benchmarking.md) explains the method and the references.
"""
DETAIL = ("Less idle", "First loss differs by", "Last loss differs by", "MFU", "Loss", "Data wait")
DETAIL += ("Warm-up", "Save", "Micro-batch", "Optimizer")


def command(path: Path, results: dict) -> str:
    """Returns the command that wrote a file, which is named SUITE, SCRIPT or SCRIPT_PART."""
    if results["kind"] == "suite":
        name = results["name"]
        suite = name if name in suite_names() else f"benchmarks/{name}.yaml"
        return f"`fsdp-trainer bench {suite} --out benchmarks/results`. "
    for name, part in ((path.stem, ""), path.stem.rpartition("_")[::2]):
        if (ROOT / (script := f"benchmarks/{name}.py")).exists():
            return f"`{' '.join(filter(None, ['python', script, part]))}`. "
    return ""


def summary(results: dict) -> Table:
    """Returns a suite's comparisons, or if it has none its cases."""
    tables = page.suite_tables(results)
    table = tables.get("comparisons") or tables["cases"]
    kept = [index for index, column in enumerate(table.columns) if column not in DETAIL]
    columns, *rows = ([row[index] for index in kept] for row in (table.columns, *table.rows))
    return Table(columns, rows)


def section(path: Path, results: dict, earlier: list[dict]) -> str:
    """Returns one file's section. A method or a machine that `earlier` has is referred to."""
    if results["kind"] == "suite":
        cases = measured(results)
        groups = dict.fromkeys(map(group_of, cases))
        notes = [f"{group}: {note}" for group in groups if (note := results["notes"].get(group))]
        notes += [
            f"{n}: {one.status}. {one.reason}" for n, one in cases.items() if one.status != "ok"
        ]
        table = summary(results)
    else:
        notes, table = [], page.stored_table(results)
    method, setup = results["method"], None
    for other in reversed(earlier):
        if method and other["method"] == results["method"]:
            method = f"The method is that of “{other['title']}”."
        if page.setup_of(other) == page.setup_of(results):
            setup = f"the setup of “{other['title']}”"
    text = to_markdown([method]).replace("\n", " ").lstrip()
    text += command(path, results) + to_markdown([page.provenance(results, setup)])
    listed = "".join(f"- {to_markdown([note])}" for note in notes)
    parts = [to_markdown([Heading(results["title"])]), text, listed, to_markdown([table])]
    return "\n".join(filter(None, parts))


def render(folder: Path, out: Path) -> str:
    """Returns the page's text, and writes its picture beside `out`."""
    order = {name: index for index, name in enumerate(FIRST)}
    paths = sorted(folder.glob("*.json"), key=lambda p: (order.get(p.stem, len(order)), p.stem))
    files = {path: read_results(path) for path in paths}
    suites = [results for results in files.values() if results["kind"] == "suite"]
    parts = [HEAD]
    if suites:
        picture = pictures.ratios(comparisons(measured(suites[0])))
        parts.append(to_markdown([*picture, page.LEGEND], out))
    for index, (path, results) in enumerate(files.items()):
        parts.append(section(path, results, list(files.values())[:index]))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(RESULTS, PAGE), encoding="utf-8")
    print(f"Wrote {PAGE.relative_to(ROOT)}")
