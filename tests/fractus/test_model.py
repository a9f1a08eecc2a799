"""The fast form against the equations, and the promises that the trainer relies on."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fsdp_trainer.check import fractus_direct as direct
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.errors import UserError
from fsdp_trainer.research.fractus.config import FractusConfig
from fsdp_trainer.research.fractus.model import Fractus, skeleton
from tests.fractus.common import VOCABULARY, build, disturb, lanes, leak, logits_of, small, train

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
ODD = {"d_model": 21, "n_heads": 2, "head_size": 5, "expert_width": 13, "expert_rank": 3}


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({}, 12),
        ({"router": "chunk", "state_decay": 1.0}, 12),
        ({"expert_rank": 0}, 12),
        ({"n_experts": 128}, 5),
        (ODD | {"n_levels": 3, "n_experts": 7, "top_k": 3}, 12),
        ({"n_layers": 1}, 300),
        ({"state_decay": 0.0}, 1),
    ],
)
def test_matches_the_direct_form(changes, length):
    config = small(**changes)
    model = disturb(build(config))
    weights = {k: v.detach().clone().requires_grad_() for k, v in model.named_parameters()}
    ours = theirs = None
    for batch in lanes(3, rows=3, length=length):
        output = model(batch, ours)
        logits, balance, theirs = direct.forward(weights, config, batch.inputs, theirs)
        loss = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())
        assert_close(output.loss / batch.targets.numel(), loss)
        assert_close(output.aux / 3, balance, rtol=1e-4, atol=1e-6)
        assert_close(model(batch._replace(targets=None), ours).logits, logits[:, -1], **CLOSE)
        ours = output.carry
    (output.loss / batch.targets.numel() + output.aux / 3).backward()
    (loss + balance).backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert_close(parameter.grad, weights[name].grad, **CLOSE, msg=name)
        else:
            assert weights[name].grad is None


@pytest.mark.parametrize(("router", "count"), [("chunk", 1_048_631_458), ("token", 1_048_959_138)])
def test_size_of_the_1b_recipe(router, count):
    model = skeleton(load_recipe("fractus-1b", [f"model.router={router}"]).model)
    assert sum(p.numel() for p in model.parameters()) == count
    assert sum(p.numel() for p in model.parameters() if not p.requires_grad) == 2562
    assert not list(model.buffers())


def test_only_the_original_router_leaks_the_future():
    assert leak(disturb(build(small(n_experts=16)))) < 1e-5
    assert leak(disturb(build(small(n_experts=16, router="chunk")))) > 1e-2


@pytest.mark.slow
def test_learns_real_text_with_its_experts_in_use():
    model = build(FractusConfig(vocab_size=VOCABULARY, n_experts=128))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    records = list(train(model, lanes(130, rows=8, length=128), optimizer))
    assert records[0]["loss"] == pytest.approx(math.log(VOCABULARY), abs=0.1)
    assert records[-1]["loss"] < 0.8 * records[0]["loss"]
    used = [record["experts_used"] for record in records]
    assert min(used[0], sum(used[-10:]) / 10) >= 0.9 * 128 and min(used) >= 0.75 * 128
    assert sum(records[-1]["expert_histogram"]) == 8 * 128 * 2 * 2


def test_outputs_are_sums_over_rows():
    model = disturb(build(small()))
    first, second = lanes(2, rows=3)
    carry = model(first).carry
    whole = model(second, carry)
    parts = [
        model(second.map(lambda t, rows=rows: t[rows]), {k: v[rows] for k, v in carry.items()})
        for rows in (slice(1), slice(1, 3))
    ]
    assert_close(whole.loss, sum(part.loss for part in parts))
    assert_close(whole.aux, sum(part.aux for part in parts))
    assert_close(whole.stats["expert_counts"], sum(part.stats["expert_counts"] for part in parts))
    for name, value in whole.carry.items():
        assert not value.requires_grad
        assert_close(value, torch.cat([part.carry[name] for part in parts]), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("autocast", "length"), [(True, 8), (True, 64), (False, 64)])
def test_16_bits_keep_phases_and_state_in_fp32(dtype, autocast, length):
    exact, model = (disturb(build(small(top_k=4, state_decay=1.0))) for _ in range(2))
    model.to(torch.float32 if autocast else dtype)
    batch, angles = next(lanes(1, length=length)), []
    model.layers[0].kuramoto.register_forward_hook(lambda *call: angles.append(call[2]))
    # Beyond the range of fp16, as the state of a long run without decay is.
    carry = {k: v * (1 if k == "thought" else 1e4) for k, v in exact(batch).carry.items()}
    with torch.autocast("cpu", dtype, enabled=autocast):
        output = model(batch, carry)
    expected = exact(batch, carry)
    assert {t.dtype for t in (*angles, output.aux, *output.carry.values())} == {torch.float32}
    assert_close(output.loss, expected.loss, rtol=5e-3, atol=0)
    output.loss.backward()
    expected.loss.backward()
    for name in ("V1", "U2", "b1"):
        ours, theirs = (getattr(m.layers[1].moe, name).grad.float() for m in (model, exact))
        assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_routing_metrics_are_the_worst_block_s():
    counts = torch.tensor([[2.0, 2, 2, 2], [6, 2, 0, 0]])
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25)) / math.log(4)
    assert skeleton(small()).summarise({"expert_counts": counts}) == {
        "experts_used": 2,
        "expert_max_share": 0.75,
        "expert_entropy": pytest.approx(entropy),
        "expert_histogram": [8, 4, 2, 2],
    }


def test_work_is_linear_in_the_length():
    model, flops = build(small(n_layers=1)), []
    for length in (256, 1024):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            logits_of(model, next(lanes(1, rows=1, length=length)).inputs)
        flops.append(counter.get_total_flops())
    assert flops[1] == pytest.approx(4 * flops[0], rel=0.01)


def test_runs_on_fake_tensors():
    batch = next(lanes(1))
    with FakeTensorMode() as mode:
        model = Fractus(small())
        output = model(batch.map(mode.from_tensor))
        (output.loss + output.aux).backward()
    assert all(p.grad.shape == p.shape for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_block_traces_as_one_graph(backend):
    eager, traced = (disturb(build(small(n_layers=1))) for _ in range(2))
    block = traced.layers[0]
    block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
    for model in (eager, traced):
        output = model(next(lanes(1)))
        (output.loss + output.aux).backward()
    assert_close(*([p.grad for p in m.layers.parameters()] for m in (eager, traced)), **CLOSE)


def test_biases_and_scales_are_not_matrices():
    model = skeleton(small(n_layers=1))
    matrices = {
        n.split(".")[-1] for n, p in model.layers.named_parameters() if model.is_matrix(n, p.shape)
    }
    assert matrices == {"w_qkv", "w_out", "projection", "V1", "U1", "V2", "U2"}


def test_refuses_isolated_documents():
    batch = next(lanes(1))
    with pytest.raises(UserError, match="data.isolate_documents"):
        build(small())(batch._replace(positions=torch.zeros_like(batch.inputs)))
