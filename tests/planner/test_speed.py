"""Predicted time and counts against arithmetic, and the card that a plan is for."""

import json
from unittest.mock import patch

import pytest
import torch

from fsdp_trainer.cli.main import main
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.costs import Sizes, Traffic
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.planner import fitting, predicting, rates, worker
from fsdp_trainer.planner.calls import Watcher
from fsdp_trainer.planner.counter import StepCounter
from fsdp_trainer.planner.rates import rates_of
from fsdp_trainer.planner.timing import FIRST, LAST, MIDDLE, UPDATE, Work, step_speed, work_by_part
from fsdp_trainer.planner.usage import GIB, Target
from fsdp_trainer.registry import BACKENDS
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS
from fsdp_trainer.runtime.private.torch import fake_tensors
from tests.planner.test_plan import planned
from tests.runs import SMALL_GPT

H100, RTX = CARDS["h100"], CARDS["rtx4080"]
SMALL = f"{SMALL_GPT} eval.every=0 model.vocab_size=256 model.n_layers=2 model.d_model=1024"


def work_of(function, *shapes, fused=False, card=H100):
    counter = StepCounter()
    with fake_tensors(), hardware.simulate(card):
        tensors = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
        with Watcher(counter):
            counter.fuse(fused)
            function(*tensors)
    return work_by_part(counter.operations, rates_of(Target(1, card)))[""]


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_bytes():
    square = work_of(torch.mm, (8192, 8192), (8192, 8192))
    assert square.seconds == pytest.approx(2 * 8192**3 / (0.8 * 989e12))
    thin = work_of(torch.mm, (1, 8192), (8192, 8192))
    assert thin.bytes == 2 * (8192 * 8192 + 2 * 8192)
    assert thin.seconds == pytest.approx(thin.bytes / (0.9 * 3350e9))


def test_causal_attention_is_half_of_two_products():
    def attend(q):
        torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)

    flops = 2 * (2 * 32 * 8192 * 8192 * 128) / 2
    assert work_of(attend, (1, 32, 8192, 128)).seconds == pytest.approx(flops / (0.35 * 989e12))


@pytest.mark.parametrize("length", [32, 1024])
def test_an_unknown_gpu_is_timed_on_attention_that_fits_any_kernel(length):
    """The math kernel holds all scores, so they may not grow with the host's threads."""
    shapes = []

    def attend(q, *_, **__):
        shapes.append(q.shape)
        return q.clone()

    with (
        patch.object(rates.F, "scaled_dot_product_attention", attend),
        patch.object(rates._Stopwatch, "_time", lambda _, work: work() or 1.0),
    ):
        for threads in (1, 64):
            rates._Stopwatch(torch.device("meta"), threads).attention(torch.float32, length)
    (rows, heads, tokens, _), other = shapes
    assert shapes[0] == other and 4 * rows * heads * tokens**2 <= GIB / 4


def test_a_fused_run_reads_and_writes_only_its_ends():
    def gated(gate, up, down):
        (gate * gate.sigmoid() * up) @ down

    each, shapes = 2 * 64 * 64, [(64, 64)] * 3
    plain, fused = work_of(gated, *shapes), work_of(gated, *shapes, fused=True)
    assert (plain.launches, plain.bytes) == (4, (2 + 3 + 3 + 3) * each)
    assert (fused.launches, fused.bytes) == (2, (3 + 3) * each)


def test_torch_loops_over_experts_on_all_but_hopper():
    def experts(rows, stack):
        torch.nn.functional.grouped_mm(rows, stack, offs=torch.empty(8, dtype=torch.int32))

    counted = [work_of(experts, (64, 32), (8, 32, 16), card=card) for card in (H100, RTX)]
    assert [(work.launches, work.waits) for work in counted] == [(1, 0), (8, 1)]


@pytest.mark.parametrize(
    ("micro", "traffic", "seconds"),
    [
        (Work(1.0, launches=1000), Traffic(), 4.5),
        (Work(1.0, launches=300_000), Traffic(), 4 * 3 + 0.5),
        (Work(1.0, launches=50_000, waits=1), Traffic(), 4 * 1.5 + 0.5),
        (Work(1.0), Traffic(each=5e9), 4 * (1 + 0.5 / 10) + 0.5),
        (Work(1.0), Traffic(each=30e9), 4 * 3 + 0.5),
        (Work(1.0), Traffic(once=30e9), 4.5 + 3 - 2 / 3),
        (Work(1.0), Traffic(after=10e9, bus=0.8 * 31.5e9), 4.5 + 1 + 1),
    ],
)
def test_launches_and_collectives_hide_behind_kernels(micro, traffic, seconds):
    """Four micro-batches at 10 GB/s between GPUs, with a tenth of the weights outside blocks."""
    config = load_recipe(SMALL_GPT, ["train.global_batch=8", "train.micro_batch=1"])
    parts = {FIRST: micro, MIDDLE: micro, LAST: micro, UPDATE: Work(0.5)}
    speed = step_speed(config, Target(2, RTX), parts, traffic, Sizes(10, 10, 1, 1, 3, 1, 4))
    assert speed.seconds == pytest.approx(seconds)
    assert speed.sent == 4 * traffic.each + traffic.once + traffic.after


