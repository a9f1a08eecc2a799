import pytest
import torch
import transformers

from fsdp_trainer import load_recipe
from fsdp_trainer.optim.schedule import Schedule


@pytest.mark.parametrize("name", ["cosine", "linear", "constant", "wsd"])
@pytest.mark.parametrize("warmup", [0, 4, 0.2])
def test_rates_follow_transformers(name, warmup):
    config = load_recipe({"optim": {"lr": 1.0, "schedule": name, "warmup": warmup}})
    optimizer, steps = torch.optim.SGD([torch.zeros(1)], 1.0), 4 if warmup else 0
    theirs = {
        "cosine": lambda: transformers.get_cosine_schedule_with_warmup(optimizer, steps, 20),
        "linear": lambda: transformers.get_linear_schedule_with_warmup(optimizer, steps, 20),
        "constant": lambda: transformers.get_constant_schedule_with_warmup(optimizer, steps),
        "wsd": lambda: transformers.get_wsd_schedule(optimizer, steps, 4, 20, decay_type="linear"),
    }[name]().lr_lambdas[0]
    # Theirs spends the first step at zero, where ours is already one step up the ramp.
    expected = [theirs(step if step <= steps else step - 1) for step in range(1, 21)]
    assert [Schedule(config, 20).lr(step) for step in range(1, 21)] == pytest.approx(expected)


def test_the_rate_decays_to_its_floor():
    config = load_recipe({"optim": {"lr": 3e-4, "final_lr_ratio": 0.1}})
    assert Schedule(config, 10**6).lr(10**6) == pytest.approx(3e-5)


def test_length_grows_at_constant_tokens():
    config = load_recipe({"train": {"length_growth": True}, "data": {"seq_len": 64}})
    stages = [Schedule(config, 20).plan(step) for step in range(1, 21)]
    assert [stage.length for stage in stages] == [8] * 4 + [16] * 5 + [32] * 5 + [64] * 6
    assert {(s.rows * s.length, s.micro_rows * s.length) for s in stages} == {(8 * 64, 64)}
