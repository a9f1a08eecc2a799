"""Measures a run's memory and speed, and what `plan` predicts. Each has its own process."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from fsdp_trainer.bench.harness import run_suite
from fsdp_trainer.bench.results import Measured, measured
from fsdp_trainer.bench.suite import Case, Suite
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json
from fsdp_trainer.errors import UserError
from fsdp_trainer.reporting.text import gib, rate

_ON_A_GPU: Json = {"train.global_batch": 16, "train.micro_batch": 4}
_ON_A_CPU: Json = {"model.n_layers": 2, "model.vocab_size": 4096, "data.seq_len": 128}
_ON_A_CPU |= {"train.global_batch": 2, "train.micro_batch": 2}


def run_cases(cases: Mapping[str, Case], folder: Path) -> list[Measured]:
    named = {f"check/{name}": case for name, case in cases.items()}
    suite = Suite("check", "", "", needs_gpu=False, notes={}, cases=named)
    return list(measured(run_suite(suite, list(named), folder, say=lambda _: None)).values())


def planned(run: Measured, folder: Path) -> Json:
    recipe = folder / "planned.yaml"
    recipe.write_text(json.dumps(run.config))
    words = ["plan", str(recipe), "--world-size", str(run.case.ranks), "--json"]
    command = [sys.executable, "-m", "fsdp_trainer", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"plan failed: {done.stderr.strip()[-500:]}")
    answer: Json = json.loads(done.stdout.splitlines()[-1])
    return answer


def beside_the_plan(config: Config, on_gpu: bool, compiled: bool, folder: Path) -> dict[str, str]:
    """Returns rows for the summary, from a few steps of `gpt-124m` on one device."""
    settings = {"device": config.device, "kernels": config.kernels, "compile": compiled}
    settings |= _ON_A_GPU if on_gpu else _ON_A_CPU
    case = Case(recipe="gpt-124m", set=settings, warmup=2 if on_gpu else 1)
    (run,) = run_cases({"ours": case}, folder)
    name = "gpt-124m" if on_gpu else "2 blocks of gpt-124m"
    if run.status != "ok":
        return {"Measured run": f"{name}: {run.status}: {run.reason}"}
    plan = planned(run, folder)
    return {
        "Measured run": f"{name}, {run.config['precision']}{', compiled' * compiled}, one rank",
        "Memory": f"{gib(run.peak_less_idle)} measured, {gib(plan['device_peak_bytes'])} planned",
        "Tokens a second": f"{rate(run.speed)} measured, {rate(plan['tok_per_s'])} planned",
    }
