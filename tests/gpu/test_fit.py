"""The full-size recipes under the allocator cap of a 16 GB card, and their plans."""

import pytest

from fsdp_trainer.bench.suite import load_suite
from tests.gpu.running import CAP, WIDE, measure, require

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("qwen3-1.7b/adafactor", 9),
        ("qwen3-1.7b/adamw8bit", CAP),
        ("qwen3-1.7b/dora", CAP),
        ("gpt-1b/adamw", CAP),
        ("fractus-1b/sgd", CAP),
        ("fractus-1b/adamw", CAP),
    ],
)
def test_a_full_size_run_fits_as_planned(name, budget, report, tmp_path):
    require("has_bf16")
    case = load_suite("fit").cases[name]
    case = case.model_copy(update={"set": case.set | {"compile": False}})
    (run,) = measure(tmp_path, {"ours": case}, toy=WIDE)
    predicted = report(name, run)["device_peak_bytes"]
    assert len(run.losses) == 2 and run.runs[0]["save_seconds"] is not None
    assert run.peak <= budget * 2**30
    assert predicted == pytest.approx(run.peak_less_idle, rel=0.1)
