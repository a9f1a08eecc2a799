"""Starts fresh ranks on loopback, for benchmarks that drive the trainer themselves."""

import json
import os
import socket
import tempfile
from pathlib import Path

import torch.multiprocessing as mp


def _rank(rank, size, port, folder, function, args):
    if size > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(size))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    Path(folder, str(rank)).write_text(json.dumps(function(*args)))


def on_ranks(size, function, *args):
    """Returns each rank's result, through JSON."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(_rank, (size, port, folder, function, args), size)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(size)]
