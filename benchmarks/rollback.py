"""Trains on English with a stretch of random bytes in it, with and without rollbacks."""

import argparse
import json
import pydoc_data.topics
import random
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table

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


def compare(seed: int) -> list[list[object]]:
    rows, losses = [], []
    with tempfile.TemporaryDirectory() as name:
        write_data(folder := Path(name), seed)
        for case, settings in CASES.items():
            paths = {"out": case, "data.val": "val.npy", "data.train": settings["data.train"]}
            overrides = settings | {key: str(folder / path) for key, path in paths.items()}
            with redirect_stdout(StringIO()):
                result = fsdp_trainer.train(RECIPE, overrides | {"seed": seed})
            records = map(json.loads, (result.out / "metrics.jsonl").read_text().splitlines())
            rollbacks = sum(record["kind"] == "rollback" for record in records)
            losses.append(result.val_loss)
            gap = f"{losses[-1] / losses[0] - 1:+.1%}"
            rows.append([seed, case, rollbacks, f"{losses[-1]:.4f}", gap])
            print(*rows[-1], flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=Path(__file__).parent / "results/rollback.json")
    save_table(
        parser.parse_args().out,
        title="Rolling back",
        method=(
            f"A gpt of width 48 takes {STEPS:,} steps of {ROWS} × {LENGTH} bytes of Python's "
            f"reference manual. In the poisoned data, {len(POISONED)} steps from step "
            f"{POISONED[0] + 1} on are random bytes. train.spike_steps is 40."
        ),
        columns=["Seed", "Run", "Rollbacks", "Validation loss", "Against clean"],
        rows=[row for seed in (0, 1) for row in compare(seed)],
    )


if __name__ == "__main__":
    main()
