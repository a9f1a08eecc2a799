"""Fractus's numbers against its direct form, and its speed at full size."""

import pytest
import torch
import torch.nn.functional as F

from fsdp_trainer.bench.suite import Case
from fsdp_trainer.check import fractus_direct as direct
from fsdp_trainer.runtime import device_spec
from tests.fractus.common import build, disturb, lanes, small
from tests.gpu.running import DEVICE, measure, require

pytestmark = pytest.mark.gpu


def gradient_errors():
    """Of each weight in fp32, relative to its gradient's norm. The direct form is on the CPU."""
    config = small(n_experts=128, expert_width=32)
    model, batch = disturb(build(config)), next(lanes(1, rows=2, length=24))
    weights = {k: v.detach().clone().requires_grad_() for k, v in model.named_parameters()}
    logits, balance, _ = direct.forward(weights, config, batch.inputs)
    loss = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())
    (loss + balance).backward()
    with device_spec.choose("fused", torch.empty(0, device=DEVICE).device):
        output = model.to(DEVICE)(batch.map(lambda tokens: tokens.to(DEVICE)))
        (output.loss / batch.targets.numel() + output.aux / 2).backward()
    return {
        name: float(torch.dist(ours.grad.cpu(), theirs.grad) / theirs.grad.norm())
        for name, ours in model.named_parameters()
        if (theirs := weights[name]).grad is not None
    }


def test_every_gradient_matches_when_most_experts_get_no_token(apart):
    errors = apart(gradient_errors)
    assert errors and {name: error for name, error in errors.items() if not error < 1e-3} == {}


def test_losses_match_at_full_width_when_compiled(report, tmp_path):
    require("has_bf16")
    settings = {"precision": "bf16", "model.n_layers": 4}
    cases = {
        "ours": Case(recipe="fractus-1b", set=settings | {"compile": True}, steps=7),
        "direct": Case(recipe="fractus-1b", set=settings, steps=7, runner="direct"),
    }
    ours, theirs = measure(tmp_path, cases)
    report("fractus-1b, 4 blocks", ours)
    report("its direct form", theirs)
    assert ours.losses == pytest.approx(theirs.losses, rel=2e-3)


def test_the_full_recipe_learns_text(report, tmp_path):
    case = Case(recipe="fractus-1b", set={"compile": True}, data="text", warmup=2, steps=30)
    (ours,) = measure(tmp_path, {"ours": case})
    report("fractus-1b", ours)
    assert max(ours.losses[-4:]) < ours.losses[0]
