import math
from dataclasses import replace

import pytest
import torch

from fsdp_trainer.config.gradient import GradientConfig
from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import Interrupted
from fsdp_trainer.kernels.base import COSTS
from fsdp_trainer.optim import make_groups
from fsdp_trainer.research.mezo.method import MeZO, mezo_move, mezo_update
from fsdp_trainer.research.noise import Noise, normal_table, sign_table, splitmix64
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.device_spec import spec
from tests.kernels.counting import count_plain
from tests.methods.harness import PlainBackend, build, flat, stage, sweep_over, tokens, true_grads

CPU = torch.device("cpu")


def weights(model):
    return flat(dict(model.named_parameters()))


def mezo_step(model, accumulate, rates=(0.1,), step=1, **optim):
    method = MeZO(GradientConfig(mode="mezo"), make_groups(model, OptimConfig(**optim)), seed=0)
    return method.step(PlainBackend(model), stage(step, rates), accumulate)


def watched(model, seen, fail_at=None):
    """A sweep that notes the weights which it meets."""

    def accumulate(function):
        if len(seen) == fail_at:
            raise Interrupted
        seen.append(weights(model))
        return sweep_over(tokens(), 3)(function)

    return accumulate


@pytest.mark.parametrize("step", [1, 2, 3])
def test_c_is_the_directional_derivative_and_the_step_follows_z(step):
    model, seen = build(), []
    before, gradient = weights(model), flat(true_grads(model, tokens()))
    loss = float(model(tokens()).loss.detach()) / 32
    totals, update = mezo_step(model, watched(model, seen), step=step)
    z = (seen[0] - seen[1]) / 2e-3
    assert (float(z.mean()), float(z.std())) == pytest.approx((0, 1), abs=0.04)
    c = float(z @ gradient)
    assert float(update.grad_norm) == pytest.approx(abs(c), abs=0.01 * float(gradient.norm()))
    assert float(totals.loss) == pytest.approx(loss, abs=1e-3)
    taken = math.copysign(float(update.grad_norm), c)
    torch.testing.assert_close(weights(model), before - 0.1 * taken * z)
    assert all(param.grad is None for param in model.parameters())


def test_decay_is_sgds():
    plain, decayed, start = build(), build(), build()
    mezo_step(plain, sweep_over(tokens()))
    mezo_step(decayed, sweep_over(tokens()), (0.1, 0.1), weight_decay=0.5)
    for a, b, w in zip(plain.parameters(), decayed.parameters(), start.parameters(), strict=True):
        torch.testing.assert_close(b, a - 0.05 * w if w.ndim == 2 else a)


def test_frozen_groups_are_not_even_perturbed():
    model, seen = build(), []
    before = weights(model)
    mezo_step(model, watched(model, seen), (0.1, 0.0), weight_decay=0.1)
    norms = flat({n: torch.full(p.shape, p.ndim == 1) for n, p in model.named_parameters()})
    for moved in (*seen, weights(model)):
        assert torch.equal(moved[norms], before[norms])
        assert not torch.equal(moved, before)


@pytest.mark.parametrize("fail_at", [0, 1])
def test_an_interrupted_step_can_be_taken_again_exactly(fail_at):
    model, straight = build(), build()
    with pytest.raises(Interrupted):
        mezo_step(model, watched(model, [], fail_at))
    torch.testing.assert_close(weights(model), weights(straight), rtol=2e-7, atol=1e-9)
    for each in (model, straight):
        mezo_step(each, sweep_over(tokens()))
    assert torch.equal(weights(model), weights(straight))


def test_a_non_finite_loss_skips_the_step():
    model = build()

    def accumulate(function):
        return replace(sweep_over(tokens())(function), loss=torch.tensor(math.inf))

    _, update = mezo_step(model, accumulate, (0.1, 0.1), weight_decay=0.5)
    assert update.skipped
    torch.testing.assert_close(weights(model), weights(build()), rtol=2e-7, atol=1e-9)


def test_the_noise_is_splitmix64():
    state, expected = 1234567, []
    for _ in range(5):
        x = state = (state + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(x ^ x >> 31)
    assert [x % 2**64 for x in splitmix64(1234567, torch.arange(5)).tolist()] == expected


@pytest.mark.parametrize(("table", "fourth_moment"), [(normal_table, 3), (sign_table, 1)])
def test_any_range_of_the_noise_can_be_drawn_alone(table, fourth_moment):
    noise = Noise(table())
    whole = noise.between(7, 0, 200_000, CPU)
    assert torch.equal(noise.between(7, 333, 1001, CPU), whole[333:1001])
    moments = [whole.mean(), whole.var(), (whole**4).mean() / fourth_moment]
    others = [(whole[1:] * whole[:-1]).mean(), (whole * noise.between(8, 0, 200_000, CPU)).mean()]
    assert torch.stack(moments + others).tolist() == pytest.approx([0, 1, 1, 0, 0], abs=0.02)


@pytest.mark.parametrize(
    ("operator", "rest"),
    [
        (mezo_move, (1, True)),
        (mezo_move, (-2, False)),
        (mezo_update, (0.1, torch.ones(()), None)),
        (mezo_update, (0.1, torch.ones(()), torch.ones(()))),
    ],
)
def test_the_declared_cost_is_the_counted_one(operator, rest):
    arguments = (torch.zeros(3 * spec(hardware.CPU).piece), normal_table(), 0, 0, *rest)
    declared, counted = COSTS[operator.name()](*arguments), count_plain(operator, arguments)
    assert declared.launches == pytest.approx(counted.launches, rel=0.1)
    assert declared.bytes == pytest.approx(counted.bytes, rel=0.2)
    assert declared.scratch == pytest.approx(counted.scratch, rel=0.2)
