"""Compiled recipes at full size, with their fused kernels, against plain PyTorch."""

import pytest

from fsdp_trainer.bench.suite import Case
from tests.gpu.running import measure, numbers, require

pytestmark = pytest.mark.gpu
STEP = {"compile": True, "train.global_batch": 8, "train.micro_batch": 4}


@pytest.mark.parametrize(("precision", "limit"), [("bf16", 3e-2), ("fp16", 5e-3)])
def test_gpt_124m_matches_a_plain_fp32_loop(precision, limit, report, tmp_path):
    if precision == "bf16":
        require("has_bf16")
    # Under SGD, a gradient of the wrong size shows in later losses too.
    shared = STEP | {"optim.name": "sgd", "optim.weight_decay": 0}
    exact = {"precision": "fp32", "compile": False, "train.micro_batch": 2}
    cases = {
        "ours": Case(recipe="gpt-124m", set=shared | {"precision": precision}),
        "plain": Case(recipe="gpt-124m", set=shared | exact, runner="plain"),
    }
    ours, plain = measure(tmp_path, cases)
    report(f"gpt-124m, {precision}", ours)
    assert numbers(ours) == pytest.approx(numbers(plain), rel=limit)


def test_gpt_1b_learns_text(report, tmp_path):
    require("has_bf16")
    fitting = {"precision": "bf16_pure", "recompute": "selective", "train.micro_batch": 1}
    case = Case(recipe="gpt-1b", set=STEP | fitting, data="text", steps=7)
    (ours,) = measure(tmp_path, {"ours": case})
    report("gpt-1b, bf16_pure", ours)
    assert ours.losses[-1] < ours.losses[0]
