"""Writes docs/benchmarks.md and its picture from everything in benchmarks/results/."""

from __future__ import annotations

from pathlib import Path

from fsdp_trainer.bench import page, pictures
from fsdp_trainer.bench.results import comparisons, measured, read_results
from fsdp_trainer.bench.suite import suite_names
from fsdp_trainer.reporting.document import Heading, Table, to_markdown

ROOT = Path(__file__).resolve().parents[1]
RESULTS, PAGE = ROOT / "benchmarks" / "results", ROOT / "docs" / "benchmarks.md"
FIRST = ("speed", "speed_smollm2", "speed_moe", "gpu", "continuing", "reference", "fit", "large")
FIRST += ("sharding", "backends")
HEAD = """\
# Benchmarks

`make docs` writes this page from `benchmarks/results/`, where `fsdp-trainer report` finds more
detail. [Benchmarking](benchmarking.md) explains the method and the references.
"""
DETAIL = ("Less idle", "First loss differs by", "Last loss differs by", "MFU", "Loss", "Data wait")
DETAIL += ("Warm-up", "Save", "Micro-batch", "Optimizer")


def command(path: Path, results: dict) -> str:
    """A file is named after its suite or script, and then maybe the part that it holds."""
    if results["kind"] == "suite":
        name = results["name"]
        suite = name if name in suite_names() else f"benchmarks/{name}.yaml"
        return f"`fsdp-trainer bench {suite} --out benchmarks/results`. "
    for name, part in ((path.stem, ""), path.stem.partition("_")[::2]):
        if (ROOT / (script := f"benchmarks/{name}.py")).exists():
            return f"`{' '.join(filter(None, ['python', script, part]))}`. "
    return ""


def summary(results: dict) -> Table:
    """A suite's comparisons, or if it has none its cases."""
    tables = page.suite_tables(results)
    table = tables.get("comparisons") or tables["cases"]
    kept = [index for index, column in enumerate(table.columns) if column not in DETAIL]
    columns, *rows = ([row[index] for index in kept] for row in (table.columns, *table.rows))
    return Table(columns, rows)


def section(path: Path, results: dict) -> str:
    parts = [to_markdown([Heading(results["title"])])]
    if results["kind"] == "suite":
        cases = measured(results)
        groups = dict.fromkeys(name.rpartition("/")[0] for name in cases)
        notes = [f"{group}: {note}" for group in groups if (note := results["notes"].get(group))]
        notes += [
            f"{n}: {one.status}. {one.reason}" for n, one in cases.items() if one.status != "ok"
        ]
        table = summary(results)
    else:
        notes, table = [], page.stored_table(results)
    method = to_markdown([results["method"]]).replace("\n", " ").lstrip()
    source = command(path, results) + to_markdown([page.provenance(results)])
    parts += [method + source, "".join(f"- {to_markdown([note])}" for note in notes)]
    return "\n".join(filter(None, [*parts, to_markdown([table])]))


def render(folder: Path, out: Path) -> str:
    """The page's text. Its picture is written beside `out`."""
    order = {name: index for index, name in enumerate(FIRST)}
    paths = sorted(folder.glob("*.json"), key=lambda p: (order.get(p.stem, len(order)), p.stem))
    files = {path: read_results(path) for path in paths}
    suites = [results for results in files.values() if results["kind"] == "suite"]
    parts = [HEAD]
    if not any(results["environment"]["hardware"]["gpus"] for results in files.values()):
        parts[0] += "**Nothing on this page was measured on a GPU.**\n"
    if suites:
        picture = pictures.ratios(comparisons(measured(suites[0])))
        parts.append(to_markdown([*picture, page.LEGEND], out))
    return "\n".join(parts + [section(path, results) for path, results in files.items()])


if __name__ == "__main__":
    PAGE.write_text(render(RESULTS, PAGE), encoding="utf-8")
    print(f"Wrote {PAGE.relative_to(ROOT)}")
