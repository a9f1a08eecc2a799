"""Each method beside the library, or the few lines of PyTorch, that define it."""

from functools import partial

import pytest
import torch

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.optim import make_filter
from fsdp_trainer.runtime import hardware
from fsdp_trainer.tensors import whole_shard
from tests.kernels.forms import every_form
from tests.optim import harness
from tests.optim.harness import MATRICES, SHAPES, STACKS, Run, draw, reference, update_error

pytestmark = [pytest.mark.usefixtures("small_pieces", "form"), every_form]
ADAMW = partial(torch.optim.AdamW, betas=(0.9, 0.95), foreach=False)


def assert_same_weights(run, expected):
    got = {name: run.weights()[name] for name in expected}
    torch.testing.assert_close(got, expected, rtol=2e-6, atol=2e-7)


def test_adamw_matches_torch():
    settings = {"betas": (0.8, 0.99), "eps": 1e-3}
    run = Run("adamw", **settings).steps(1, 5, divisor=3.0)
    assert_same_weights(run, reference(partial(ADAMW, **settings), 5))


@pytest.mark.parametrize("momentum", [0.0, 0.7])
@pytest.mark.parametrize("divisor", [1.0, 3.0, 3.0 * 2**16])
def test_sgd_matches_torch(momentum, divisor):
    run = Run("sgd", momentum=momentum).steps(1, 5, divisor=divisor)
    assert_same_weights(run, reference(partial(torch.optim.SGD, momentum=momentum), 5))
    assert bool(run.optimizer.state()) == bool(momentum)


def test_adafactor_matches_transformers():
    from transformers.optimization import Adafactor

    run = Run("adafactor").steps(1, 6, divisor=3.0)
    make = partial(Adafactor, scale_parameter=False, relative_step=False)
    assert_same_weights(run, reference(make, 6))


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(("bf16", "tolerance"), [(True, 1e-4), (False, 0.05)])
def test_muon_matches_torch(monkeypatch, steps, bf16, tolerance):
    """Without bf16 hardware we iterate in fp32, and differ by torch's own rounding."""
    monkeypatch.setattr(hardware, "has_bf16", lambda device: bf16)
    run = Run("muon").steps(1, steps, divisor=4.0)
    for name, expected in reference(torch.optim.Muon, steps, MATRICES).items():
        assert update_error(name, run.weights()[name], expected) < tolerance, name
    assert_same_weights(run, reference(ADAMW, steps, harness.OTHERS | harness.VECTORS))


@pytest.mark.parametrize("name", STACKS)
def test_muon_takes_each_expert_on_its_own(name):
    experts = [torch.nn.Parameter(expert.clone()) for expert in draw(name, 0)]
    optimizer = torch.optim.Muon(experts, lr=harness.RATES[0], weight_decay=harness.DECAYS[0])
    for step in (1, 2):
        for expert, grad in zip(experts, draw(name, step), strict=True):
            expert.grad = grad
        optimizer.step()
    got = Run("muon").steps(1, 2).weights()[name]
    assert update_error(name, got, torch.stack(experts).detach()) < 0.05


def test_adamw8bit_stays_within_3_percent_of_adamw():
    run = Run("adamw8bit").steps(1, 20, divisor=3.0)
    coded = {s.name.split("/")[0] for s in run.optimizer.state() if s.data.dtype == torch.uint8}
    assert coded == {"tall", "wide", "thin", "stack", "embedding"}
    for name, expected in reference(ADAMW, 20).items():
        error = update_error(name, run.weights()[name], expected)
        assert error < (0.03 if name in coded else 1e-5), name


def test_adamw8bit_stays_within_1_percent_of_torchao():
    from torchao.optim import AdamW8bit

    with torch.compiler.set_stance("force_eager"):
        expected = reference(partial(AdamW8bit, betas=(0.9, 0.95)), 5, ["thin"])["thin"]
    assert update_error("thin", Run("adamw8bit").steps(1, 5).weights()["thin"], expected) < 0.01


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
def test_grokfast_matches_its_formula_under_a_changing_loss_scale(dtype, tolerance):
    params = {name: whole_shard(name, draw(name, 0, dtype)) for name in SHAPES}
    grokfast = make_filter(OptimConfig(grokfast=1.5), params)
    means = {name: draw(name, 1) for name in SHAPES}
    for step in range(1, 5):
        scale = 2.0**step
        grads = {name: draw(name, step, dtype) * scale for name in SHAPES}
        grads["tall"] = grads["tall"].T.contiguous().T
        grokfast.apply(grads, torch.tensor(scale), torch.tensor(False))
        for name in SHAPES:
            means[name] = 0.95 * means[name] + 0.05 * draw(name, step)
            expected = draw(name, step) + 1.5 * means[name]
            got = grads[name].float() / scale
            torch.testing.assert_close(got, expected, rtol=tolerance, atol=1e-6)


def test_grokfast_is_off_by_default():
    assert make_filter(OptimConfig(), {}) is None
