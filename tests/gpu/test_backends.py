"""A 105M model on each backend, on two cards if there are two, and its plan."""

import pytest

from fsdp_trainer.bench.suite import load_suite
from tests.gpu.running import WIDE, measure

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "layout", ["ddp", "fsdp2", "fsdp2-offload-all", "zero1", "zero2", "zero3", "zero3-offload-all"]
)
def test_each_backend_peaks_as_planned(layout, report, tmp_path):
    (run,) = measure(tmp_path, {"ours": load_suite("backends").cases[f"{layout}/ours"]}, toy=WIDE)
    assert report(layout, run)["device_peak_bytes"] == pytest.approx(run.peak_less_idle, rel=0.1)
