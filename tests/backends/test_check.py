"""`check` holds the parity matrix: every backend and offload mode beside plain PyTorch."""

import subprocess

import pytest

from fsdp_trainer import capabilities
from fsdp_trainer.backends import native
from fsdp_trainer.bench.references import fractus_direct
from fsdp_trainer.check import reference
from fsdp_trainer.check.compare import CASES, Comparison, Variant, layouts
from fsdp_trainer.config.schema import Config
from fsdp_trainer.distributed.world import connect
from tests.runs import PROGRAM

ALLOWED = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 5e-3}


@pytest.fixture(scope="module")
def table():
    done = subprocess.run([*PROGRAM, "check", "device=cpu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Warning" not in done.stderr
    return {line[:26].strip(): line[26:].split() for line in done.stdout.splitlines()}


@pytest.mark.parametrize("layout", layouts(2))
def test_two_ranks_match_plain_pytorch_in_loss_and_gradient_norm(table, layout):
    *errors, verdict = table[layout]
    for case, error in zip(CASES, errors, strict=True):
        assert float(error) <= ALLOWED[case.precision], case
    assert verdict == "ok"


@pytest.mark.parametrize("axis", ["expert_parallel", "context_parallel"])
def test_so_does_each_split(table, axis):
    *errors, verdict = table[f"fsdp2, {axis}"]
    assert max(map(float, errors)) <= ALLOWED["fp32"] and verdict == "ok"


def test_the_matrix_has_every_offload_mode_that_is_allowed():
    covered = {(layout["name"], layout.get("offload", "none")) for layout in layouts(2).values()}
    modes = [feature for feature in capabilities.FEATURES if feature.key == "backend.offload"]
    allowed = {
        (b, f.value) for b in capabilities.BACKENDS for f in modes if capabilities.allows(b, f, 2)
    }
    assert covered == allowed | {(backend, "none") for backend in capabilities.BACKENDS}


def test_the_reference_clips_and_has_unequal_targets():
    batches = reference.make_batches(9)
    curve = reference.plain_loop(reference.make_model("llama"), batches, "sgd")
    assert all(norm > reference.CLIP for _, norm in curve)
    assert len(set((batches[0][1] != -100).sum(1).tolist())) > 3


def test_a_gradient_that_is_one_percent_off_is_caught(tmp_path, monkeypatch):
    comparison = Comparison(connect(Config(device="cpu")), tmp_path)
    assert comparison.error({"name": "ddp"}, Variant("gpt", "adamw")) < 1e-4
    right = native.objective
    monkeypatch.setattr(native, "objective", lambda *args: right(*args) * 1.01)
    assert comparison.error({"name": "ddp"}, Variant("gpt", "adamw")) == pytest.approx(
        0.01, rel=0.05
    )


def test_a_fault_in_the_gradient_of_fractuss_experts_is_caught(tmp_path, monkeypatch):
    comparison = Comparison(connect(Config(device="cpu")), tmp_path)
    right = fractus_direct.experts

    def five_percent_off(*args):
        out = right(*args)
        return out.detach() + 1.05 * (out - out.detach())

    monkeypatch.setattr(fractus_direct, "experts", five_percent_off)
    assert comparison.error({"name": "ddp"}, Variant("fractus", "sgd")) > 10 * ALLOWED["fp32"]


@pytest.mark.slow
def test_compiled_runs_match_plain_pytorch():
    command = [*PROGRAM, "check", "device=cpu", "compile=true"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(", compiled") == len({row["name"] for row in layouts(2).values()})
