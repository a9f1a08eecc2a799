"""Runs every comparison on these ranks, and prints a line for each backend as it finishes."""

from __future__ import annotations

import gc
import logging
import math
import os
import shutil
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import mkdtemp

from fsdp_trainer.check.compare import (
    BOTH_SPLITS,
    CASES,
    COMPILED,
    OPTIMIZERS,
    PARTS,
    RECIPES,
    SPLIT,
    SPLIT_LAYOUTS,
    Comparison,
    Variant,
    layouts,
)
from fsdp_trainer.check.measure import beside_the_plan
from fsdp_trainer.check.reference import STEPS
from fsdp_trainer.check.summary import Result, describe_machine, summary
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json
from fsdp_trainer.distributed.hangs import patient
from fsdp_trainer.distributed.world import World, connect
from fsdp_trainer.errors import UserError
from fsdp_trainer.registry import BACKENDS
from fsdp_trainer.runtime import hardware

_RIGHT = "Every backend that ran is right here."
# Those of the recipes for one GPU.
_ALONE: dict[str, Json] = {"ddp": {"name": "ddp"}, "streamed": {"name": "fsdp2", "offload": "all"}}


class Tables:
    def __init__(self, world: World, folder: Path, overrides: Sequence[str]) -> None:
        self._world, self._overrides = world, overrides
        self._comparison = Comparison(world, folder)
        self.results: list[Result] = []
        self.notes: dict[str, str] = {}

    def say(self, first: str, cells: Sequence[str] = ()) -> None:
        if self._world.rank == 0:
            print(f"{first:<26}{''.join(f'{cell:>10}' for cell in cells)}".rstrip(), flush=True)

    def _error(self, label: str, backend: Json, case: Variant) -> float:
        settings = [*self._overrides, f"compile={str(case.compiled).lower()}"]
        try:
            return self._comparison.error(backend, case, settings)
        except Exception as error:
            where = f"{case.model}, {case.optimizer}, {case.precision} on {label}"
            self.notes.setdefault("First failure", f"{where}: {error!r:.300}")
            # Other ranks may be waiting inside the run, so only a rank that is alone goes on.
            if self._world.size > 1 or isinstance(error, UserError):
                raise
            traceback.print_exc()
            return math.inf

    def add(self, cases: Sequence[Variant], rows: dict[str, Json], suffix: str = "") -> None:
        if not hardware.runs_bf16(self._world.device):
            cases = [case for case in cases if not case.precision.startswith("bf16")]
        for field in ("model", "optimizer", "precision"):
            self.say("", [getattr(case, field) for case in cases])
        self.say("allowed", [f"{case.tolerance:.0e}" for case in cases])
        for name, backend in rows.items():
            label = name + suffix
            if not find_spec(library := BACKENDS[backend["name"]].library):
                self.say(f"{label:<26}not run: {library} is not installed")
                self.notes[library] = "not installed, so its backends were not run"
                continue
            if self._world.rank == 0 and sys.stdout.isatty():
                print(f"{label} ...", end="\r", flush=True)
            row = {
                case: Result(name, case, self._error(label, backend, case))
                for case in cases
                if self._comparison.allows(backend, case)
            }
            cells = [f"{row[case].error:.1e}" if case in row else "-" for case in cases]
            self.say(label, [*cells, "ok" if all(r.passed for r in row.values()) else "WRONG"])
            self.results += row.values()


def _compare(tables: Tables, world: World, compiled: bool) -> None:
    tables.say(
        f"Largest relative difference from plain PyTorch in loss or gradient norm, {STEPS} steps."
    )
    defaults: dict[str, Json] = {name: {"name": name} for name in BACKENDS}
    tables.add(CASES, layouts(world.size))
    if world.size % 2 == 0:
        tables.add(SPLIT, SPLIT_LAYOUTS | BOTH_SPLITS)
    tables.add((*PARTS, *RECIPES), _ALONE | {"fsdp2": defaults["fsdp2"]}, ", recipes")
    others = {name: row for name, row in defaults.items() if name not in ("ddp", "fsdp2")}
    tables.add(OPTIMIZERS, others, ", optimizers")
    if not compiled:
        tables.notes["Compiled runs"] = "not checked. Add compile=true for them"
        return
    tables.add(COMPILED, defaults, ", compiled")
    if world.size % 2 == 0:
        tables.add([replace(SPLIT[0], compiled=True)], BOTH_SPLITS, ", compiled")
    cases = RECIPES if hardware.runs_bf16(world.device) else PARTS
    tables.add([replace(case, compiled=True) for case in cases], _ALONE, " recipes compiled")


def run_checks(config: Config, overrides: Sequence[str] = ()) -> bool:
    """Returns whether everything that could be run was right."""
    world = connect(config)
    # transformers imports DeepSpeed before we do, and it would announce its guess.
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    logging.getLogger("fsdp_trainer").setLevel(logging.WARNING)
    # It would warn of the experts that the reference leaves idle on purpose.
    logging.getLogger("fsdp_trainer.training.loop.meter").setLevel(logging.ERROR)
    logging.getLogger("fsdp_trainer.kernels").addHandler(fallbacks := BufferingHandler(1000))
    on_gpu = hardware.gpu(world.device) is not None
    # Compiling takes minutes on a CPU, so there it has to be asked for.
    automatic = on_gpu and hardware.can_compile(world.device)
    compiled = automatic if config.compile == "auto" else config.compile
    # On several nodes, the working folder is the likeliest to be shared.
    parent = None if world.local_size == world.size else "."
    folder = Path(world.first(lambda: mkdtemp(prefix="fsdp-trainer-check-", dir=parent))).absolute()
    tables = Tables(world, folder, overrides)
    gc.freeze()  # DeepSpeed collects garbage after each run, which takes longer than the run.
    try:
        _compare(tables, world, compiled)
        right = all(result.passed for result in tables.results)
        tables.say(_RIGHT if right else "Do not train on a WRONG backend.")
        with patient():
            tables.notes |= world.first(lambda: beside_the_plan(config, on_gpu, compiled, folder))
    finally:
        gc.unfreeze()
        if world.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
        if fallbacks.buffer:
            tables.notes["Kernels"] = " ".join({r.getMessage()[:200]: 0 for r in fallbacks.buffer})
        if tables.results:
            tables.say(f"\n{summary(describe_machine(world), tables.results, tables.notes)}")
    return right
