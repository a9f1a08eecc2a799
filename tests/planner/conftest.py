from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest


@pytest.fixture(scope="session")
def apart():
    """Calls a function in one spare process: other tests may leave a process group in this one."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()
