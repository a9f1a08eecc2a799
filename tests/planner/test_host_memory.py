"""What becomes of freed tensors, in fresh processes, since the setting is the whole process's."""

import json
import platform
import subprocess
import sys

import pytest

from fsdp_trainer import load_recipe
from fsdp_trainer.planner.answers import plan
from fsdp_trainer.planner.usage import Target

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")
SCRIPT = """
import json, sys, time, psutil
from fsdp_trainer import host_memory

def resident():
    time.sleep(1)
    return psutil.Process().memory_info().rss / 2**20

host_memory.configure(int(sys.argv[1]))
idle = resident()
pieces = [b"x" * (4 << 20) for _ in range(100)]
del pieces[::2]
with_holes = resident() - idle
large = b"x" * (400 << 20)
print(json.dumps([with_holes, resident() - idle]))
"""


@needs_glibc
@pytest.mark.parametrize(("cache", "expected"), [(0, [200, 600]), (1024, [400, 800])])
def test_freed_memory_is_kept_only_if_there_is_a_cache(cache, expected):
    assert _resident(cache) == pytest.approx(expected, abs=20)


@needs_glibc
def test_freed_memory_is_given_back_once_it_raises_the_peak_by_more_than_the_cache():
    assert _resident(64)[1] == pytest.approx(600, abs=20)


def _resident(cache):
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, str(cache)]))


def test_the_plan_counts_the_whole_cache(apart):
    peaks = [
        apart(plan, load_recipe("demo", {"memory.host_cache_mib": size}), Target(1))
        for size in (0, 300)
    ]
    assert peaks[1]["device_peak_bytes"] - peaks[0]["device_peak_bytes"] == 300 << 20
