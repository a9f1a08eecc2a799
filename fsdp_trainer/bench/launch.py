"""Runs a case once in fresh processes, and ends them before the machine runs out of memory."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from fsdp_trainer import hardware
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.tables import write_json
from fsdp_trainer.config.credentials import scrub_text
from fsdp_trainer.config.schema import Config
from fsdp_trainer.reporting.text import gib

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


def _watch(ranks: Sequence[psutil.Popen], cap: float, timeout: float) -> dict[str, Any] | None:
    """Waits until all ranks end or one fails. Returns a result only if they must be stopped."""
    deadline = time.monotonic() + timeout
    while True:
        codes = [rank.poll() for rank in ranks]
        if -signal.SIGKILL in codes:
            reason = "ended by SIGKILL, as the kernel does when memory runs out"
            return {"status": "out of memory", "reason": reason}
        if any(codes) or None not in codes:
            return None
        with suppress(psutil.Error):
            resident = max(rank.memory_info().rss for rank in ranks if rank.returncode is None)
            if resident > cap:
                return {"status": "out of memory", "reason": f"over the cap of {gib(cap)}"}
            if psutil.virtual_memory().available < _RESERVE_BYTES:
                reason = f"the machine was nearly full when a rank held {gib(resident)}"
                return {"status": "out of memory", "reason": reason}
        if time.monotonic() > deadline:
            return {"status": "failed", "reason": f"still running after timeout_s: {timeout:g}"}
        time.sleep(_POLL_SECONDS)


def _collect(folder: Path, count: int) -> dict[str, Any]:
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


def run_once(case: Case, config: Config, folder: Path, resident_cap: float) -> dict[str, Any]:
    job = {"case": case.model_dump(mode="json"), "config": config.model_dump(mode="json")}
    write_json(folder / "job.json", job)
    command = [sys.executable, "-m", "fsdp_trainer.bench.worker", str(folder)]
    ranks = []
    try:
        with (folder / LOG).open("ab") as log:
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            for environment in _environments(case, config):
                # A session of its own, so that its compilers end with it.
                ranks.append(
                    psutil.Popen(command, env=environment, start_new_session=True, **streams)
                )
        stopped = _watch(ranks, resident_cap, case.timeout_s)
    finally:
        for rank in ranks:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(rank.pid, signal.SIGKILL)
            rank.communicate()
    return stopped or _collect(folder, case.ranks)
