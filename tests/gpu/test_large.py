"""Every weight of Qwen3-8B, streamed from the host, and its plan."""

import pytest

from fsdp_trainer.bench.suite import Case
from tests.gpu.running import CAP, WIDE, measure, require

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("clip", [1, 0])
def test_the_8b_recipe_fits_as_planned(clip, report, tmp_path):
    require("has_bf16")
    settings = {"model.pretrained": False, "optim.clip": clip, "compile": False}
    case = Case(recipe="qwen3-8b-cpt", set=settings, steps=2)
    (run,) = measure(tmp_path, {"ours": case}, toy=WIDE)
    predicted = report(f"qwen3-8b-cpt optim.clip={clip}", run)["device_peak_bytes"]
    assert run.peak <= CAP * 2**30
    assert predicted == pytest.approx(run.peak_less_idle, rel=0.1)
