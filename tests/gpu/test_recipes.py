"""NF4, packed rows and experts at their recipes' full size, and their plans."""

import math

import pytest

from fsdp_trainer.bench.suite import Case
from tests.gpu.running import CAP, WIDE, measure, require

pytestmark = pytest.mark.gpu
STEP = {"model.pretrained": False, "train.global_batch": 2, "train.micro_batch": 1}
SETTINGS = {"qwen3-8b-qlora": STEP, "qwen3-1.7b-sft": STEP, "moe-1b": {}}


@pytest.mark.parametrize("recipe", SETTINGS)
def test_a_recipe_fits_as_planned(recipe, report, tmp_path):
    require("has_bf16")
    case = Case(recipe=recipe, set=SETTINGS[recipe] | {"compile": False}, steps=2)
    (run,) = measure(tmp_path, {"ours": case}, toy=WIDE)
    predicted = report(recipe, run)["device_peak_bytes"]
    assert all(map(math.isfinite, run.losses)) and run.peak <= CAP * 2**30
    assert predicted == pytest.approx(run.peak_less_idle, rel=0.1)
