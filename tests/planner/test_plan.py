"""Predictions against torch's real allocator and arithmetic, and what --fit makes of them."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fsdp_trainer
from fsdp_trainer.cli.main import main
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.costs import Usage
from fsdp_trainer.errors import UserError
from fsdp_trainer.planner import depth, fitting, predicting
from fsdp_trainer.planner.usage import GIB, MIB, Memory, Plan, Speed, Target, parse_size
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS
from tests.runs import SMALL_GPT

SMALL = [
    "memory.host_cache_mib=0",
    *("device=cpu", "compile=false", "precision=fp32", "eval.every=0", "train.steps=1"),
    *("data.seq_len=64", "train.global_batch=4", "train.micro_batch=2", "model.vocab_size=4096"),
]
slow = pytest.mark.slow


def tensors_predicted(config, ranks=1):
    """Without the process's own growth, which no allocator sees."""
    with patch.object(predicting, "_process", lambda *_: 0):
        return predicting.predict(config, Target(ranks))


def real_and_predicted(recipe, overrides, has_bf16):
    config = load_recipe(recipe, [*SMALL, *overrides])
    with (
        # oneDNN's emulation of bf16 takes scratch memory that real instructions do not.
        torch.backends.mkldnn.flags(enabled=hardware.has_bf16(hardware.CPU) or not has_bf16),
        patch.object(hardware, "has_bf16", lambda _: has_bf16),
        patch.object(hardware, "matmul_ceiling", lambda *_: 1.0),
    ):
        return real_peak(config), tensors_predicted(config).device_peak


def real_peak(config):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        fsdp_trainer.train(config)
    events = list(profiler.profiler.kineto_results.experimental_event_tree())
    for event in events:
        events += event.children
    live, held, peak = {}, 0, 0
    for event in sorted(events, key=lambda event: event.start_time_ns):
        if size := getattr(change := event.extra_fields, "alloc_size", 0):
            # By address, since an earlier run's tensors may be freed during this one.
            held += max(0, size) - live.pop(change.ptr, 0)
            live[change.ptr], peak = max(0, size), max(peak, held)
    return peak


@pytest.mark.parametrize(
    "run",
    [
        f"{SMALL_GPT} model.n_layers=6",
        f"{SMALL_GPT} precision=bf16_pure optim.name=adafactor recompute=full "
        "model.vocab_size=32768",
        pytest.param(f"{SMALL_GPT} model.n_layers=2 gradient.mode=zbp precision=bf16", marks=slow),
        f"{SMALL_GPT} model.n_layers=2 optim.in_backward=true optim.clip=0 train.micro_batch=4",
        "demo",
        "fractus-tiny",
        pytest.param(
            "ternary-tiny model.n_layers=3 model.loops=2 train.length_growth=false", marks=slow
        ),
    ],
)
def test_the_plan_matches_the_real_allocator(run, apart, tmp_path):
    recipe, *overrides = run.split()
    for has_bf16 in (False, True) if "bf16" in run else (True,):
        out = f"out={tmp_path}/{has_bf16}"
        real, predicted = apart(real_and_predicted, recipe, [*overrides, out], has_bf16)
        assert predicted == pytest.approx(real, rel=0.05), f"{has_bf16=}"


def extrapolated_and_whole(config, ranks):
    with patch.dict(depth._traces, clear=True):
        short, traces = tensors_predicted(config, ranks), len(depth._traces)
    assert traces == 2, "it was traced whole"
    with patch.dict(depth._traces, clear=True), patch.object(depth, "blend") as blend:
        blend.side_effect = lambda config, _: [(1, config)]
        whole = tensors_predicted(config, ranks)
    return [
        {phase: usage.total() for phase, usage in each.device.items()} | vars(each.speed)
        for each in (short, whole)
    ]


def test_a_few_sharded_blocks_stand_for_all(apart):
    overrides = ["model.n_layers=8", "backend.name=fsdp2", "train.micro_batch=1"]
    short, whole = apart(extrapolated_and_whole, load_recipe(SMALL_GPT, [*SMALL, *overrides]), 2)
    assert short == pytest.approx(whole, rel=0.01)


