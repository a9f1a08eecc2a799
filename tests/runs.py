"""A tiny recipe, and ways to read what a run wrote."""

import itertools
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import fsdp_trainer

PROGRAM = [sys.executable, "-m", "fsdp_trainer"]
SMALL_GPT = os.path.relpath(Path(__file__).parents[1] / "benchmarks" / "small_gpt.yaml")
VOCABULARY = 131
BACKENDS = ("ddp", "fsdp2", "zero1", "zero2", "zero3")


def write_tokens(path, count=20_000, seed=0):
    tokens = np.random.default_rng(seed).random(count) ** 3 * VOCABULARY
    np.save(path, tokens.astype(np.uint16))
    return str(path)


def tiny(data):
    """Neither 2 nor 3 ranks divide its weights or its batch."""
    return {
        "precision": "fp32",
        "model": {"vocab_size": VOCABULARY, "d_model": 20, "n_layers": 2, "n_heads": 2, "d_ff": 31},
        "data": {"train": str(data), "seq_len": 16},
        "train": {"steps": 4, "global_batch": 5, "micro_batch": 2},
        "optim": {"lr": 1e-2, "weight_decay": 0.1, "clip": 0.5, "warmup": 2},
        "eval": {"every": 0},
        "log": {"every": 1},
    }


def records(out, kind="train"):
    lines = Path(out, "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def curve(out):
    return np.array([[r["loss"], r["grad_norm"]] for r in records(out)], dtype=float)


def train(data, out, *overrides, **options):
    return fsdp_trainer.train(tiny(data), [f"out={out}", *overrides], **options)


def command(data, out, *words):
    recipe = Path(f"{out}.yaml")
    recipe.write_text(json.dumps(tiny(data)))
    return ["train", str(recipe), f"out={out}", *words]


def saved_steps(out):
    return sorted(path.name for path in Path(out, "checkpoints").iterdir())


def steps_logged(out):
    path = out / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def signal_during_third_read(run):
    """That read asks this process to stop after step 2, and then never returns."""
    read, calls = run.data.read, itertools.count(1)

    def hanging(*shape):
        if next(calls) < 3:
            return read(*shape)
        while run.progress.step < 2:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGUSR1)
        return threading.Event().wait()

    run.data.read = hanging
