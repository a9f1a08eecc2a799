"""A process in which torch takes fake CUDA tensors for a GPU. This module must not import torch."""

import ctypes
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path


def _build(folder):
    torch = Path(find_spec("torch").origin).parent
    source, library = Path(__file__).with_name("no_driver.cpp"), f"{folder}/no_driver.so"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", library, f"-I{torch}/include"]
    links = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
    subprocess.run([*command, *links], check=True)
    return library


def _start(library):
    ctypes.CDLL(library)  # Before torch, which looks for CUDA's hooks only once.
    from tests.card.simulated import replace_the_driver

    replace_the_driver()


def _call(function, *args):
    try:
        return function(*args)
    except RuntimeError as error:  # torch's own hold operators, which cannot be pickled.
        raise RuntimeError(str(error)) from error


@contextmanager
def card_process():
    """Gives a function that calls another in that process."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), _start, (_build(folder),)) as pool,
    ):
        yield lambda *call: pool.submit(_call, *call).result()
