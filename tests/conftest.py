import atexit
import gc
import io
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

MODULES, CACHE = TemporaryDirectory(), TemporaryDirectory()

# Set before anything imports torch or wandb; subprocesses inherit them.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_MODULES_CACHE=MODULES.name,
    FSDP_TRAINER_CACHE=CACHE.name,
)
# Or each of hundreds of processes would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Importing takes longer than most tests do, so ranks are forked from a server that has done it.
multiprocessing.set_forkserver_preload(["tests.preloaded"])


def pytest_collection_finish():
    """Spares each garbage collection the million objects that the libraries hold."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaks.


@pytest.fixture(scope="session")
def shared():
    """Reference files that are kept beside the checkout, not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference files in ../shared")
    return folder


@pytest.fixture(scope="session")
def reads_unzipped_pickles():
    """Newer torch has no safe way to load its format from before version 1.6."""
    import torch

    file = io.BytesIO()
    torch.save(torch.ones(1), file, _use_new_zipfile_serialization=False)
    with suppress(pickle.UnpicklingError):
        return bool(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return False


@pytest.fixture(scope="session")
def apart():
    """Calls a function in one spare process: other tests may leave a process group in this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()
