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
from fsdp_trainer.runtime import hardware

ROOT = Path(__file__).resolve().parents[1]
BASELINE, FAST = "gpt-124m", "gpt-124m-fast"
SEEDS, BLOCKS, HEAD, ROWS, LENGTH, STEPS = (0, 1, 2), 3, 32, 32, 128, 600
SMALL, LARGE = 96, 192
FIRST_RATES = {SMALL: 9e-3, LARGE: 6e-3}
WARMUP = 0.42  # gpt-124m's 2,000 steps of 4,769.
TIMED_ROUNDS, TIMED_STEPS = 5, 8
ABLATIONS = {
    "None": (),
    "AdamW for Muon, at the baseline's rate and warm-up": (
        *("optim.name=adamw", f"optim.lr={FIRST_RATES[SMALL]}", f"optim.warmup={WARMUP}"),
    ),
    "No QK norm": ("model.qk_norm=false",),
    "No zero initialisation": ("model.zero_init=false",),
    "No warm-up of momentum": ("optim.momentum_warmup=0",),
    "A cosine for WSD": ("optim.schedule=cosine",),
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
        """Returns the validation loss at five steps, of which the last ends the run."""
        config = dump_recipe(load_recipe(run.recipe, self.overrides(run)))
        file = self.work / f"{hashlib.sha256(config.encode()).hexdigest()[:16]}.json"
        if not file.exists():
            scored = (r for r in train(run.recipe, self.overrides(run)) if r["kind"] == "eval")
            file.write_text(json.dumps([(r["step"], round(r["val_loss"], 4)) for r in scored]))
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
