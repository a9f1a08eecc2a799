"""Builds DeepSpeed's CPU Adam, and lets DeepSpeed take an offloaded AdamW step with it."""

from __future__ import annotations

import fcntl
import logging
import os
import shutil
import sysconfig
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.backends.scaling import each_norm
from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.backends.zero import internals
from fsdp_trainer.backends.zero.internals import Slot
from fsdp_trainer.contracts import Shard, StepPlan, TensorSource, Update
from fsdp_trainer.runtime import hardware
from fsdp_trainer.tensors import fill, read_whole, whole_shard

_MOMENTS = ("exp_avg", "exp_avg_sq")

logger = logging.getLogger(__name__)


@cache
def _build_cpu_adam() -> bool:
    from deepspeed.ops.op_builder import CPUAdamBuilder
    from torch.utils.cpp_extension import _get_build_directory

    if not hardware.has_cxx_compiler():
        logger.info("There is no C++ compiler, so offload uses torch's AdamW, not DeepSpeed's.")
        return False
    if shutil.which("ninja") is None:  # As in a virtual environment that was not activated.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    try:
        folder = Path(_get_build_directory("cpu_adam", verbose=False))
        with (folder.parent / "cpu_adam.building").open("a+") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX)
            if os.fstat(mark.fileno()).st_size:
                # One of our runs was killed here, and torch would wait for its lock for ever.
                (folder / "lock").unlink(missing_ok=True)
            print(os.getpid(), file=mark, flush=True)
            if not list(folder.glob("*.so")):
                logger.info(
                    "Building DeepSpeed's CPU Adam, once, which takes minutes. "
                    "backend.cpu_adam=false uses torch's instead."
                )
            CPUAdamBuilder().load(verbose=False)
            mark.truncate(0)
    except Exception as error:  # Its builder raises a plain Exception for a CUDA mismatch.
        cause = str(error).strip().partition("\n")[0]
        logger.warning("DeepSpeed's CPU Adam cannot be built, so torch's is used: %s", cause)
        return False
    return True


def make_cpu_adam(setup: Setup, groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
    """Returns None if the run has no use for it. DeepSpeed clips before Grokfast could act."""
    optim, backend = setup.config.optim, setup.config.backend
    plain = setup.make_optimizer is not None and optim.name == "adamw" and not optim.grokfast
    if not (plain and backend.offload != "none" and backend.cpu_adam and _build_cpu_adam()):
        return None
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    adam: torch.optim.Optimizer = DeepSpeedCPUAdam(
        groups, optim.lr, betas=optim.betas, eps=optim.eps
    )
    return adam


class CpuAdamStep:
    def __init__(self, engine: Any, slots: Sequence[Slot], adam: torch.optim.Optimizer) -> None:
        self._engine, self._slots, self._adam = engine, slots, adam
        # The first step would allocate these, but a checkpoint is read into them before it.
        for master in {slot.master for slot in slots}:
            adam.state[master] = {"step": 0, **{key: torch.zeros_like(master) for key in _MOMENTS}}

    def update(self, plan: StepPlan) -> Update:
        for group in self._adam.param_groups:
            group["lr"] = plan.rates[group["at"]]
        internals.forget_adam_step(self._adam)
        norms: dict[str, Tensor] = {}

        def measure(adam: torch.optim.Optimizer, *_: Any) -> None:
            """DeepSpeed shows its optimizer one flat buffer at a time, with its gradient."""
            grads = {p: p.grad for group in adam.param_groups for p in group["params"]}
            slots = (slot for slot in self._slots if grads.get(slot.master) is not None)
            norms.update(each_norm({s.name: s.shard(grads[s.master]).data for s in slots}))

        with self._adam.register_step_pre_hook(measure) if plan.measured else nullcontext():
            self._engine.step()
        return Update(*internals.step_result(self._engine.optimizer), grad_norms=norms)

    def state(self) -> list[Shard]:
        shards = []
        for slot in self._slots:
            state = self._adam.state[slot.master]
            shards.append(whole_shard(f"{slot.name}/step", torch.tensor(float(state["step"]))))
            shards += [slot.shard(state[key], f"/{key}") for key in _MOMENTS]
        return shards

    def load(self, source: TensorSource) -> None:
        fill([shard for shard in self.state() if shard.name in source.shapes], source)
        for slot in self._slots:
            self._adam.state[slot.master]["step"] = int(read_whole(source, f"{slot.name}/step"))
