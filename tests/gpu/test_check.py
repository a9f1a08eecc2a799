"""Every backend beside plain PyTorch, with the fused kernels."""

import pytest

from tests.gpu.running import run_check

pytestmark = pytest.mark.gpu


def test_check_passes(log):
    assert "| NF4 | ok" in run_check(log, "compile=false")
