import math

import pytest
import torch
from pydantic import ValidationError

from fsdp_trainer.config.gradient import GradientConfig
from fsdp_trainer.research.zbp.method import ZBP
from tests.methods.harness import (
    PlainBackend,
    build,
    flat,
    relative_error,
    stage,
    sweep_over,
    take_grads,
    tokens,
    true_grads,
)

both_probes = pytest.mark.parametrize("probe", ["rademacher", "gaussian"])


def zbp_step(model, batch, step=1, micro_rows=None, **settings):
    method = ZBP(GradientConfig(mode="zbp", **settings), model, seed=0)
    return method.step(PlainBackend(model), stage(step), sweep_over(batch, micro_rows))


def zbp_grads(batch, shape=(), **settings):
    model = build(gain=10, **dict(shape))
    zbp_step(model, batch, **settings)
    return take_grads(model)


def across(site, batch, shape, **settings):
    """What ZBP hands the inputs of one branch, and what autograd makes of the same v."""
    model = build(gain=10, n_layers=1, **shape)
    module = model.get_submodule(f"model.layers.0.{site}")
    exact, seen = module.forward, []

    def watch_inputs(_, args):
        if not seen:
            seen.append(args)
            for tensor in args[:3]:
                tensor.retain_grad()

    def watch_output(_, args, out):
        if len(seen) == 1:
            seen.append(out)
            out.retain_grad()

    module.register_forward_pre_hook(watch_inputs)
    module.register_forward_hook(watch_output)
    _, update = zbp_step(model, batch, **settings)
    args, out = seen
    leaves = [x.detach().requires_grad_() for x in args[:3]]
    truth = torch.autograd.grad(exact(*leaves, *args[3:]), leaves, out.grad)
    return [x.grad for x in args[:3]], truth, update.metrics


@both_probes
@pytest.mark.parametrize("n", [4, 16, 64, 256])
def test_the_mlps_cosine_follows_the_law(probe, n):
    settings = {"n_probes": n, "probe": probe, "probe_chunk": 64, "log_cosine": True}
    (estimate,), (truth,), metrics = across("mlp", tokens(8, 16), {"d_model": 64}, **settings)
    cosine = float(torch.cosine_similarity(estimate.flatten(), truth.flatten(), dim=0))
    assert cosine == pytest.approx(math.sqrt(n / (n + 63)), abs=0.03)
    assert float(metrics["cosine_mlp_0"]) == pytest.approx(cosine, abs=1e-5)
    assert 0 < metrics["cosine_attention_0"] < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("site", "probe", "documents"),
    [
        ("mlp", "rademacher", False),
        pytest.param("mlp", "gaussian", False, marks=pytest.mark.slow),
        pytest.param("self_attn.attend", "rademacher", False, marks=pytest.mark.slow),
        ("self_attn.attend", "gaussian", True),
    ],
)
def test_the_mean_converges_to_backpropagation(site, probe, documents):
    """64 times the draws leave about an eighth of the error, which no biased estimate does."""
    errors = []
    for n in (128, 8192):
        settings = {"n_probes": n, "probe": probe, "probe_chunk": 1024, "eps": 1e-2}
        estimates, truths, _ = across(site, tokens(2, 8, documents), {}, **settings)
        errors.append([relative_error(*pair) for pair in zip(estimates, truths, strict=True)])
    for few, many in zip(*errors, strict=True):
        assert many < min(few / 5, 0.2)


def test_the_mean_over_steps_converges_for_every_weight():
    model, batch = build(gain=10), tokens(2)
    truth = true_grads(model, batch)
    method = ZBP(GradientConfig(mode="zbp", n_probes=128, probe_chunk=128, eps=1e-2), model, 0)
    errors = []
    for steps in (range(1, 2), range(2, 66)):
        for step in steps:
            method.step(PlainBackend(model), stage(step), sweep_over(batch))
        means = {name: total / len(steps) for name, total in take_grads(model).items()}
        errors.append({name: relative_error(means[name], truth[name]) for name in truth})
    for name in truth:
        assert errors[1][name] < errors[0][name] / 4 + 1e-5, name


def test_the_loss_and_the_last_branchs_weights_are_exact():
    model, batch = build(gain=10, dropout=0.3), tokens()
    torch.manual_seed(0)
    loss = model(batch).loss / 32
    loss.backward()
    truth = take_grads(model)
    totals, _ = zbp_step(model, batch)
    assert totals.loss == loss
    for name, grad in take_grads(model).items():
        exact = name.startswith(("model.layers.1.mlp", "model.norm"))
        assert (relative_error(grad, truth[name]) < 1e-6) == exact, name


def test_the_control_is_backpropagation_with_branches_cut_off():
    model, batch = build(gain=10), tokens()
    for block in model.blocks():
        block.mlp.register_forward_pre_hook(lambda _, args: (args[0] * 0 + args[0].detach(),))
        block.self_attn.attend.register_forward_pre_hook(
            lambda _, args: (*(x * 0 + x.detach() for x in args[:3]), args[3])
        )
    torch.testing.assert_close(zbp_grads(batch, zero_estimate=True), true_grads(model, batch))


@pytest.mark.parametrize("change", [{"probe_chunk": 2}, {"micro_rows": 3}, {"log_cosine": True}])
def test_the_estimate_ignores_how_the_work_is_cut(change):
    batch = tokens(documents=True)
    expected = flat(zbp_grads(batch, n_probes=5))
    assert relative_error(flat(zbp_grads(batch, n_probes=5, **change)), expected) < 1e-5
    assert relative_error(flat(zbp_grads(batch, n_probes=5, step=2, **change)), expected) > 0.1


def test_probes_leave_torchs_generator_alone():
    zbp_grads(tokens())
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())


def test_the_control_needs_zbp():
    with pytest.raises(ValidationError, match="set gradient.mode=zbp"):
        GradientConfig(zero_estimate=True)
