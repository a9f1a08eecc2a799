"""Runs every comparison on these ranks, and prints a line for each backend as it finishes."""

from __future__ import annotations

import logging
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp

import torch

from fsdp_trainer import hardware
from fsdp_trainer.check.compare import (
    CASES,
    COMPILED,
    SPLIT,
    SPLIT_LAYOUTS,
    TOLERANCES,
    Comparison,
    Variant,
    layouts,
)
from fsdp_trainer.check.reference import STEPS
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json
from fsdp_trainer.distributed.world import connect
from fsdp_trainer.registry import BACKENDS


def run_checks(config: Config, overrides: Sequence[str] = ()) -> bool:
    """Whether everything that could be run was right."""
    world = connect(config)
    # transformers imports DeepSpeed before we do, and it would announce its guess.
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)

    def say(first: str, cells: Sequence[str] = ()) -> None:
        if world.rank == 0:
            print(f"{first:<26}{''.join(f'{cell:>9}' for cell in cells)}".rstrip(), flush=True)

    say(
        f"{world.size} x {hardware.device_name(world.device)} over "
        f"{hardware.collective_backend(world.device)}, torch {torch.__version__}.\n"
        f"Largest relative difference from plain PyTorch in loss or gradient norm, {STEPS} steps."
    )
    logging.getLogger("fsdp_trainer").setLevel(logging.WARNING)
    # It would warn of the experts that the reference leaves idle on purpose.
    logging.getLogger("fsdp_trainer.loop.meter").setLevel(logging.ERROR)
    # On several nodes, the working folder is the likeliest to be shared.
    parent = None if world.local_size == world.size else "."
    folder = Path(world.first(lambda: mkdtemp(prefix="fsdp-trainer-check-", dir=parent)))

    def table(cases: Sequence[Variant], rows: dict[str, Json]) -> bool:
        cases = [c for c in cases if c.precision != "bf16" or hardware.runs_bf16(world.device)]
        settings, right = [*overrides, f"compile={str(cases[0].compiled).lower()}"], True
        for field in ("model", "optimizer", "precision"):
            say("", [getattr(case, field) for case in cases])
        say("allowed", [f"{TOLERANCES[case.precision]:.0e}" for case in cases])
        for label, backend in rows.items():
            if not find_spec(library := BACKENDS[backend["name"]].library):
                say(f"{label:<26}not run: {library} is not installed")
                continue
            if world.rank == 0 and sys.stdout.isatty():
                print(f"{label} ...", end="\r", flush=True)
            errors = [comparison.error(backend, case, settings) for case in cases]
            passed = all(e <= TOLERANCES[c.precision] for e, c in zip(errors, cases, strict=True))
            say(label, [*(f"{error:.1e}" for error in errors), "ok" if passed else "WRONG"])
            right &= passed
        return right

    # Compiling takes minutes on a CPU, so there it has to be asked for.
    on_gpu = hardware.gpu(world.device) is not None and hardware.can_compile(world.device)
    try:
        comparison = Comparison(world, folder.absolute())
        right = table(CASES, layouts(world.size))
        if world.size % 2 == 0:
            right &= table(SPLIT, SPLIT_LAYOUTS)
        if on_gpu if config.compile == "auto" else config.compile:
            defaults = {f"{name}, compiled": {"name": name} for name in BACKENDS}
            right &= table(COMPILED, defaults)
        else:
            say("Compiled runs were not checked. Add compile=true for them.")
    finally:
        if world.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
    say("Every backend that ran is right here." if right else "Do not train on a WRONG backend.")
    return right