@pytest.mark.parametrize("dense", [{"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}])
def test_a_few_rounds_of_blocks_that_differ_stand_for_all(dense, apart):
    shape = {"model_type": "qwen3_moe", "vocab_size": 256, "num_hidden_layers": 13}
    shape |= {"hidden_size": 64, "intermediate_size": 512, "num_attention_heads": 4}
    shape |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = load_recipe(SMALL_GPT, [*SMALL, "train.micro_batch=4"])
    config = config.changed({"model": {"kind": "hf", "config": shape | dense}})
    short, whole = apart(extrapolated_and_whole, config, 1)
    assert short == pytest.approx(whole, rel=0.001)


def planned(line):
    printed, errors = io.StringIO(), io.StringIO()
    with (
        redirect_stdout(printed),
        redirect_stderr(errors),
        patch.object(hardware, "count_gpus", lambda: 0),
    ):
        assert main(["plan", *line.split(), "--json"]) == 0, errors.getvalue()
    return json.loads(printed.getvalue().splitlines()[-1])


def test_offload_moves_the_state_of_a_billion_weights_to_the_host(apart):
    answer = apart(planned, "gpt-1b --world-size 4 backend.offload=all eval.every=0")
    shard = 4 * answer["params"] / 4
    assert (answer["params"], answer["target"], answer["method"]) == (1017186304, "card", "trace")
    host, device = answer["host"]["training"], answer["device"]["training"]
    expected = {"weights": shard, "gradients": shard, "optimizer": 2 * shard}
    assert {kind: host[kind] for kind in expected} == pytest.approx(expected, rel=1e-3)
    assert not any(device[kind] for kind in expected)
    assert answer["host_peak_bytes"] > 4 * shard
    # At least the gathered embedding, and the gate, up and product of each block.
    assert device["buffers"] > 2 * 128000 * 2048
    assert device["activations"] > 16 * 3 * 2 * 4096 * 5632
    assert answer["device_peak_bytes"] == sum(device.values())


def test_qwen3_is_planned_with_no_download(apart):
    answer = apart(planned, "qwen3-1.7b-cpt eval.every=0")
    assert (answer["params"], answer["target"]) == (1_720_574_976, "cpu")
    assert 4 * answer["params"] < answer["device_peak_bytes"] < 9 * GIB
    assert (answer["fits"], answer["overrides"], answer["host_peak_bytes"]) == (True, [], 0)


TWO_BLOCKS = f"{SMALL_GPT} eval.every=0 model.n_layers=2 model.d_model=2048 data.seq_len=16"


def test_nothing_fits_and_it_says_what_would(apart):
    stated = "backend.offload=none recompute=none train.micro_batch=1"
    answer = apart(planned, f"{TWO_BLOCKS} {stated} backend.name=ddp --fit 1.5GB")
    assert not answer["fits"] and answer["overrides"] == []
    remedies = [remedy.partition(" (")[0] for remedy in answer["remedies"]]
    assert "precision=bf16_pure" in remedies
    assert not any(remedy.endswith("cards") for remedy in remedies), "DDP does not shard"
    needed = parse_size(remedies[-1].removeprefix("a card of ")) * 0.85
    assert 0 <= needed - answer["device_peak_bytes"] < 0.01 * GIB


def made_up_seconds(config, target):
    backend = config.backend
    fixed = 1 + (backend.name != "ddp") * (1 + backend.reshard) + 8 * (backend.offload != "none")
    work = {"none": 100, "selective": 108, "full": 133, "offload": 170}[config.recompute]
    return work + fixed * config.accumulation(target.world_size) + 20 * (backend.offload != "none")


def made_up_estimator(first, backend, target):
    """Wrong by a different factor for each backend, as the real one is, and blind to the host."""
    errors = {"ddp": 1.0, "fsdp2": 1.1, "zero2": 0.9}

    def floor(run, share=0.7):
        least = int(share * made_up_plan(run, target).device_peak)
        return Memory({"training": Usage(weights=least)}, {"training": Usage()})

    return SimpleNamespace(
        seconds=lambda run: errors[run.backend.name] * made_up_seconds(run, target),
        state=partial(floor, share=0.1),
        floor=floor,
    )


def made_up_plan(config, target):
    backend = config.backend
    state = 1000 // (1 if backend.name == "ddp" else target.world_size)
    state = {"none": state, "optimizer": state // 3 + 100, "all": 0}[backend.offload]
    row = {"none": 90, "selective": 50, "full": 10, "offload": 6}[config.recompute]
    rows = config.train.micro_batch * row
    resting = Usage(weights=state + 120 * (not backend.reshard))
    device = {"training": resting + Usage(activations=rows), "updating": resting}
    return Plan(device, {"training": Usage()}, Speed(made_up_seconds(config, target), 0, 0, 0))


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_search_finds_what_trying_everything_would(ranks, monkeypatch):
    monkeypatch.setattr(fitting, "predict", made_up_plan)
    monkeypatch.setattr(fitting, "Estimator", made_up_estimator)
    config = load_recipe("gpt-124m", ["train.global_batch=48", "model.n_layers=1"])
    target, chosen = Target(ranks, CARDS["rtx4080"]), set()
    every = [run for family in fitting.families(config, target, ()) for run in family]
    for budget in (5, 40, 300, 460, 700, 1020, 1300, 9000):
        fit = [run for run in every if made_up_plan(run, target).device_peak <= budget]
        found = fitting.fastest(config, target, (), budget)
        assert (found is None) == (not fit)
        if found is not None:
            assert found.config.changed({fitting.RESIDENT: 0}) in fit
            best = min(made_up_seconds(run, target) for run in fit)
            assert found.plan.speed.seconds == pytest.approx(best, rel=0.011)
            assert set(fitting.differences(config, found.config, target)) <= set(fitting.KEYS)
            chosen.add((found.config.backend.name, found.config.recompute))
    assert len(chosen) >= 3


def test_the_search_keeps_to_what_is_stated_and_supported():
    def tried(key, overrides, stated=(), card=CARDS["rtx4080"], **flags):
        config = load_recipe(SMALL_GPT, ["model.vocab_size=256", *overrides], **flags)
        found = fitting.families(config, Target(2, card), stated)
        return {run.at(key) for family in found for run in family}

    assert tried("backend.name", []) == {"ddp", "fsdp2", "zero2"}
    assert tried("backend.name", ["precision=fp8"]) == {"ddp", "fsdp2"}
    assert tried("backend.offload", ["backend.name=zero2"]) == {"none", "optimizer"}
    assert tried("backend.offload", [], card=None) == {"none"}
    assert tried("train.micro_batch", []) == {1, 2, 4, 8}
    assert tried("train.micro_batch", ["optim.in_backward=true", "optim.clip=0"]) == {8}
    assert tried("train.micro_batch", ["train.micro_batch=3"], ["train.micro_batch"]) == {3}
    assert tried("recompute", [], ["recompute"]) == {"none"}


def test_sizes_are_binary():
    assert parse_size("16GB") == parse_size("16 GiB") == parse_size("16g") == 16 * GIB
    assert parse_size("0.5GB") == parse_size("512MB") == 512 * MIB
    for text in ("16", "0GB", "-1GB", "big", ""):
        with pytest.raises(UserError, match="such as 16GB"):
            parse_size(text)
