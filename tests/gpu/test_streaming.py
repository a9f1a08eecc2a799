"""Offload's streams and pinned memory, which no CPU has."""

import pytest

from fsdp_trainer.bench.suite import Case
from tests.gpu.running import CAP, WIDE, measure, numbers, require

pytestmark = pytest.mark.gpu
OFFLOADED = {"backend.offload": "all", "recompute": "offload"}
UNCLIPPED = {"optim.clip": 0, "optim.in_backward": True, "train.micro_batch": 4}


@pytest.mark.parametrize(
    "settings", [{}, UNCLIPPED, {"precision": "bf16"}], ids=["clipped", "in-backward", "masters"]
)
def test_a_streamed_run_has_the_numbers_of_a_resident_one(settings, tmp_path):
    require("has_bf16")
    shared = {"backend.name": "fsdp2", "precision": "bf16_pure", "recompute": "full"}
    shared |= {"train.global_batch": 4, "train.micro_batch": 2, "compile": False} | settings
    cases = {
        name: Case(recipe="gpt-124m", set=shared | changes, steps=5)
        for name, changes in (("resident", {}), ("streamed", OFFLOADED))
    }
    resident, streamed = measure(tmp_path, cases)
    assert numbers(streamed) == pytest.approx(numbers(resident), rel=1e-2)


@pytest.mark.parametrize("clip", [1, 0])
def test_the_8b_recipe_fits_as_planned(clip, report, tmp_path):
    require("has_bf16")
    settings = {"model.pretrained": False, "optim.clip": clip, "compile": False}
    case = Case(recipe="qwen3-8b-cpt", set=settings, steps=2)
    (run,) = measure(tmp_path, {"ours": case}, toy=WIDE)
    predicted = report(f"qwen3-8b-cpt optim.clip={clip}", run)["device_peak_bytes"]
    assert run.peak <= CAP * 2**30
    assert predicted == pytest.approx(run.peak_less_idle, rel=0.1)
