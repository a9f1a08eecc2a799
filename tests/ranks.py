"""Runs a function on real gloo ranks that meet on loopback."""

import os
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _rank(rank, function, world_size, port, folder, environment, args):
    os.environ.clear()
    os.environ.update(
        environment,
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
    )
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
    torch.save(function(*args), Path(folder, f"{rank}.pt"))
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)


def run_ranks(function, world_size, *args, timeout=900, fresh=False):
    """Each rank's result of `function(*args)`: tensors and plain Python values.

    `fresh` starts new interpreters, for a test of memory or of variables that are read on import.
    """
    with tempfile.TemporaryDirectory() as folder:
        shared = (function, world_size, free_port(), folder, dict(os.environ), args)
        method = "spawn" if fresh else "forkserver"
        ranks = mp.start_processes(_rank, shared, world_size, join=False, start_method=method)
        deadline = time.monotonic() + timeout
        try:
            while not ranks.join(1):
                assert time.monotonic() < deadline, "the ranks hung"
        finally:
            for process in ranks.processes:
                process.kill()
        return [torch.load(Path(folder, f"{r}.pt"), weights_only=True) for r in range(world_size)]
