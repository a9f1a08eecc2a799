"""Measures how much sooner `gpt-124m-fast` reaches a loss than `gpt-124m` with a tuned rate.

Both recipes are shrunk to what two cores can train. Each core takes a run, and `--work` keeps the
finished ones, so an interrupted part goes on where it stopped. Only the end of `final` times
anything, and needs an idle machine.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median

import english

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.config.load import dump_recipe, load_recipe
from fsdp_trainer.reporting.charts import picture
from fsdp_trainer.runtime import hardware

ROOT = Path(__file__).resolve().parents[1]
BASELINE, FAST = "gpt-124m", "gpt-124m-fast"
SEEDS, BLOCKS, HEAD, ROWS, LENGTH, STEPS = (0, 1, 2), 3, 32, 32, 128, 600
SMALL, LARGE = 96, 192
FIRST_RATES = {SMALL: 9e-3, LARGE: 6e-3}
WARMUP = 0.42  # gpt-124m's 2,000 steps of 4,769.
TIMED_ROUNDS, TIMED_STEPS = 5, 8
WIDTHS, FACTORS = (64, 128, 384), (0.5, 1, 2, 4)
BRIEF = ("model.n_layers=1", "train.steps=150", "train.global_batch=16", "eval.every=150")
ABLATIONS = {
    "None": (),
    "No QK norm": ("model.qk_norm=false",),
    "No zero initialisation": ("model.zero_init=false",),
    "No warm-up of momentum": ("optim.momentum_warmup=0",),
    "A cosine for WSD": ("optim.schedule=cosine",),
    "A fifth fewer tokens": ("train.steps=240",),
    "Twice the rate": ("optim.lr=0.06",),
    "Twice the rate, and no QK norm": ("optim.lr=0.06", "model.qk_norm=false"),
}


@dataclass(frozen=True)
class Run:
    recipe: str
    width: int
    seed: int = 0
    changes: tuple[str, ...] = ()


def train(recipe: str, overrides: list[str]) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        out = fsdp_trainer.train(recipe, [*overrides, f"out={folder}/run"]).out
        return list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))


def workers(count: int, threads: int) -> ProcessPoolExecutor:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    return ProcessPoolExecutor(count, get_context("spawn"))


class Bench:
    def __init__(self, work: Path, steps: int) -> None:
        self.work, self.steps, self.data = work, steps, english.prepare(work)

    def overrides(self, run: Run) -> list[str]:
        steps = self.steps if run.recipe == BASELINE else self.steps // 2
        return [
            *self.data,
            *("device=cpu", "precision=fp32", "compile=true", f"seed={run.seed}"),
            *(f"model.d_model={run.width}", f"model.n_heads={run.width // HEAD}"),
            *(f"model.n_layers={BLOCKS}", f"data.seq_len={LENGTH}", f"train.steps={steps}"),
            *(f"train.global_batch={ROWS}", f"train.micro_batch={ROWS // 2}"),
            *(f"eval.every={steps // 5}", "eval.tokens=65536", "checkpoint.every=0", "log.every=1"),
            *([f"optim.warmup={WARMUP}"] if run.recipe == BASELINE else []),
            *run.changes,
        ]

    def curve(self, run: Run) -> list[tuple[int, float]]:
        """Returns the validation loss by step, up to the end of the run."""
        config = load_recipe(run.recipe, self.overrides(run))
        file = self.work / f"{hashlib.sha256(dump_recipe(config).encode()).hexdigest()[:16]}.json"
        if not file.exists():
            scored = (r for r in train(run.recipe, self.overrides(run)) if r["kind"] == "eval")
            points = {r["step"]: round(r["val_loss"], 4) for r in scored}
            if config.train.steps not in points:
                raise SystemExit("A run was stopped before its end.")
            file.write_text(json.dumps(list(points.items())))
        return json.loads(file.read_text())

    def losses(self, runs: list[Run]) -> dict[Run, float]:
        with workers(hardware.count_cores(), 1) as pool:
            curves = pool.map(self.curve, runs)
            return {run: curve[-1][1] for run, curve in zip(runs, curves, strict=True)}

    def step_seconds(self, runs: list[Run], threads: int) -> list[float]:
        """The runs take turns, so that a machine whose speed drifts treats them alike."""
        short = [f"train.stop_after={TIMED_STEPS + 2}", "eval.every=0"]
        seconds = [[] for _ in runs]
        with workers(1, threads) as pool:
            for _ in range(TIMED_ROUNDS):
                for run, own in zip(runs, seconds, strict=True):
                    records = pool.submit(train, run.recipe, self.overrides(run) + short).result()
                    rates = [r["tok_per_s"] for r in records if r["kind"] == "train"]
                    own += [ROWS * LENGTH / rate for rate in rates[-TIMED_STEPS:]]
        return [median(own) for own in seconds]


def at_rate(width: int, rate: float, seed: int = 0) -> Run:
    return Run(BASELINE, width, seed, (f"optim.lr={rate}",))


def best_rate(losses: dict[float, float]) -> float:
    return min(losses, key=lambda rate: (losses[rate], -rate))


def tuned(bench: Bench, width: int) -> dict[float, float]:
    """Returns the baseline's loss by its rate, doubled or halved until the best is not an end."""
    rates = [FIRST_RATES[width] * factor for factor in (0.5, 1, 2)]
    while True:
        losses = bench.losses([at_rate(width, rate) for rate in rates]).values()
        found = dict(zip(rates, losses, strict=True))
        if rates[0] < (best := best_rate(found)) < rates[-1]:
            return found
        rates = sorted([*rates, best / 2 if best == rates[0] else best * 2])


