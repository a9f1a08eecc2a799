"""Compares every backend with plain PyTorch on this machine's devices."""

import argparse
import os
import socket
import subprocess
import sys
import time

from fsdp_trainer.cli.options import add_overrides, overrides_from
from fsdp_trainer.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--world-size", type=int, metavar="N", help="ranks (default: one per GPU, or 2 on a CPU)"
    )
    add_overrides(parser)


def _start_ranks(size: int, overrides: list[str]) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    command = [sys.executable, "-m", "fsdp_trainer", "check", *overrides]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r})
        for r in map(str, range(size))
    ]
    try:
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.2)
        return next((max(status, 1) for status in statuses if status), 0)
    finally:
        for rank in ranks:
            rank.kill()


def run(args: argparse.Namespace) -> int:
    from fsdp_trainer.config.load import load_recipe
    from fsdp_trainer.distributed import shutdown
    from fsdp_trainer.runtime import hardware

    overrides = overrides_from(args)
    config = load_recipe({}, overrides)
    if "RANK" not in os.environ:
        gpus = 0 if config.device == "cpu" else hardware.count_gpus()
        size = (gpus or 2) if args.world_size is None else args.world_size
        if size < 1 or 0 < gpus < size:
            raise UserError(
                f"--world-size must be at least 1{f' and at most {gpus}' if gpus else ''}."
            )
        if size > 1:
            return _start_ranks(size, overrides)
    from fsdp_trainer.check.table import run_checks

    with shutdown.failing_together():
        right = run_checks(config, overrides)
    # Only rank 0 exits with a failure, so that it is not killed before it has printed the table.
    return int(not right and os.environ.get("RANK", "0") == "0")
