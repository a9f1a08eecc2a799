"""Holds `plan` against the peaks that the bench suites measured, and fills docs/memory.md's table.

python benchmarks/plan.py                   both; the search for settings takes minutes
python benchmarks/plan.py --keep-settings   reuse the settings that the page already lists
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from time import process_time

from fsdp_trainer.bench.results import Measured, measured, read_results
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.config.schema import Config
from fsdp_trainer.planner.answers import USUAL_CARD, plan
from fsdp_trainer.planner.usage import Target, gib
from fsdp_trainer.reporting.document import Table, print_table

ROOT = Path(__file__).resolve().parents[1]
RESULTS, PAGE = ROOT / "benchmarks" / "results", ROOT / "docs" / "memory.md"
SMALLEST = 100_000_000
CARDS = (1, 2, 4, 8)
RUNS = (
    "gpt-1b",
    "gpt-1b precision=bf16_pure",
    "qwen3-1.7b-cpt",
    "qwen3-1.7b-cpt optim.name=adamw precision=bf16",
    "qwen3-1.7b-dora",
    "fractus-1b",
)
COLUMNS = ("Recipe", "Cards", "Settings that fit", "Device peak", "Host peak", "Figure")
COMPARED = ("Run", "Parameters", "Ranks", "Method", "Measured", "Predicted", "Error")
METHOD = (
    "Every run of our loop with 100M parameters or more in the other results, beside what plan "
    "predicts for its config and device. On a CPU, measured is the fullest rank's peak resident "
    "memory less its idle process; on a GPU, the allocator's reserved peak. Runs with a host "
    "cache are left out, since plan gives only an upper bound for those."
)
_TABLE = re.compile(r"(?<=<!-- table -->\n).*?(?=<!-- end -->)", re.DOTALL)


def real_runs(folder: Path, smallest: int) -> Iterator[tuple[str, Measured]]:
    for path in sorted(folder.glob("*.json")):
        results = read_results(path)
        for name, run in measured(results).items() if results["kind"] == "suite" else ():
            ours = run.status == "ok" and run.case.runner == "ours"
            cached = ours and Config.model_validate(run.config).memory.host_cache_mib
            if ours and not cached and run.runs[0]["params"] >= smallest:
                yield f"{path.stem}: {name.removesuffix('/ours')}", run


def compare(runs: list[tuple[str, Measured]], out: Path) -> None:
    rows, data = [], {}
    for name, run in runs:
        began = process_time()
        answer = plan(Config.model_validate(run.config), Target(run.case.ranks, run.on_gpu))
        real, predicted = run.peak_less_idle, answer["device_peak_bytes"]
        data[name] = {"measured": real, "predicted": predicted, "seconds": process_time() - began}
        shape = [f"{answer['params'] / 1e6:,.0f}M", str(run.case.ranks), answer["method"]]
        rows.append([name, *shape, gib(real), gib(predicted), f"{predicted / real - 1:+.1%}"])
    print_table(Table(COMPARED, rows))
    title = "Predicted and measured memory"
    save_table(out, title=title, method=METHOD, columns=COMPARED, rows=rows, data=data)


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def predicted_lines(runs: tuple[str, ...], cards: tuple[int, ...]) -> Iterator[str]:
    for run in runs:
        recipe, *overrides = run.split()
        for count in cards:
            # Evaluation is far from the peak, and takes time to trace.
            config = load_recipe(recipe, [*overrides, "eval.every=0"])
            if config.train.global_batch < 2 * count:  # Or cards would stand idle.
                config = config.changed({"train.global_batch": 2 * count})
                shown = f"{run} train.global_batch={2 * count}"
            else:
                shown = run
            answer = plan(config, Target(count, card=True), USUAL_CARD)
            settings = f"`{' '.join(answer['overrides'])}`" if answer["overrides"] else "its own"
            peaks = gib(answer["device_peak_bytes"]), gib(answer["host_peak_bytes"])
            fitted = settings if answer["fits"] else "none"
            line = _line(f"`{shown}`", count, fitted, *peaks, "predicted")
            print(line, flush=True)
            yield line


def measured_lines(runs: list[tuple[str, Measured]]) -> Iterator[str]:
    """Whole recipes at full size, with the settings in which they differ from the packaged ones."""
    training = ("precision", "optim.name")
    fitting = ("train.micro_batch", "recompute", "compile")
    for name, run in runs:
        if name.startswith(("fit:", "gpu: fit.")) and run.runs[0]["params"] >= 1e9:
            recipe, config = load_recipe(run.case.recipe or {}), Config.model_validate(run.config)
            changed = [key for key in run.case.set if config.at(key) != recipe.at(key)]
            first, second = (
                [f"{key}={str(config.at(key)).lower()}" for key in keys if key in changed]
                for keys in (training, fitting)
            )
            yield _line(
                f"`{' '.join([str(run.case.recipe), *first])}`",
                run.case.ranks,
                f"`{' '.join(second)}`" if second else "its own",
                gib(run.peak_less_idle),
                "-",
                f"measured on a {'GPU' if run.on_gpu else 'CPU'}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy size; the page is left alone")
    parser.add_argument("--keep-settings", action="store_true", help="skip the search")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the suites' folder")
    parser.add_argument("--out", type=Path, default=RESULTS / "plan.json")
    args = parser.parse_args()
    runs = list(real_runs(args.results, 0 if args.quick else SMALLEST))
    if runs:
        compare(runs, args.out)
    else:
        print(f"{args.results} holds no measured runs. Run `bench fit` and `bench backends` first.")
    if args.quick:
        list(predicted_lines(("demo",), (1,)))
        return
    if args.keep_settings:
        lines = [line for line in PAGE.read_text().splitlines() if line.endswith("| predicted |")]
    else:
        lines = list(predicted_lines(RUNS, CARDS))
    head = [_line(*COLUMNS), _line(*["---"] * len(COLUMNS))]
    table = "".join(f"{line}\n" for line in [*head, *measured_lines(runs), *lines])
    PAGE.write_text(_TABLE.sub(lambda _: table, PAGE.read_text()))
    print(f"Wrote {PAGE.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