def test_a_plan_gives_a_rate_and_a_duration(apart):
    answer = apart(planned, "gpt-1b --card h100 --world-size 2 backend.name=ddp eval.every=0")
    matrices = answer["params"] - 33 * 2048
    flops = 6 * matrices + 6 * 16 * 2048 * 4096
    assert answer["mfu"] == pytest.approx(answer["tok_per_s"] * flops / (2 * 989e12))
    assert 0.3 < answer["mfu"] < 0.8
    assert answer["hours"] == pytest.approx(10e9 / answer["tok_per_s"] / 3600, rel=1e-3)
    assert answer["sent_bytes_per_step"] == pytest.approx(4 * answer["params"])
    assert answer["kernels_per_step"] > 128 * 16 * 21, "three products for each matrix"
    assert (answer["syncs_per_step"], answer["card"]) == (0, "h100")
    unbounded = apart(planned, f"{SMALL} train.epochs=1")
    assert unbounded["hours"] is None and unbounded["mfu"] > 0 and unbounded["card"] is None


def traced_and_declared(overrides):
    config = load_recipe(SMALL_GPT, [*SMALL.split()[1:], "train.micro_batch=1", *overrides])
    config = predicting.resolved(config.changed({"backend.name": "fsdp2"}), Target(4, H100))
    traffic = BACKENDS["fsdp2"].traffic(config, Sizes.of(predicting.whole_model(config)), 4)
    return predicting.predict(config, Target(4, H100)).speed.sent, 4 * traffic.each + traffic.once


@pytest.mark.parametrize("layout", ["", "backend.reshard=false", "backend.shard_size=2"])
def test_fsdp2_declares_what_it_sends(layout, apart):
    traced, declared = apart(traced_and_declared, layout.split())
    assert declared == pytest.approx(traced, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "memory"),
    [
        ("--fit 16GB", 16_049 / 1024),
        ("--fit 16GB --card t4", 14.56),
        ("--fit 16GB --card h100", 16),
        ("--card rtx5060ti", 15.47),
    ],
)
def test_the_budget_is_a_share_of_the_real_memory(options, memory, apart):
    stated = "backend.name=ddp backend.offload=none recompute=none train.micro_batch=16"
    answer = apart(planned, f"{SMALL} model.n_layers=1 {stated} {options}")
    assert answer["budget_bytes"] / GIB == pytest.approx(0.85 * memory, abs=0.01)


def test_a_card_and_a_cpu_are_not_planned_at_once(capsys):
    assert main(["plan", SMALL_GPT, "device=cpu", "--card", "t4"]) == 2
    assert "--card t4 and device=cpu" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_mixture_of_experts_is_planned(precision, apart, tmp_path):
    shape = {
        "model_type": "qwen3_moe",
        "vocab_size": 256,
        "hidden_size": 64,
        "num_hidden_layers": 2,
    }
    shape |= {"num_attention_heads": 4, "num_experts": 8, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(shape | {"moe_intermediate_size": 32}))
    model = f"model.kind=hf model.path={tmp_path}/config.json precision={precision}"
    answer = apart(
        planned, f"{SMALL_GPT} {model} eval.every=0 train.micro_batch=16 recompute=none --fit 16GB"
    )
    assert answer["fits"] and answer["params"] > 2 * 8 * 3 * 64 * 32
    assert answer["device"]["training"]["weights"] == pytest.approx(4 * answer["params"], rel=0.01)


def automatic(card, budget, overrides):
    config = load_recipe(SMALL_GPT, [*SMALL.split()[1:], "train.micro_batch=1", *overrides])
    return fitting.automatic(config, Target(2, CARDS[card]), budget).backend.name


def test_auto_takes_ddp_where_it_fits_and_is_faster(apart):
    assert apart(automatic, "rtx4080", 13 * GIB, []) == "ddp"
    assert apart(automatic, "rtx4080", 0.4 * GIB, []) == "fsdp2"
    assert apart(automatic, "rtx4080", 13 * GIB, ["backend.name=fsdp2"]) == "fsdp2"


def test_a_run_on_several_gpus_asks_for_its_backend():
    config = load_recipe(SMALL_GPT)
    with (
        patch.object(worker, "world_size", lambda: 2),
        patch.object(worker, "connect", lambda _: World(hardware.CPU)),
        patch.object(worker, "_ask", side_effect=[{"name": "ddp"}, UserError("no plan")]) as ask,
    ):
        assert worker.with_backend(config) is config and not ask.called, "CPU ranks do not"
        with hardware.simulate(RTX):
            assert worker.with_backend(config).backend.name == "ddp"
            assert worker.with_backend(config).backend.name == "auto"
