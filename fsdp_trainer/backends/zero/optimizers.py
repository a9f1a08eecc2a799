"""Makes the optimizer that DeepSpeed steps on its flat buffers: its CPU Adam, or one of torch's."""

from __future__ import annotations

import fcntl
import logging
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.config.schema import Config
from fsdp_trainer.runtime import hardware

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


def make_inner(config: Config, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    optim = config.optim
    if optim.name == "sgd":
        return torch.optim.SGD(groups, optim.lr, optim.effective_momentum, fused=True)
    if config.backend.offload != "none" and config.backend.cpu_adam and _build_cpu_adam():
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        adam: torch.optim.Optimizer = DeepSpeedCPUAdam(
            groups, optim.lr, betas=optim.betas, eps=optim.eps
        )
        return adam
    return torch.optim.AdamW(groups, optim.lr, optim.betas, optim.eps, fused=True)


def fresh_state(inner: torch.optim.Optimizer, master: Tensor) -> dict[str, Any]:
    """Returns what the first step would allocate, so that a checkpoint can be read into it."""
    if isinstance(inner, torch.optim.SGD):
        return {"momentum_buffer": torch.zeros_like(master)} if inner.defaults["momentum"] else {}
    step = master.new_zeros(()) if isinstance(inner, torch.optim.AdamW) else 0
    return {"step": step, **{key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}}
