"""Offload's streams and pinned memory, which no CPU has."""

import pytest

from fsdp_trainer.bench.suite import Case
from tests.gpu.running import measure, numbers, require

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
