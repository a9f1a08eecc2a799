"""Runs cases in fresh processes, and ends them before the machine runs out of memory."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from fsdp_trainer.bench import runners, worker
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.tables import Json, write_json
from fsdp_trainer.config.credentials import scrub_text
from fsdp_trainer.config.schema import Config
from fsdp_trainer.reporting.text import gib
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.job_memory import job_memory

LOG = "log.txt"
# Several polls' worth of the fastest that a process can touch new pages.
_RESERVE_BYTES = 1 << 30
_POLL_SECONDS = 0.1
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def _environments(case: Case, config: Config) -> list[dict[str, str]]:
    shared = {key: value for key, value in os.environ.items() if key not in _LAUNCHER_VARIABLES}
    if case.ranks == 1 and config.backend.name in ("auto", "ddp"):
        return [shared]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    limit = shared.get("OMP_NUM_THREADS", "")
    threads = int(limit) if limit.isdecimal() else hardware.count_cores()
    shared |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(case.ranks),
        "LOCAL_WORLD_SIZE": str(case.ranks),
        "OMP_NUM_THREADS": str(max(1, threads // case.ranks)),
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(case.ranks)]


def _libraries(case: Case, config: Config) -> list[str]:
    """Returns what to import before the idle process is measured, as no cost of the model's."""
    wanted = {
        "torch._dynamo": config.compile is True or case.runner != "ours",
        "torch.distributed.fsdp": config.backend.name == "fsdp2",
        "deepspeed": config.backend.name.startswith("zero"),
        "transformers.modeling_utils": config.model.kind == "hf",
        "peft": config.adapter.kind != "none",
    }
    return [name for name, used in wanted.items() if used]


@dataclass
class Launch:
    """Runs a case once. `changes` are the settings that the harness adds to it."""

    case: Case
    changes: Json
    folder: Path
    resident_cap: float
    result: Json = field(default_factory=dict)
    ranks: list[psutil.Popen] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)

    def start(self, *, take_turns: bool) -> None:
        case, config = self.case, self.case.config(self.changes)
        job = {
            "case": case.model_dump(mode="json", exclude_defaults=True),
            "changes": self.changes,
            "runner": runners.RUNNERS[case.runner].module,
            "libraries": _libraries(case, config),
            "take_turns": take_turns,
        }
        write_json(self.folder / "job.json", job)
        command = [sys.executable, "-m", worker.__name__, str(self.folder)]
        with (self.folder / LOG).open("ab") as log:
            options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            # A session of its own, so that its compilers end with it.
            options |= {"start_new_session": True, "bufsize": 0}
            for environment in _environments(case, config):
                self.ranks.append(psutil.Popen(command, env=environment, **options))

    def give_turn(self) -> None:
        (self.folder / worker.WAITING).unlink()
        with suppress(BrokenPipeError):  # It has died, which the next poll finds.
            self.ranks[0].stdin.write(b"\n")

    def is_busy(self) -> bool:
        """Returns False once it waits for its turn, or has its result."""
        if self.result or (self.folder / worker.WAITING).exists():
            return False
        self.result = self._outcome()
        if self.result:
            self.stop()
        return not self.result

    def stop(self) -> None:
        while self.ranks:
            rank = self.ranks.pop()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(rank.pid, signal.SIGKILL)
            rank.communicate()

    def _outcome(self) -> Json:
        """Returns the run's result, which is empty while the ranks may carry on."""
        codes = [rank.poll() for rank in self.ranks]
        if -signal.SIGKILL in codes:
            return _out_of_memory("ended by SIGKILL, as the kernel does when memory runs out")
        if any(codes) or None not in codes:
            return _collect(self.folder, len(codes))
        with suppress(psutil.Error):
            resident = max(rank.memory_info().rss for rank in self.ranks if rank.returncode is None)
            if resident > self.resident_cap:
                return _out_of_memory(f"over the cap of {gib(self.resident_cap)}")
            if job_memory().available < _RESERVE_BYTES:
                return _out_of_memory(f"the machine was nearly full at {gib(resident)} a rank")
        if time.monotonic() > self.began + (timeout := self.case.timeout_s):
            return {"status": "failed", "reason": f"still running after timeout_s: {timeout:g}"}
        return {}


def _out_of_memory(reason: str) -> Json:
    return {"status": "out of memory", "reason": reason}


def _collect(folder: Path, count: int) -> Json:
    files = [path for rank in range(count) if (path := folder / f"{rank}.json").exists()]
    # The first rank to fail has the cause; the others only lose their connection to it.
    for path in sorted(files, key=lambda path: path.stat().st_mtime_ns):
        if (result := json.loads(path.read_text()))["status"] != "ok":
            return dict(result, reason=scrub_text(result["reason"]))
    if len(files) < count:
        return {"status": "failed", "reason": "a rank crashed"}
    results = [json.loads(path.read_text()) for path in files]
    return dict(
        results[0],
        memory=[result["memory"] for result in results],
        ceiling=sum(result["ceiling"] for result in results),
    )


def _wait(jobs: Sequence[Launch]) -> None:
    while [job for job in jobs if job.is_busy()]:
        time.sleep(_POLL_SECONDS)


def run(jobs: Sequence[Launch]) -> None:
    """Gives each job its result. Several warm up at once, and then only one runs at a time."""
    with ExitStack() as stack:
        for job in jobs:
            stack.callback(job.stop)
            job.start(take_turns=len(jobs) > 1)
        _wait(jobs)
        order = list(jobs)
        while order := [job for job in order if not job.result]:
            for job in order:
                job.give_turn()
                _wait([job])
            order.reverse()  # A B B A, so that a steady drift favours nobody.
