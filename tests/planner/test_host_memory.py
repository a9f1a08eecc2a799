"""The host cache in a plan."""

from fsdp_trainer import load_recipe
from fsdp_trainer.planner.answers import plan
from fsdp_trainer.planner.usage import Target
from tests.runs import SMALL_GPT


def test_the_plan_counts_the_whole_cache(apart):
    peaks = [
        apart(plan, load_recipe(SMALL_GPT, {"memory.host_cache_mib": size}), Target(1))
        for size in (0, 300)
    ]
    assert peaks[1]["device_peak_bytes"] - peaks[0]["device_peak_bytes"] == 300 << 20


def test_the_default_cache_adds_at_most_128_mib_to_a_small_run(apart):
    none, auto = (
        apart(plan, load_recipe(SMALL_GPT, changes), Target(1))["device_peak_bytes"]
        for changes in ({"memory.host_cache_mib": 0}, {})
    )
    assert none < auto <= none + (128 << 20)
