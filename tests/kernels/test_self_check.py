"""A fused form is checked at its first use, and the plain one stands in if it fails."""

import pytest
import torch

from fsdp_trainer import UserError
from fsdp_trainer.kernels import all_kernels, base
from fsdp_trainer.kernels.base import Kernel
from fsdp_trainer.kernels.compiled import CompiledKernel
from fsdp_trainer.kernels.updates import sgd
from fsdp_trainer.runtime import device_spec, hardware
from fsdp_trainer.runtime.cards import CARDS
from tests.kernels.forms import COMPILED, CPU

either_class = pytest.mark.parametrize("kind", [Kernel, CompiledKernel])


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(base, "KERNELS", [])
    with hardware.simulate(CARDS["rtx4080"]):
        yield


def doubling(kind, fused):
    return kind("doubling", lambda x: x.mul_(2), fused, lambda _: (torch.arange(1.0, 5.0),))


def no_compiler(x):
    raise RuntimeError("no compiler\nand a long trace")


@either_class
def test_a_right_form_is_checked_once_and_then_used(kind, caplog):
    sizes = []
    kernel = doubling(kind, lambda x: sizes.append(len(x)) or x.add_(x))
    assert [kernel(torch.ones(n)).sum() for n in (2, 3)] == [4, 6]
    assert sizes == [4, 2, 3] and not caplog.records


@either_class
@pytest.mark.parametrize(
    "fused",
    [lambda x: x.mul_(2.1), lambda x: x * 2, lambda x: x.mul_(torch.nan), no_compiler],
    ids=["wrong result", "argument left unchanged", "NaN", "does not compile"],
)
def test_a_wrong_form_is_reported_once_and_replaced(kind, fused, caplog):
    kernel, x = doubling(kind, fused), torch.ones(3)
    kernel(kernel(x))
    assert x.tolist() == [4, 4, 4]
    (message,) = caplog.messages
    assert "doubling" in message and "plain" in message and "\n" not in message


@either_class
def test_running_out_of_memory_is_not_blamed_on_the_kernel(kind):
    def fused(x):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        doubling(kind, fused)(torch.ones(3))


@either_class
def test_under_kernels_fused_a_failure_ends_the_run(kind):
    kernel = doubling(kind, no_compiler)
    kernel(torch.ones(3))  # An earlier run of this process went on without it.
    with device_spec.choose("fused", CPU), pytest.raises(UserError, match="doubling.*no compiler"):
        kernel(torch.ones(3))


@pytest.mark.parametrize("card", [None, "rtx4080"])
@pytest.mark.parametrize("kernels", ["auto", "fused", "plain"])
def test_which_form_is_taken(card, kernels):
    calls = []
    kernel = doubling(CompiledKernel, lambda x: calls.append(x) or x.add_(x))
    with device_spec.simulate(CARDS.get(card), kernels):
        assert kernel(torch.ones(3)).sum() == 6
    assert bool(calls) == (kernels == "fused" or (kernels == "auto" and card is not None))


def test_a_gpu_with_no_compiler_keeps_only_torch_s_own_kernels(monkeypatch):
    monkeypatch.setattr(hardware, "can_compile", lambda _: False)
    with device_spec.simulate(CARDS["h100"]):
        found = device_spec.spec(CPU)
    assert not (found.compiles or found.triton) and found.attention == "varlen" and found.grouped_mm


def test_each_type_has_its_own_check(caplog):
    kernel = doubling(CompiledKernel, lambda x: x.mul_(3 if x.dtype == torch.float16 else 2))
    for dtype in (torch.float32, torch.float16):
        x = torch.ones(3, dtype=dtype)
        assert kernel(x).sum() == 6
        assert kernel.will_fuse(x) == (dtype == torch.float32)
    assert len(caplog.records) == 1


def test_rounding_to_nearest_fails_the_check(monkeypatch):
    def to_nearest(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sgd, "store", lambda out, values, *_: out.copy_(values))
            real.plain(*arguments)

    real = COMPILED["sgd_update"]
    CompiledKernel("sgd", real.plain, real.plain, real.example).check(CPU)
    with pytest.raises(ArithmeticError):
        CompiledKernel("sgd", real.plain, to_nearest, real.example).check(CPU)


def test_every_kernel_is_listed_and_its_check_leaves_the_generator_alone():
    assert {"chunk_loss", "adamw_update", "adafactor_apply"} <= {k.name for k in all_kernels()}
    before = torch.get_rng_state()
    for kernel in COMPILED.values():
        kernel.example(CPU)
    assert torch.equal(torch.get_rng_state(), before)
