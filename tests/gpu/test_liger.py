"""Our loop beside HF Trainer with Liger's kernels. On a CPU, Trainer stands in without them."""

import pytest

from fsdp_trainer.bench.suite import Case
from tests.gpu.running import TOY, measure, numbers, require

pytestmark = pytest.mark.gpu


def test_qwen3_matches_hf_trainer_with_liger(report, tmp_path):
    require("has_bf16")
    pytest.importorskip("liger_kernel", reason="pip install --no-deps liger-kernel")
    shared = {"recipe": "qwen3-1.7b-cpt", "warmup": 2, "steps": 5}
    settings = {"model.pretrained": False, "recompute": "full"}
    cases = {
        "ours": Case(**shared, set=settings | {"compile": True}),
        "liger": Case(**shared, set=settings, runner="hf" if TOY else "liger"),
    }
    ours, liger = measure(tmp_path, cases)
    report("qwen3-1.7b-cpt", ours)
    report("HF Trainer with Liger", liger)
    # Later steps differ by design: Trainer rounds small updates of bf16 weights away.
    assert numbers(ours)[:2] == pytest.approx(numbers(liger)[:2], rel=3e-2)
    assert ours.losses[0] == pytest.approx(liger.losses[0], rel=1e-3)
