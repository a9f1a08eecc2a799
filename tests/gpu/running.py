"""Benchmark cases on the GPU, and their plans. GPU_TESTS=toy shrinks them and uses the CPU."""

import os
import subprocess

import pytest
import torch

from fsdp_trainer.check.measure import run_cases
from fsdp_trainer.runtime import hardware
from tests.runs import PROGRAM

TOY = os.environ.get("GPU_TESTS") == "toy"
DEVICE = "cpu" if TOY else "cuda"
if TOY:
    os.environ.setdefault("TRITON_INTERPRET", "1")
CAP = 13.6
_SHAPE = {"model.vocab_size": 512, "model.n_layers": 2, "model.d_model": 64, "model.n_heads": 2}
_HF = {"vocab_size": 512, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 0}
_HF |= {"hidden_size": 64, "intermediate_size": 128}
TINY = {
    "hf": {"model.config": _HF, "model.pretrained": False},
    "gpt": _SHAPE | {"model.d_ff": 128, "model.n_kv_heads": 2},
    "fractus": _SHAPE | {"model.n_experts": 8, "model.expert_width": 32, "model.expert_rank": 8},
}
# Large enough for tensors, not the process, to be most of the peak.
_WIDTH = {"model.vocab_size": 4096, "model.n_layers": 4, "model.d_model": 1024, "model.n_heads": 16}
WIDE = {
    "hf": {"model.config": _HF | {"hidden_size": 2048, "intermediate_size": 6144}},
    "gpt": _WIDTH | {"model.d_ff": 2816},
    "fractus": _WIDTH | {"model.n_experts": 32},
}


def require(ability):
    """Skips unless the card has this property. A CPU emulates them all."""
    if not TOY and not getattr(hardware.gpu(torch.device(DEVICE, 0)), ability):
        pytest.skip(f"needs a card with {ability}")


def measure(folder, cases, toy=TINY):
    """Runs each case once, under the allocator cap of a 16 GB card."""
    capped = {}
    for name, case in cases.items():
        changes = {"device": DEVICE} | ({"kernels": "fused"} if case.runner == "ours" else {})
        if TOY:
            changes |= toy[case.config().model.kind] | {"data.seq_len": 16}
        ranks = min(case.ranks, 1 if TOY else hardware.count_gpus())
        fields = {"cap_gib": CAP, "ranks": ranks, "repeats": 1, "set": case.set | changes}
        capped[name] = case.model_copy(update=fields)
    runs = run_cases(capped, folder)
    for run in runs:
        if run.status == "skipped":
            pytest.skip(run.reason)
        logs = "".join(log.read_text()[-3000:] for log in folder.glob("*.log"))
        assert run.status == "ok", f"{run.name}: {run.reason}\n{logs}"
        assert run.on_gpu != TOY
    return runs


def run_check(log, *settings):
    """Its lines are stored as they come, in case the part is stopped."""
    command = [*PROGRAM, "check", f"device={DEVICE}", "kernels=fused", *settings]
    with log.open("w") as file:
        done = subprocess.run([*command, *["--world-size=1"] * TOY], stdout=file, stderr=file)
    print(printed := log.read_text())
    assert done.returncode == 0, printed.splitlines()[-1]
    assert f"over {'gloo' if TOY else 'cpu:gloo,cuda:nccl'}" in printed
    assert " planned |" in printed
    return printed


def numbers(run):
    return [step[key] for step in run.runs[0]["steps"] for key in ("loss", "grad_norm")]