def spread(losses: list[float]) -> str:
    return f"{mean(losses):.3f} ({min(losses):.3f}–{max(losses):.3f})"


def plot(sizes: dict[int, dict], path: Path) -> None:
    def panel(width: int, unit: str):
        def draw(axes) -> None:
            for colour, (name, side) in enumerate(sizes[width]["sides"].items()):
                scale = ROWS * LENGTH / 1e6 if unit == "Millions of tokens" else side["seconds"][0]
                for seed, curve in enumerate(side["curves"]):
                    steps, losses = zip(*curve, strict=True)
                    style = {"color": f"C{colour}", "marker": ".", "label": None if seed else name}
                    axes.plot([scale * step for step in steps], losses, **style)
            target = mean(curve[-1][1] for curve in sizes[width]["sides"][BASELINE]["curves"])
            axes.axhline(target, color="grey", linestyle=":")
            axes.set(title=f"Width {width}", xlabel=unit, ylabel="Validation loss", xlim=(0, None))
            axes.legend(frameon=False)

        return draw

    units = ("Millions of tokens", "Seconds on one thread")
    path.write_bytes(picture("", [panel(w, unit) for w in sizes for unit in units]).png)


def final(bench: Bench, image: Path) -> dict:
    sizes, sides, rows = {}, {}, []
    for width in (SMALL, LARGE):
        sweep = tuned(bench, width)
        sizes[width] = {"sweep": sweep, "rate": best_rate(sweep), "sides": {}}
        sides[width, BASELINE] = [at_rate(width, sizes[width]["rate"], seed) for seed in SEEDS]
        sides[width, FAST] = [Run(FAST, width, seed) for seed in SEEDS]
    bench.losses([run for runs in sides.values() for run in runs])
    firsts, threads = [runs[0] for runs in sides.values()], (1, hardware.count_cores())
    timings = zip(*(bench.step_seconds(firsts, count) for count in threads), strict=True)
    for ((width, name), runs), seconds in zip(sides.items(), timings, strict=True):
        curves = [bench.curve(run) for run in runs]
        sizes[width]["sides"][name] = {"curves": curves, "seconds": seconds}
        steps, rate = curves[0][-1][0], load_recipe(name, runs[0].changes).optim.lr
        usual = sizes[width]["sides"][BASELINE]["seconds"]
        times = [
            f"{steps * own:.0f} ({steps * own / (bench.steps * theirs):.0%})"
            for own, theirs in zip(seconds, usual, strict=True)
        ]
        loss = spread([curve[-1][1] for curve in curves])
        rows.append([width, name, f"{rate:g}", f"{steps * ROWS * LENGTH / 1e6:.2f}M", loss, *times])
    plot(sizes, image)
    columns = ["Width", "Recipe", "Rate", "Tokens", "Validation loss (range of seeds)"]
    return {
        "title": "Time to a loss",
        "method": (
            f"Each recipe, with {BLOCKS} blocks and heads of {HEAD}, finishes its own schedule on "
            f"the English of five Debian packages: {len(SEEDS)} seeds, a vocabulary of "
            f"{english.VOCABULARY:,}, steps of {ROWS} × {LENGTH} tokens, fp32, compiled. The "
            "baseline keeps its share of warm-up, and has the best rate at each width, to a factor "
            f"of 2. Width {LARGE} chose no setting. Seconds are the steps times the median of "
            f"{TIMED_ROUNDS * TIMED_STEPS} steps, timed in turns on an idle machine."
        ),
        "columns": [*columns, *(f"Seconds, {count} thread(s)" for count in threads)],
        "rows": rows,
        "data": sizes,
    }


def ablation(bench: Bench, _: Path) -> dict:
    runs = {name: [Run(FAST, SMALL, s, own) for s in SEEDS] for name, own in ABLATIONS.items()}
    adamw = ("optim.name=adamw", f"optim.lr={FIRST_RATES[SMALL]}", f"optim.warmup={WARMUP}")
    runs["AdamW as in the baseline, with no zero initialisation; one seed"] = [
        Run(FAST, SMALL, 0, adamw)
    ]
    losses = bench.losses([run for own in runs.values() for run in own])
    return {
        "title": "What each part of the fast recipe gives",
        "method": f"The fast run of “Time to a loss” at width {SMALL}, with one change.",
        "columns": ["Change", "Validation loss (range of seeds)"],
        "rows": [[name, spread([losses[run] for run in own])] for name, own in runs.items()],
    }


def widths(bench: Bench, _: Path) -> dict:
    rates = [load_recipe(FAST).optim.lr * factor for factor in FACTORS]
    runs = {w: [Run(FAST, w, 0, (*BRIEF, f"optim.lr={rate}")) for rate in rates] for w in WIDTHS}
    losses = bench.losses([run for own in reversed(runs.values()) for run in own])
    return {
        "title": "The fast recipe's rate across widths",
        "method": (
            "The validation loss of one block and one seed, after 150 steps of 16 × "
            f"{LENGTH} tokens on the data of “Time to a loss”."
        ),
        "columns": ["Width", *(f"optim.lr={rate:g}" for rate in rates)],
        "rows": [[w, *(f"{losses[run]:.3f}" for run in own)] for w, own in runs.items()],
    }


def main() -> None:
    parts = {"final": final, "ablation": ablation, "widths": widths}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--steps", type=int, default=STEPS, help="the baseline's")
    parser.add_argument("--work", type=Path, default=ROOT / "runs" / "time_to_loss")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "img" / "time_to_loss.png")
    args = parser.parse_args()
    table = parts[args.part](Bench(args.work, args.steps), args.plot)
    save_table(args.out / f"time_to_loss_{args.part}.json", **table)


if __name__ == "__main__":
    main()
