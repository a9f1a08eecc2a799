"""What counts as divergence, on made-up losses."""

import math
import random

import pytest

from fsdp_trainer import load_recipe
from fsdp_trainer.training.loop.rollback import skipped_batches
from fsdp_trainer.training.loop.trend import Symptom, Trend

GOOD, NAN, OVERFLOW, HIGH = (3.0, False), (math.nan, True), (3.0, True), (9.0, False)


def first_finding(steps, *overrides):
    config, trend = load_recipe({}, overrides), Trend()
    for step, (loss, skipped) in enumerate(steps, 1):
        if finding := trend.add(config, step, loss, skipped):
            return step, finding.symptom, finding.onset
    return None


@pytest.mark.parametrize(
    ("steps", "override", "expected"),
    [
        ([GOOD] * 9 + [NAN] * 30, "precision=fp16", (34, Symptom.SKIPS, 10)),
        ([GOOD] * 9 + [OVERFLOW] * 30, "precision=bf16", (34, Symptom.SKIPS, 10)),
        ([OVERFLOW] * 99, "precision=fp16", (89, Symptom.SKIPS, 1)),
        ([GOOD] * 9 + ([NAN] * 20 + [GOOD]) * 9, "precision=bf16", (119, Symptom.SKIPS, 10)),
        ([GOOD] * 9 + [HIGH] * 200, "precision=bf16", (109, Symptom.SPIKE, 10)),
        ([GOOD] * 9 + [HIGH] * 5 + [NAN] * 30, "precision=bf16", (39, Symptom.SKIPS, 10)),
        ([GOOD, NAN], "optim.in_backward=true", (2, Symptom.WEIGHTS, 2)),
    ],
)
def test_divergence_is_dated_from_its_first_bad_step(steps, override, expected):
    assert first_finding(steps, override) == expected


@pytest.mark.parametrize(
    ("steps", "override"),
    [
        ([OVERFLOW] * 40 + [GOOD] * 9, "precision=fp16"),
        (([GOOD] * 9 + [HIGH] * 99) * 3, "precision=bf16"),
        ([GOOD, GOOD, NAN] * 500, "precision=bf16"),
        ([GOOD] * 9 + [HIGH] * 200, "train.spike_size=0"),
    ],
)
def test_a_falling_loss_scale_spikes_and_odd_skips_are_no_divergence(steps, override):
    assert first_finding(steps, override) is None


def test_skipped_stretches_add_up_as_deleting_them_from_a_list_would():
    draw = random.Random(0)
    for _ in range(200):
        rollbacks = [{"skip_at": draw.randint(1, 30), "batches": draw.randint(1, 9)} for _ in "abc"]
        expected = list(range(100))
        for one in rollbacks:
            del expected[one["skip_at"] - 1 : one["skip_at"] - 1 + one["batches"]]
        skips = skipped_batches(rollbacks)
        read = [step - 1 + sum(skips[s] for s in range(step + 1)) for step in range(1, 61)]
        assert read == expected[:60]
