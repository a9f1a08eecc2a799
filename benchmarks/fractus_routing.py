"""How many of 128 experts each step uses, in the block that uses fewest."""

import argparse
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.hardware import count_cores

SETTINGS = {
    "the original's SGD at 1e-3": ["optim.name=sgd", "optim.warmup=0", "optim.schedule=constant"],
    "AdamW at 1e-3": [],
    "AdamW at 1e-3, model.balance_weight=1": ["model.balance_weight=1"],
}


def trial(overrides, steps):
    torch.set_num_threads(1)
    fixed = ["model.n_experts=128", "precision=fp32", "device=cpu", "eval.every=0", "log.every=1"]
    with tempfile.TemporaryDirectory() as out:
        run = [f"out={out}", f"train.steps={steps}", *fixed, *overrides]
        fsdp_trainer.train("fractus-tiny", run)
        return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def row(label, records):
    used = [record["experts_used"] for record in records]
    losses = (f"{records[at]['loss']:.2f}" for at in (0, -1))
    return [label, used[0], min(used), round(statistics.median(used)), used[-1], *losses]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few steps, to try the script")
    parser.add_argument("--out", default=Path(__file__).parent / "results/fractus_routing.json")
    args = parser.parse_args()
    steps = 3 if args.quick else 150
    with ProcessPoolExecutor(count_cores(), multiprocessing.get_context("spawn")) as pool:
        trials = list(pool.map(trial, SETTINGS.values(), [steps] * len(SETTINGS)))
    save_table(
        args.out,
        title="Fractus: experts in use",
        method=(
            f"fractus-tiny with 128 experts, for {steps} steps of 1,024 bytes of Python's "
            "manual, with one seed. A figure counts the experts that got a token in one step, in "
            "the block that used fewest; 116 is 90%. ln V is 5.55."
        ),
        columns=["Optimizer", "First", "Least", "Median", "Last", "First loss", "Last loss"],
        rows=[row(label, records) for label, records in zip(SETTINGS, trials, strict=True)],
    )


if __name__ == "__main__":
    main()
