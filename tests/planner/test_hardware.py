"""What `hardware` makes of GPUs that torch describes, and of CPUs with and without bf16."""

import os
from types import SimpleNamespace

import pytest
import torch

from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS

AOTRITON = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def install(monkeypatch):
    """Makes torch describe one GPU, and claims it."""

    def claim(name, major, minor, built=CUDA_13, hip=None):
        found = SimpleNamespace(name=name, major=major, minor=minor, total_memory=8 << 30)
        found.gcnArchName = built[0]
        answers = {"is_available": True, "device_count": 1, "get_arch_list": built}
        answers |= {"get_device_properties": found, "get_device_name": name}
        answers |= {"set_device": None, "set_per_process_memory_fraction": None}
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.version, "hip", hip)
        hardware._installed.cache_clear()
        return hardware.claim_device("auto", 0, 0.85)

    monkeypatch.setattr(os, "environ", {})
    yield claim
    hardware._installed.cache_clear()


def test_a_radeon_gets_fused_attention(install):
    install("NVIDIA H200", 9, 0)
    assert AOTRITON not in os.environ
    device = install("AMD Radeon RX 7900 GRE", 11, 0, ["gfx1100"], hip="7.0")
    assert os.environ[AOTRITON] == "1"
    assert hardware.gpu(device).name == "rx7900gre"
    os.environ[AOTRITON] = "0"
    install("AMD Radeon RX 7900 GRE", 11, 0, ["gfx1100"], hip="7.0")
    assert os.environ[AOTRITON] == "0"


def test_a_gpu_that_torch_has_no_code_for_is_refused(install):
    with pytest.raises(UserError, match=r"no code for the Tesla V100.* 7\.0.*sm_75.*device=cpu"):
        install("Tesla V100-SXM2-16GB", 7, 0)
    with pytest.raises(UserError, match=r"12\.0"):
        install("NVIDIA GeForce RTX 5090", 12, 0, ["sm_70", "sm_90"])
    assert install("Tesla V100-SXM2-16GB", 7, 0, ["sm_70"]).type == "cuda"
    assert install("NVIDIA GeForce RTX 4080", 8, 9).type == "cuda", "sm_86 code runs on it"
    assert install("A later GPU", 13, 0).type == "cuda", "PTX is compiled for it"


def test_a_known_gpu_has_its_data_sheet_and_its_own_memory(install):
    device = install("NVIDIA GeForce RTX 5060 Ti", 12, 0)
    assert hardware.total_memory(device) == 8 << 30
    assert hardware.matmul_ceiling(device, torch.bfloat16) == 47.4e12
    assert hardware.matmul_ceiling(device, torch.float32) == 23.7e12
    assert not hardware.gpu(install("NVIDIA GeForce RTX 4080 Laptop GPU", 8, 9)).half_flops


def test_a_simulated_card_answers_for_any_device():
    with hardware.simulate(CARDS["t4"]):
        assert not hardware.has_bf16(hardware.CPU) and not hardware.runs_bf16(hardware.CPU)
        assert hardware.total_memory(hardware.CPU) / 2**30 == pytest.approx(14.56, abs=0.01)
    assert hardware.gpu(hardware.CPU) is None


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, 400), (False, 100)])
def test_an_emulated_type_is_held_to_the_rate_of_fp32(has_bf16, expected, monkeypatch):
    """A step's emulated products can outrun any one that is timed, which gave an MFU of 141%."""
    rates = {torch.float32: 100, torch.bfloat16: 400 if has_bf16 else 7, torch.float16: 5}
    monkeypatch.setattr(hardware, "has_bf16", lambda _: has_bf16)
    monkeypatch.setattr(hardware, "_measured_flops", lambda _, dtype, seconds: rates[dtype])
    assert hardware.matmul_ceiling(hardware.CPU, torch.bfloat16) == expected
    assert hardware.matmul_ceiling(hardware.CPU, torch.float16) == 100
