"""Makes the short table that ends `check`, for a bug report."""

from __future__ import annotations

import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

import torch

from fsdp_trainer.bench.tables import current_commit
from fsdp_trainer.check.compare import Variant
from fsdp_trainer.distributed.world import World
from fsdp_trainer.reporting.document import Table, to_markdown
from fsdp_trainer.reporting.text import gib
from fsdp_trainer.runtime import hardware

_LIBRARIES = ("triton", "triton-rocm", "transformers", "peft", "torchao", "deepspeed")
_TOPICS: dict[str, Callable[[Variant], bool]] = {
    "fp32": lambda case: case.precision == "fp32",
    "fp16": lambda case: case.precision == "fp16",
    "bf16": lambda case: case.precision == "bf16",
    "bf16_pure": lambda case: case.precision == "bf16_pure",
    "Adafactor": lambda case: case.optimizer == "adafactor",
    "8-bit AdamW": lambda case: case.optimizer == "adamw8bit",
    "NF4": lambda case: case.model == "nf4",
    "Packed conversations": lambda case: case.model == "packed",
    "Experts": lambda case: case.model in ("moe", "experts"),
    "Fractus": lambda case: case.model == "fractus",
}


@dataclass(frozen=True)
class Result:
    layout: str
    case: Variant
    error: float
    """Infinite for a run that failed."""

    @property
    def passed(self) -> bool:
        return self.error <= self.case.tolerance


def _versions(*packages: str) -> list[str]:
    found = []
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return found


def describe_machine(world: World) -> dict[str, str]:
    device, python = world.device, f"Python {platform.python_version()}"
    program = [*_versions("fsdp-trainer"), current_commit(), python, platform.platform()]
    return {
        "Program": ", ".join(filter(None, program)),
        "Libraries": ", ".join([f"torch {torch.__version__}", *_versions(*_LIBRARIES)]),
        "Device": f"{world.size} x {hardware.device_name(device)}, "
        f"{gib(hardware.total_memory(device))}, over {hardware.collective_backend(device)}",
    }


def _verdict(results: Sequence[Result]) -> str:
    if wrong := dict.fromkeys(result.layout for result in results if not result.passed):
        return f"WRONG on {'; '.join(wrong)}"
    return f"ok, within {max(result.error for result in results):.0e}" if results else "not run"


def summary(machine: Mapping[str, str], results: Sequence[Result], more: Mapping[str, str]) -> str:
    rows = dict(machine)
    for topic, belongs in _TOPICS.items():
        own = [result for result in results if belongs(result.case)]
        rows[topic] = _verdict([result for result in own if not result.case.compiled])
        if compiled := [result for result in own if result.case.compiled]:
            rows[topic] += f". Compiled: {_verdict(compiled)}"
    return to_markdown([Table(("Check", "Result"), [*rows.items(), *more.items()])]).rstrip()
