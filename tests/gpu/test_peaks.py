"""The benchmarks' runs under the allocator cap of a 16 GB card, and their plans."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from fsdp_trainer import hardware
from fsdp_trainer.bench.harness import run_suite
from fsdp_trainer.bench.results import measured
from fsdp_trainer.bench.suite import load_suite
from tests.gpu.scale import DEVICE, TOY

pytestmark = pytest.mark.gpu

GIB, CAP = 1 << 30, 13.6
# Large enough for tensors, not the process, to be most of the peak.
_SHAPE = {"model.vocab_size": 4096, "model.n_layers": 4, "model.d_model": 1024, "model.n_heads": 16}
_QWEN = {"vocab_size": 4096, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 0}
SHRUNK = {
    "hf": {"model.config": _QWEN},
    "gpt": _SHAPE | {"model.d_ff": 2816},
    "fractus": _SHAPE | {"model.n_experts": 32},
}


def run_case(suite_name, name, folder):
    suite = load_suite(suite_name)
    case = suite.cases[name]
    changes = {"device": DEVICE, "compile": False, "backend.cpu_adam": False}
    if TOY:
        changes |= SHRUNK[case.config().model.kind] | {"data.seq_len": 16}
    ranks = min(case.ranks, 1 if TOY else hardware.count_gpus())
    fields = {"cap_gib": CAP, "ranks": ranks, "steps": 1, "set": case.set | changes}
    suite = replace(suite, cases={name: case.model_copy(update=fields)})
    run = measured(run_suite(suite, [name], folder))[name]
    assert run.status == "ok", run.reason
    assert run.on_gpu != TOY
    return run


def predicted(run, folder):
    recipe = folder / "recipe.yaml"
    recipe.write_text(json.dumps(run.config))
    command = ["plan", str(recipe), "--world-size", str(run.case.ranks), "--json"]
    printed = subprocess.check_output([sys.executable, "-m", "fsdp_trainer", *command], text=True)
    return json.loads(printed.splitlines()[-1])["device_peak_bytes"]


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
def test_a_full_size_run_fits_as_planned(name, budget, tmp_path):
    run = run_case("fit", name, tmp_path)
    assert len(run.losses) == 2 and run.runs[0]["save_seconds"] is not None
    assert run.peak <= budget * GIB
    assert predicted(run, tmp_path) == pytest.approx(run.peak_less_idle, rel=0.1)


@pytest.mark.parametrize(
    "layout", ["ddp", "fsdp2", "fsdp2-offload-all", "zero1", "zero2", "zero3", "zero3-offload-all"]
)
def test_each_backend_peaks_as_planned(layout, tmp_path):
    run = run_case("backends", f"{layout}/ours", tmp_path)
    assert predicted(run, tmp_path) == pytest.approx(run.peak_less_idle, rel=0.1)
