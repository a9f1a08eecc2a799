"""Trains on English with a stretch of random bytes in it, with and without rollbacks.

    python benchmarks/rollback.py [SEED ...]

Each line gives the final validation loss, and its ratio to that of the run on clean data.
"""

import json
import pydoc_data.topics
import random
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np

import fsdp_trainer

ROWS, LENGTH, STEPS = 16, 32, 1000
POISONED = range(700, 780)
RECIPE = {
    "precision": "fp32",
    "model": {"d_model": 48, "n_layers": 2, "n_heads": 2},
    "data": {"tokenizer": "bytes", "seq_len": LENGTH, "shuffle": False},
    "train": {"steps": STEPS, "global_batch": ROWS, "micro_batch": ROWS, "spike_steps": 40},
    "optim": {"lr": 6e-3, "warmup": 0.05, "final_lr_ratio": 0.1},
    "checkpoint": {"every": 100},
    "eval": {"every": STEPS},
}
CASES = {
    "clean": {"data.train": "clean.npy", "train.rollbacks": 3},
    "poisoned, rollbacks": {"data.train": "poisoned.npy", "train.rollbacks": 3},
    "poisoned, unguarded": {"data.train": "poisoned.npy", "train.spike_size": 0},
}


def write_data(folder: Path, seed: int) -> None:
    """Lines are shuffled here, so that the poison stays in one place."""
    lines = sorted(set("\n".join(pydoc_data.topics.topics.values()).splitlines()))
    random.Random(seed).shuffle(lines)
    ids = np.frombuffer("\n".join(lines).encode(), np.uint8).astype(np.uint16)
    np.save(folder / "val.npy", ids[:20_000])
    ids = np.resize(ids[20_000:], 2 * STEPS * ROWS * LENGTH)
    np.save(folder / "clean.npy", ids)
    steps = ids.reshape(-1, ROWS * LENGTH)
    steps[POISONED] = np.random.default_rng(seed).integers(0, 256, steps[POISONED].shape)
    np.save(folder / "poisoned.npy", ids)


def compare(seed: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, losses = Path(name), []
        write_data(folder, seed)
        for case, settings in CASES.items():
            paths = {"out": case, "data.val": "val.npy", "data.train": settings["data.train"]}
            overrides = settings | {key: str(folder / path) for key, path in paths.items()}
            with redirect_stdout(StringIO()):
                result = fsdp_trainer.train(RECIPE, overrides | {"seed": seed})
            records = map(json.loads, (result.out / "metrics.jsonl").read_text().splitlines())
            rollbacks = sum(record["kind"] == "rollback" for record in records)
            losses.append(result.val_loss)
            ratio = losses[-1] / losses[0]
            print(f"seed {seed}  {case:<20} {losses[-1]:.4f}  {ratio:.4f}  {rollbacks} rollback(s)")


if __name__ == "__main__":
    for word in sys.argv[1:] or ["0"]:
        compare(int(word))
