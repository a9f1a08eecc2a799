"""RMS normalisation: what it keeps under autocast, and what it declares."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks

from fsdp_trainer.kernels import norm
from fsdp_trainer.kernels.base import COSTS
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS
from tests.kernels.counting import count_plain


def test_a_gpu_keeps_only_the_16_bit_input_and_one_number_a_vector():
    saved = []
    with hardware.simulate(CARDS["h100"]), FakeTensorMode():
        x = torch.empty(10, 64, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.empty(64, requires_grad=True)
        hooks = saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t)
        with torch.autocast("cpu", torch.bfloat16), hooks:
            out = norm.rms_norm(x, weight, 1e-6)
        out.sum().backward()
    assert saved == [10 * 64 * 2, 64 * 2, 10 * 4]
    assert (out.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_compiled_code_calls_torchs_norm_outside_autocast(monkeypatch):
    """CUDA's autocast would run it in fp32."""
    seen = []
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.setattr(F, "rms_norm", lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
    with torch.autocast("cpu", torch.bfloat16):
        norm.rms_norm(torch.ones(2, 4), torch.ones(4), 1e-6)
    assert seen == [False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fakes_match_the_operators(dtype):
    x, weight = torch.randn(3, 2, 8).to(dtype).transpose(0, 1), torch.randn(8).to(dtype)
    torch.library.opcheck(norm.rms_norm_forward, (x, weight, 1e-6), test_utils="test_faketensor")
    arguments = (x.contiguous(), x, weight, norm.rms_norm_forward(x, weight, 1e-6)[1], True)
    torch.library.opcheck(norm.rms_norm_backward, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_declared_costs_are_the_counted_ones(dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # It has 70 kB of its own.
    x, weight = torch.randn(64, 512).to(dtype), torch.ones(512, dtype=dtype)
    scale = norm.rms_norm_forward(x, weight, 1e-6)[1]
    for operator, arguments in [
        (norm.rms_norm_forward, (x, weight, 1e-6)),
        (norm.rms_norm_backward, (x, x, weight, scale, True)),
        (norm.rms_norm_backward, (x, x, weight, scale, False)),
    ]:
        declared, counted = COSTS[operator.name()](*arguments), count_plain(operator, arguments)
        assert declared.launches == counted.launches
        assert declared.bytes == pytest.approx(counted.bytes, rel=0.03)
        assert declared.scratch == pytest.approx(counted.scratch, abs=4096)
