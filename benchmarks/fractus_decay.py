"""Validation loss of fractus-tiny for each model.state_decay: the trial behind its default."""

import argparse
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.hardware import count_cores

ROOT = Path(__file__).resolve().parents[1]
DECAYS = (0.0, 0.5, 0.9, 1.0)
ROWS, LENGTH = 2, 128


def validation_loss(decay, seed, steps):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "out": f"{folder}/run",
            "seed": seed,
            "device": "cpu",
            "precision": "fp32",
            "compile": "false",
            "model.state_decay": decay,
            "train.steps": steps,
            "train.global_batch": ROWS,
            "data.seq_len": LENGTH,
            "eval.every": steps,
            "eval.tokens": 16384,
            "checkpoint.every": 0,
            "log.every": 0,
        }
        overrides = [f"{key}={value}" for key, value in settings.items()]
        return fsdp_trainer.train("fractus-tiny", overrides).val_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few steps, to try the script")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=1, help="runs for each decay")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/fractus_decay.json")
    args = parser.parse_args()
    steps, seeds = 50 if args.quick else args.steps, range(args.seeds)

    with ProcessPoolExecutor(count_cores(), multiprocessing.get_context("spawn")) as pool:
        jobs = {d: [pool.submit(validation_loss, d, seed, steps) for seed in seeds] for d in DECAYS}
        losses = {decay: [job.result() for job in started] for decay, started in jobs.items()}

    columns = ["state_decay", *(f"Loss, seed {seed}" for seed in seeds), "Mean"]
    rows = [
        [f"{decay:g}", *(f"{loss:.3f}" for loss in (*values, statistics.mean(values)))]
        for decay, values in losses.items()
    ]
    for cells in (columns, *rows):
        print("".join(f"{cell:>16}" for cell in cells))
    save_table(
        args.out,
        title="Fractus: decay of the carried state",
        method=(
            f"fractus-tiny takes "
            f"{steps} steps of {ROWS} x {LENGTH} bytes of Python's documentation, in fp32. The "
            "loss is in nats a byte on held-out text, read in lanes with the same decay."
        ),
        columns=columns,
        rows=rows,
        data={"steps": steps, "losses": {str(decay): values for decay, values in losses.items()}},
    )


if __name__ == "__main__":
    main()
