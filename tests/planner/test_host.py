"""`--host`, and what a plan counts of offload."""

import pytest

from fsdp_trainer import load_recipe
from fsdp_trainer.cli.main import main
from fsdp_trainer.costs import Sizes, Traffic, Usage
from fsdp_trainer.planner import fitting, worker
from fsdp_trainer.planner.timing import FIRST, LAST, MIDDLE, UPDATE, Work, step_speed
from fsdp_trainer.planner.usage import GIB, MIB, Plan, Target, parse_size
from fsdp_trainer.runtime.cards import CARDS
from tests.planner.test_plan import made_up_estimator, made_up_plan, made_up_seconds, planned
from tests.runs import SMALL_GPT

WEIGHTS = 2 * 8_190_735_360


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "copies"), [("--host 64GB", 2), ("optim.clip=0 --host 32GB", 1)]
)
def test_the_8b_recipe_fits_as_it_is(settings, copies, apart):
    answer = apart(planned, f"qwen3-8b-cpt --card rtx4080 {settings}")
    assert (2 * answer["params"], answer["fits"], answer["syncs_per_step"]) == (WEIGHTS, True, 1)
    pinned = copies * WEIGHTS + 36 * 16 * 2048 * 4096 * 2
    assert pinned < answer["host_peak_bytes"] < pinned + GIB / 2


SMALL = f"{SMALL_GPT} eval.every=0 model.n_layers=2 model.vocab_size=256 model.d_model=1024"
SMALL += " --card rtx4080"


def test_offloaded_inputs_move_to_the_host(apart):
    line = f"{SMALL} model.n_layers=12 train.global_batch=64 train.micro_batch=64 precision=fp32"
    line += " data.seq_len=1024 compile=false"
    full, offload = (apart(planned, f"{line} recompute={mode}") for mode in ("full", "offload"))
    each = 64 * 1024 * 1024 * 4
    assert offload["host_peak_bytes"] - sum(full["host"]["training"].values()) == 12 * each
    # The peak moves to the first block, which has its input back, and nearly all gradients exist.
    before, after = (answer["device"]["training"]["activations"] for answer in (full, offload))
    assert before - after == pytest.approx(11 * each, rel=0.01)
    assert offload["device_peak_bytes"] < full["device_peak_bytes"] - 9 * each


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [("bf16_pure", 4 * (1 + 0.5 / 10) + 0.5 + 2), ("bf16", 4 * (1 + 0.5 / 10) + 3)],
)
def test_copies_hide_behind_kernels_but_for_those_of_the_update(settings, seconds):
    """A tenth of the weights are outside blocks. fp32 masters are updated at the host's 40 GB/s."""
    shape = ["train.global_batch=4", "train.micro_batch=1", "backend.offload=all"]
    config, bus = load_recipe(SMALL_GPT, [*shape, f"precision={settings}"]), 0.8 * 31.5e9
    parts = dict.fromkeys((FIRST, MIDDLE, LAST), Work(1.0, bus=0.2 * bus))
    parts[UPDATE] = Work(0.5, bytes=120e9, bus=2 * bus)
    target, sizes = Target(1, CARDS["rtx4080"]), Sizes(10, 10, 1, 1, 3, 1, 4)
    hidden, longer = (
        step_speed(config, target, parts, Traffic(streamed=each * bus), sizes).seconds
        for each in (0.3, 2.8)
    )
    assert (hidden, longer) == pytest.approx((seconds, seconds + 4 * (3 - 1.05)))


@pytest.mark.slow
def test_a_host_that_is_too_small_is_told_what_would_fit(apart):
    line = f"{SMALL} backend.offload=all data.seq_len=16 train.micro_batch=16 optim.name=adafactor"
    needed = apart(planned, line)["host_peak_bytes"]
    assert apart(planned, f"{line} --host {needed // MIB + 1}MB")["fits"]
    answer = apart(planned, f"{line} --host {needed // MIB - 1}MB")
    assert not answer["fits"] and answer["device_peak_bytes"] < answer["budget_bytes"]
    remedies = [remedy.partition(" (")[0] for remedy in answer["remedies"]]
    assert "precision=bf16_pure" in remedies and remedies[0].endswith("to --fit")
    assert 0 <= parse_size(remedies[-1].removeprefix("a host of ")) - needed < 0.01 * GIB


def plan_with_host(config, target):
    plan, rows = made_up_plan(config, target), config.train.micro_batch
    held = {"none": 0, "optimizer": 150, "all": 250}[config.backend.offload]
    held += 8 * rows * (config.recompute == "offload")
    return Plan(plan.device, {"training": Usage(weights=held)}, plan.speed)


@pytest.mark.parametrize("host", [0, 350, 520, 600])
def test_the_search_keeps_all_ranks_within_the_host(host, monkeypatch):
    monkeypatch.setattr(fitting, "predict", plan_with_host)
    monkeypatch.setattr(fitting, "Estimator", made_up_estimator)
    config = load_recipe("gpt-124m", ["train.global_batch=12", "model.n_layers=1"])
    target = Target(2, CARDS["rtx4080"], host=host)
    every = [run for family in fitting.families(config, target, ()) for run in family]
    for budget in (6, 40, 300, 520):
        plans = [(run, plan_with_host(run, target)) for run in every]
        fit = [run for run, p in plans if p.device_peak <= budget and 2 * p.host_peak <= host]
        found, least = (
            find(config, target, (), budget) for find in (fitting.fastest, fitting.smallest)
        )
        assert (found is not None) == least.fits(target, budget) == bool(fit)
        if fit:
            best = min(made_up_seconds(run, target) for run in fit)
            assert found.config.changed({fitting.RESIDENT: 0}) in fit
            assert found.plan.speed.seconds <= best / 0.9


@pytest.mark.parametrize("command", ["plan", "train"])
def test_a_size_needs_its_unit(command, capsys):
    assert main([command, SMALL_GPT, "--host", "64"]) == 2
    assert "--host 64: expected a size with its unit" in capsys.readouterr().err


def test_train_refuses_before_it_makes_anything(tmp_path, capsys):
    run = f"{SMALL_GPT} device=cpu model.n_layers=1 model.vocab_size=256 data.seq_len=16"
    run += " train.steps=1"
    words = [*run.split(), "eval.every=0", "optim.name=adafactor", "precision=bf16_pure"]
    assert main(["train", *words, f"out={tmp_path}/run", "--host", "1MB"]) == 2
    message = capsys.readouterr().err
    assert "--host: The run does not fit" in message and "\n  a host of 0." in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("host", "background"), [(None, "auto"), (45, "auto"), (44, False)])
def test_a_background_save_must_fit_the_host_too(host, background, monkeypatch):
    answer = {"fits": True, "verdict": "", "overrides": [], "target": "card"}
    answer |= {"host_peak_bytes": 37, "mapped_bytes": 5, "trainable_params": 2}
    answer["device"] = {"saving": {"weights": 10, "optimizer": 0}}
    answer["host"] = {"saving": {"weights": 0, "optimizer": 5}}
    monkeypatch.setattr(worker, "_ask", lambda *_: answer)
    assert worker.fitted(load_recipe(SMALL_GPT), GIB, host, ()).checkpoint.background == background
