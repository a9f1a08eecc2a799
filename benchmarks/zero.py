"""Measures Adafactor beside AdamW under ZeRO-2, and holds the memory that it saves against `plan`.

python benchmarks/zero.py   The machine must be idle.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from ranks import on_ranks

from fsdp_trainer import load_recipe
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.planner.answers import plan
from fsdp_trainer.planner.usage import Target
from fsdp_trainer.training import builder, loop

RESULTS = Path(__file__).parent / "results"
RANKS, LENGTH, ROWS = 2, 256, 8
ORDER = ("adamw", "adafactor", "adafactor", "adamw")


def recipe(optimizer, width, steps):
    model = {"vocab_size": 4096, "d_model": width, "n_layers": 4, "n_heads": width // 64}
    settings = {"device": "cpu", "precision": "fp32", "compile": False, "backend.name": "zero2"}
    settings |= {"data.train": "pydoc", "data.tokenizer": "bytes", "data.seq_len": LENGTH}
    settings |= {"train.global_batch": ROWS, "train.micro_batch": 2, "train.steps": steps + 1}
    settings |= {"optim.name": optimizer, "eval.every": 0, "log.every": 1}
    # Freed memory that is kept for reuse would hide some of the difference.
    return load_recipe({"model": model}, settings | {"memory.host_cache_mib": 0})


def train(optimizer, width, steps, out):
    with builder.training(recipe(optimizer, width, steps).changed({"out": out})) as run:
        run.final_save = False
        loop.train(run)


def measure(optimizer, width, steps):
    """Returns the records of the steps after the first."""
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(RANKS, train, optimizer, width, steps, f"{folder}/run")
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["kind"] == "train"][1:]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each launch")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    records = {name: [] for name in ORDER}
    for name in ORDER:
        records[name] += measure(name, args.width, args.steps)
    found = {
        name: (
            median(record["tok_per_s"] for record in steps),
            max(record["peak_mem_bytes"] for record in steps) / 2**20,
            plan(recipe(name, args.width, args.steps), Target(RANKS))["device_peak_bytes"] / 2**20,
        )
        for name, steps in records.items()
    }
    speed, peak, planned = found["adamw"]
    rows = [
        [name, a, f"{a / speed:.2f}×", round(b), round(peak - b), round(planned - c)]
        for name, (a, b, c) in found.items()
    ]
    print(*rows, sep="\n")
    save_table(
        args.out / "zero.json",
        title="Adafactor under ZeRO-2",
        method=(
            f"A gpt of width {args.width} and 4 blocks in fp32, on {RANKS} ranks, with steps of "
            f"{ROWS}×{LENGTH} tokens. Fresh launches alternate A B B A, each timing {args.steps} "
            "steps after the first. The peak is the fuller rank's resident memory."
        ),
        columns=["Optimizer", "tok/s", "Speed", "Peak, MiB", "Saved, MiB", "Saved in plan"],
        rows=rows,
    )


if __name__ == "__main__":
    main()
