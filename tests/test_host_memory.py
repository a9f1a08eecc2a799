"""What becomes of freed tensors, in fresh processes, since the setting is the whole process's."""

import json
import platform
import subprocess
import sys

import pytest

from tests.grids import grid

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")
SCRIPT = """
import json, sys, time, psutil
from fsdp_trainer.runtime import host_memory

def resident():
    time.sleep(0.5)
    return psutil.Process().memory_info().rss / 2**20

host_memory.configure()
idle = resident()
with host_memory.cache(*json.loads(sys.argv[1])):
    pieces = [b"x" * (40 << 20) for _ in range(10)]
    resident()
    del pieces[::2]
    with_holes = resident() - idle
    large = b"x" * (400 << 20)
    at_peak = resident() - idle
    del large, pieces
print(json.dumps([with_holes, at_peak, resident() - idle]))
"""


def _resident(size, on_gpu=False):
    command = [sys.executable, "-c", SCRIPT, json.dumps([size, on_gpu])]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize(("size", "on_gpu"), grid([(0, False), ("auto", True)], [("auto", True)]))
def test_without_a_cache_freed_memory_goes_back_at_once(size, on_gpu):
    assert _resident(size, on_gpu) == pytest.approx([200, 600, 0], abs=20)


def test_a_large_cache_keeps_freed_memory_until_it_ends():
    assert _resident(1024) == pytest.approx([400, 800, 0], abs=20)


@pytest.mark.parametrize("size", grid([64, "auto"], ["auto"]))
def test_freed_memory_is_given_back_once_it_raises_the_peak_by_more_than_the_cache(size):
    assert _resident(size) == pytest.approx([400, 600, 0], abs=20)
