import pytest
import torch

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import ParamGroup
from fsdp_trainer.kernels.updates.rounding import PERIOD, noise_offset, noise_table, store
from fsdp_trainer.optim import make_optimizer
from fsdp_trainer.tensors import whole_shard
from tests.optim.harness import NAMES, stage


def rounded(values, seed=0, name="w", step=1, position=0):
    out = torch.empty_like(values, dtype=torch.bfloat16)
    noise = noise_table(seed, torch.device("cpu"))
    store(out, values, torch.tensor(False), noise, noise_offset(seed, name, step, position))
    return out


@pytest.mark.parametrize("name", NAMES)
def test_a_thousand_updates_too_small_for_bf16_add_up(name):
    """Each turns a constant gradient of 1 into a step of the rate; Muon does up to a factor."""
    weight = torch.ones(64, 64, dtype=torch.bfloat16)
    rate = 1e-5
    if name == "muon":
        probe = torch.nn.Parameter(torch.zeros(64, 64))
        probe.grad = torch.ones(64, 64)
        torch.optim.Muon([probe], lr=1.0).step()
        rate /= -float(probe.detach().mean())
    optimizer = make_optimizer(
        OptimConfig(name=name, momentum=0),
        [ParamGroup(("w",), 0.0, block_matrices=name == "muon")],
        {"w": whole_shard("w", weight)},
        seed=0,
        group=None,
    )
    flags = torch.tensor(1.0), torch.tensor(False)
    for step in range(1, 1001):
        optimizer.update({"w": torch.ones_like(weight)}, stage(step, [rate]), *flags)
    assert float(weight.float().mean()) == pytest.approx(0.99, abs=4e-4)
    assert torch.tensor(1.0).bfloat16() - 1e-5 == 1


@pytest.mark.parametrize("value", [1.001, -1.001, 0.9999, 3e-20, -7.77e12])
def test_rounding_is_unbiased_and_picks_a_neighbour(value):
    values = torch.full((PERIOD,), value)
    out = rounded(values).double()
    low, high = out.unique()
    assert low < value < high == low.bfloat16().nextafter(torch.tensor(torch.inf).bfloat16())
    assert abs(out.mean() - values[0]) < 1e-4 * (high - low)


def test_what_bf16_holds_is_unchanged():
    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    torch.testing.assert_close(rounded(values.float()), values, rtol=0, atol=0, equal_nan=True)


def test_an_element_is_rounded_alike_in_any_shard():
    values = torch.randn(3 * PERIOD, generator=torch.Generator().manual_seed(0))
    cuts = [0, 5, 1000, 2 * PERIOD + 2000, len(values)]
    parts = [rounded(values[a:b], position=a) for a, b in zip(cuts, cuts[1:], strict=False)]
    assert torch.equal(torch.cat(parts), rounded(values))


@pytest.mark.parametrize("change", [{"seed": 1}, {"name": "v"}, {"step": 2}])
def test_seeds_tensors_and_steps_get_independent_noise(change):
    halfway = torch.full((20_000,), 1 + 2.0**-8)
    agreement = (rounded(halfway) == rounded(halfway, **change)).float().mean()
    assert float(agreement) == pytest.approx(0.5, abs=0.02)
