"""Gives tasks of `srun` and `mpirun` the variables that torchrun would have given them."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import psutil

from fsdp_trainer.errors import UserError

ALONE = "To let each task run by itself, set WORLD_SIZE=1."

_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{x}" for x in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # MPICH and Intel MPI.

adopted = False
"""Says whether this process is such a task."""


class _Task(NamedTuple):
    launcher: str
    rank: str | None
    size: str | None
    local_rank: str | None
    local_size: str | None
    first_node: str | None = None


def _of_srun(env: Mapping[str, str]) -> _Task:
    """Reads the step's variables: a batch script has the job's, but is only one process."""
    layout = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [count for count, nodes in layout for _ in range(int(nodes or 1))]
    on_node = {str(node): count for node, count in enumerate(counts)}
    # gpu[07-09,12],login1 begins with gpu07.
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", env.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    place = map(env.get, ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))
    rank, size, local_rank = place
    return _Task("srun", rank, size, local_rank, on_node.get(env.get("SLURM_NODEID", "")), first)


def _task(env: Mapping[str, str]) -> _Task:
    # Inside a Slurm job, mpirun's tasks inherit the variables of its daemons' step. And srun
    # may set PMI_RANK, but nothing else of Hydra's.
    if _OPEN_MPI[1] in env:
        return _Task("mpirun", *map(env.get, _OPEN_MPI))
    if _HYDRA[2] in env or "SLURM_STEP_NUM_TASKS" not in env:
        return _Task("mpirun", *map(env.get, _HYDRA))
    return _of_srun(env)


def _job(env: Mapping[str, str], task: _Task) -> list[str | None]:
    """Returns what all tasks of this launch share, and those of another launch do not."""
    if task.launcher == "srun":
        return [env.get("SLURM_JOB_ID"), env.get("SLURM_STEP_ID")]
    if _OPEN_MPI[1] in env:
        return [env.get("PMIX_NAMESPACE"), env.get("OMPI_MCA_ess_base_jobid")]
    return [env.get("I_MPI_HYDRA_UUID") or _hydra_port() or env.get("SLURM_JOB_ID")]


def _hydra_port() -> str | None:
    """Returns mpirun's own port. MPICH tells this to each node's proxy, and not to tasks."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if parent.name().startswith("hydra_pmi_proxy"):
                return dict(pairwise(parent.cmdline())).get("--control-port", "").rpartition(":")[2]
    return None


def _typed_into_a_shell(env: Mapping[str, str]) -> bool:
    """Returns whether the task is the shell of `srun --pty`, and this process only a job of it.

    An srun that is typed into that shell hands SLURM_PTY_PORT on to tasks that are real.
    """
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID") != "0":
        return False
    with suppress(KeyError, OSError):
        # Only an interactive shell gives each command a process group of its own.
        return os.getpgid(int(env["SLURM_TASK_PID"])) != os.getpgrp()
    return True


def variables(env: Mapping[str, str]) -> dict[str, str]:
    """Returns nothing for a process that is alone, or that another launcher has given a rank."""
    task = _task(env)
    if "RANK" in env or env.get("WORLD_SIZE") == "1" or task.size in (None, "1"):
        return {}
    if task.launcher == "srun" and _typed_into_a_shell(env):
        return {}
    started = f"{task.launcher} started {task.size} tasks"
    if not (task.size and task.rank and task.local_rank):
        raise UserError(f"{started}, but did not give this one's rank on its node. Use torchrun.")
    if env.get("WORLD_SIZE", task.size) != task.size:
        raise UserError(f"{started}, but WORLD_SIZE={env['WORLD_SIZE']}. Unset it. {ALONE}")
    nearby = "127.0.0.1" if task.local_size == task.size else task.first_node
    if not (address := env.get("MASTER_ADDR") or nearby):
        raise UserError(
            f"{started}, and nothing says where they meet. Give all of them MASTER_ADDR, the "
            f"name of the first task's node: mpirun -x MASTER_ADDR=node0. {ALONE}"
        )
    job = repr(_job(env, task)).encode()
    return {
        "RANK": task.rank,
        "WORLD_SIZE": task.size,
        "LOCAL_RANK": task.local_rank,
        "LOCAL_WORLD_SIZE": task.local_size or task.size,
        "MASTER_ADDR": address,
        # One for each job, so that jobs can share a node, and below the ports that Linux lends.
        "MASTER_PORT": env.get("MASTER_PORT") or str(20000 + zlib.crc32(job) % 9000),
    }


def adopt() -> None:
    global adopted
    if found := variables(os.environ):
        os.environ.update(found)
        adopted = True
