"""Every backend beside plain PyTorch over NCCL, uncompiled and compiled."""

import subprocess

import pytest

from tests.gpu.running import DEVICE, TOY
from tests.runs import PROGRAM

pytestmark = pytest.mark.gpu


def test_check_passes_over_the_collective_library():
    toy = ["compile=true", "--world-size", "1"] if TOY else []
    command = [*PROGRAM, "check", f"device={DEVICE}", *toy]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("gloo" if TOY else "nccl") in done.stdout
    assert "zero3, compiled" in done.stdout
    assert "failed its check" not in done.stderr
