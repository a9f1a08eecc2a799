"""Runs one rank of one run of a case: `python -m fsdp_trainer.bench.worker FOLDER`.

It reads FOLDER/job.json and writes FOLDER/<rank>.json.
"""

from __future__ import annotations

import json
import logging
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.tables import ROOT, write_json
from fsdp_trainer.bench.timeline import Timeline
from fsdp_trainer.contracts import DTYPES
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import hardware
from fsdp_trainer.training import builder

WAITING = "waiting"
"""A file that exists while the worker waits for its turn."""
_turns = threading.Semaphore(0)


def _listen() -> None:
    """The harness writes a byte to stdin for each turn, and stdin ends only if it has died."""
    while os.read(0, 1):
        _turns.release()
    os.killpg(os.getpid(), signal.SIGKILL)


class _TakingTurns(Timeline):
    """After the warm-up, it waits for the harness before each part that is timed."""

    def __init__(self, device: torch.device, case: Case, folder: Path) -> None:
        super().__init__(device, split=case.rate_for is not None)
        self._case, self._folder = case, folder

    def micro_batch(self) -> None:
        super().micro_batch()
        if self._case.rate_for:
            self._wait()

    def step(self, loss: float, **values: Any) -> None:
        super().step(loss, **values)
        self._wait()

    def _wait(self) -> None:
        if len(self.steps) >= self._case.warmup:
            (self._folder / WAITING).touch()
            _turns.acquire()
            self.lap()


def _measure(folder: Path, rank: int) -> dict[str, Any]:
    job = json.loads((folder / "job.json").read_text())
    case = Case(**job["case"])
    if case.runner != "ours":
        sys.path.insert(0, str(ROOT))  # The references are in the clone, beside the package.
    config, runner = case.config(job["changes"]), import_module(job["runner"])
    for library in job["libraries"]:
        import_module(library)
    # Not `connect`, since how we set up the host's allocator is part of our tuning.
    device = hardware.claim_device(config.device, rank, config.memory.fraction)
    if "RANK" in os.environ:
        store = (folder / "store").resolve().as_uri()
        dist.init_process_group(
            hardware.collective_backend(device), store, rank=rank, world_size=case.ranks
        )
    # A fused kernel that fails its check only warns, and the run is then slower than it should be.
    warnings = BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("fsdp_trainer.kernels").addHandler(warnings)
    idle = psutil.Process().memory_info().rss
    timeline = Timeline(device, split=case.rate_for is not None)
    if job["take_turns"]:
        timeline = _TakingTurns(device, case, folder)
    config = runner.train(case, config, timeline)
    ending, memory = timeline.lap(), hardware.peak_memory(device)
    if not rank and len(timeline.steps) != case.warmup + case.steps:
        raise UserError(f"The run ended after {len(timeline.steps)} steps. Give it more data.")

    # Only now, so that none of this adds to the peak.
    is_packed = config.adapter.base != "full"  # Bytes are not parameters.
    model = builder.build_model(config.changed({"adapter.base": "full"}) if is_packed else config)
    # A CPU without bf16 multiplies fastest in fp32, whatever type the run holds.
    emulated = device == hardware.CPU and not hardware.has_bf16(device)
    dtype = torch.float32 if emulated else DTYPES[config.precision]
    if dist.is_initialized():
        dist.barrier()
    return {
        "status": "ok",
        "config": config.model_dump(mode="json"),
        "device": hardware.device_name(device),
        "threads": torch.get_num_threads(),
        "params": sum(parameter.numel() for parameter in model.parameters()),
        "flops_per_token": model.flops_per_token(config.data.seq_len),
        "ceiling": hardware.matmul_ceiling(device, dtype, 0.3),
        "setup_seconds": timeline.setup_seconds,
        "save_seconds": ending if case.save else None,
        "steps": timeline.steps,
        "fallbacks": [record.getMessage() for record in warnings.buffer],
        "memory": {"idle": idle, **memory},
    }


def _ran_out_of_memory(error: BaseException | None) -> bool:
    """The loop turns the allocator's error into advice, so look at the causes too."""
    return error is not None and (
        hardware.is_out_of_memory(error) or _ran_out_of_memory(error.__cause__ or error.__context__)
    )


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ.get("RANK", 0))
    threading.Thread(target=_listen, daemon=True).start()
    with suppress(OSError):
        # If the harness is too slow, the kernel should end this process rather than another.
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        result = _measure(folder, rank)
    except Exception as error:
        status = "out of memory" if _ran_out_of_memory(error) else "failed"
        if isinstance(error, UserError):
            result = {"status": status, "reason": str(error)}
        else:
            result = {"status": status, "reason": f"{type(error).__name__}: {error}"}
            traceback.print_exc()
    write_json(folder / f"{rank}.json", result)
    sys.stdout.flush()
    sys.stderr.flush()
    # Tearing down a process group or an engine can hang, and nothing is left to save.
    os._exit(result["status"] != "ok")


if __name__ == "__main__":
    main()
