"""Fractus through the real loop beside its direct form, and the best batch that fits a card."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import fractus_direct
import numpy as np
import torch

from fsdp_trainer import build, hardware, loop
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.contracts import DTYPES
from fsdp_trainer.models.fractus.model import skeleton
from fsdp_trainer.tensors import read_whole

ROOT = Path(__file__).resolve().parents[1]
GIB = 1 << 30
BUDGET = 13.6 * GIB
LENGTH = 128
BATCHES = (8, 12, 16)
TOY = ["model.vocab_size=512", "model.d_model=80", "model.expert_width=32", "model.expert_rank=8"]


class Steps:
    """When each step ended, and its loss. It is also a sink for the real loop."""

    def __init__(self):
        self.ends, self.losses = [], []

    def add(self, loss):
        self.ends.append(perf_counter())
        self.losses.append(loss)

    def write(self, record):
        if record.kind == "train":
            self.add(record.values["loss"])

    def close(self):
        pass


def run_ours(config, steps):
    with build.training(config) as run:
        run.sinks.append(steps)
        run.final_save = False
        loop.train(run)


def run_direct(config, steps):
    source = skeleton(config.model).initial_weights(config.seed)
    weights = {name: read_whole(source, name).clone().requires_grad_() for name in source.shapes}
    optimizer = torch.optim.SGD(
        weights.values(), config.optim.lr, momentum=config.optim.effective_momentum, fused=True
    )
    tokens, rows = torch.from_numpy(np.load(config.data.train)).long(), config.train.global_batch
    lanes = tokens.unfold(0, config.train.steps * LENGTH + 1, config.train.steps * LENGTH)[:rows]
    batches = ((w[:, :-1], w[:, 1:]) for w in lanes.unfold(1, LENGTH + 1, LENGTH).unbind(1))
    autocast = None if config.precision == "fp32" else DTYPES[config.precision]
    for loss, _, _ in fractus_direct.train(
        weights, config.model, batches, optimizer, autocast=autocast
    ):
        steps.add(loss)


def work(job):
    """One measurement, in a process of its own. The first step is not timed."""
    steps, rows = Steps(), job["rows"]
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "out": f"{folder}/run",
            "device": "cpu",
            "precision": "bf16" if hardware.has_bf16(hardware.CPU) else "fp32",
            "compile": "false",
            "model.n_layers": job["blocks"],
            "data.train": f"{folder}/tokens.npy",
            "data.tokenizer": "null",
            "data.shuffle": "false",
            "train.steps": 1 + job["steps"],
            "train.global_batch": rows,
            "train.micro_batch": rows,
            "eval.every": 0,
            "log.every": 1,
        }
        overrides = [f"{key}={value}" for key, value in settings.items()]
        config = load_recipe("fractus-1b", overrides + (TOY if job["quick"] else []))
        count = rows * config.train.steps * LENGTH + 1
        random = np.random.default_rng(0)
        np.save(config.data.train, random.integers(config.model.vocab_size, size=count, dtype="i4"))
        {"ours": run_ours, "direct": run_direct}[job["form"]](config, steps)
    return job | {
        "precision": config.precision,
        "rates": (rows * LENGTH / np.diff(steps.ends)).tolist(),
        "losses": steps.losses,
        "peak": hardware.peak_resident_bytes(),
    }


def measure(**job):
    command = [sys.executable, __file__, "--job", json.dumps(job)]
    result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    print(result, file=sys.stderr)
    return result


def rate(runs):
    return statistics.median(value for run in runs for value in run["rates"])


def row(name, runs, verdict):
    rates = [value for run in runs for value in run["rates"]]
    spread = f"{min(rates):.1f} to {max(rates):.1f}" if len(rates) > 1 else "one step"
    shape = [runs[0]["blocks"], f"{runs[0]['rows']} x {LENGTH}"]
    peak = max(run["peak"] for run in runs)
    return [name, *shape, f"{rate(runs):.1f}", spread, f"{peak / GIB:.1f}", verdict]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a toy model, to try the script")
    parser.add_argument("--blocks", type=int, default=12, help="12 take the direct form 14 GiB")
    parser.add_argument("--rounds", type=int, default=1, help="runs of the direct form")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/fractus_speed.json")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(work(args.job)))
        return
    blocks, full = (2, 2) if args.quick else (args.blocks, 16)

    forms = ["ours", *["direct", "ours"] * args.rounds]
    runs = [measure(form=f, blocks=blocks, rows=2, steps=2, quick=args.quick) for f in forms]
    ours, direct = runs[::2], runs[1::2]
    gap = max(abs(a / b - 1) for a, b in zip(ours[0]["losses"], direct[0]["losses"], strict=True))
    if gap > 2e-3:
        sys.exit(f"The two forms' losses differ by {gap:.1e}, so their speeds do not compare.")
    rows = [
        row("Direct form", direct, "the reference"),
        row("Ours", ours, f"{rate(ours) / rate(direct):.1f}x the direct form"),
    ]

    full_size = []
    for batch in BATCHES[:1] if args.quick else BATCHES:
        full_size.append(measure(form="ours", blocks=full, rows=batch, steps=1, quick=args.quick))
        if full_size[-1]["peak"] > BUDGET:
            break
    fitting = [run for run in full_size if run["peak"] <= BUDGET]
    best = max(fitting, key=lambda run: rate([run]), default=None)
    for run in full_size:
        verdict = "fastest that fits" if run is best else "fits" if run in fitting else "too large"
        rows.append(row("Ours, full size", [run], verdict))

    columns = ["Form", "Blocks", "Tokens a step", "Tok/s", "Range", "Peak GiB", "Result"]
    for cells in (columns, *rows):
        print("".join(f"{cell!s:<16}" for cell in cells))
    save_table(
        args.out,
        title="Fractus beside its direct form",
        method=(
            "The fractus-1b recipe "
            f"({runs[0]['precision']}, SGD, not compiled) on uniform random tokens, from the same "
            "weights, in alternating fresh processes. The direct form gathers expert weights for "
            "each token and materialises S at each position, with torch's fused SGD and default "
            "allocator. Tok/s is the median over the steps after the first, and the forms' losses "
            f"agree within {gap:.0e} (relative). The peak is resident memory; 13.6 GiB fits."
        ),
        columns=columns,
        rows=rows,
        data={"side_by_side": runs, "full_size": full_size},
    )


if __name__ == "__main__":
    main()
