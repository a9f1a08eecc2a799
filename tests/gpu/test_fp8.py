"""fp8 beside bf16."""

from statistics import fmean

import pytest

import fsdp_trainer
from fsdp_trainer.bench.suite import Case
from tests.gpu.running import DEVICE, TOY, measure, require

pytestmark = pytest.mark.gpu


def validation_loss(precision, out):
    shorter = ["train.steps=10", "train.global_batch=2", "eval.tokens=512"] if TOY else []
    settings = [f"device={DEVICE}", "kernels=fused", f"precision={precision}", *shorter]
    seeds = range(1 if TOY else 5)  # Any change of rounding moves one run by several percent.
    runs = ([*settings, f"seed={seed}", f"out={out}-{seed}"] for seed in seeds)
    return fmean(fsdp_trainer.train("demo", run).val_loss for run in runs)


def test_the_demo_ends_within_3_percent_of_bf16(apart, tmp_path):
    require("has_fp8")
    fp8, bf16 = (apart(validation_loss, name, tmp_path / name) for name in ("fp8", "bf16"))
    assert fp8 != bf16 and fp8 == pytest.approx(bf16, rel=0.03)


def test_compiled_gpt_1b_follows_bf16(report, tmp_path):
    require("has_fp8")
    shared = {"compile": True, "recompute": "full", "train.global_batch": 8, "train.micro_batch": 1}
    cases = {
        precision: Case(recipe="gpt-1b", set=shared | {"precision": precision}, steps=5)
        for precision in ("fp8_pure", "bf16_pure")
    }
    fp8, bf16 = measure(tmp_path, cases)
    report("gpt-1b, fp8_pure", fp8)
    report("gpt-1b, bf16_pure", bf16)
    assert fp8.losses == pytest.approx(bf16.losses, rel=0.01)
