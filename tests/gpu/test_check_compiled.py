"""`check` with compiled models too, which takes a part's whole time."""

import pytest

from tests.gpu.running import run_check

pytestmark = pytest.mark.gpu


def test_check_passes_compiled(log):
    printed = run_check(log, "compile=true")
    assert "zero3, compiled" in printed and "ddp recipes compiled" in printed
