"""A grown model computes what the small one did, and can use all that it gained."""

import functools
import logging
import statistics
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from fsdp_trainer.errors import UserError
from fsdp_trainer.research.fractus.config import FractusConfig
from fsdp_trainer.research.fractus.growth import continue_from
from fsdp_trainer.research.fractus.inheritance import inherit
from fsdp_trainer.research.fractus.legacy import read_legacy
from fsdp_trainer.research.fractus.model import Fractus
from fsdp_trainer.tensors import InMemory, read_whole
from tests.fractus.common import build, disturb, lanes, leak, small, train

EVERYTHING = {"d_model": 80, "n_heads": 5, "n_layers": 3, "expert_width": 40, "expert_rank": 12}


def with_full_attention(config):
    """A fresh model's attention is too weak for a mistake in it to show."""
    with patch.object(Fractus, "attention_gain", 1):
        return disturb(build(config))


@functools.cache
def trained(router):
    model = with_full_attention(small(router=router, centring_weight=0))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    list(train(model, lanes(250 if router == "token" else 40, rows=16), optimizer))
    return model


def grow(model, **changes):
    old = model.config
    new = inherit(old, FractusConfig(router=old.router, state_decay=old.state_decay, **changes))
    # As a resume does, from the run's config.yaml.
    new = FractusConfig(**new.model_dump())
    return build(new, continue_from(old, InMemory(dict(model.named_parameters())), new, 1))


@torch.no_grad()
def held_out_loss(model):
    total, carry = 0.0, None
    for batch in lanes(3, rows=8, held_out=True):
        output = model(batch, carry)
        total, carry = total + output.loss.item(), output.carry
    return total


@pytest.mark.slow
@pytest.mark.parametrize("router", ["token", "chunk"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"d_model": 96, "n_heads": 6},
        {"d_model": 48, "n_heads": 3},
        {"d_model": 64},
        {"d_model": 42},
        {"n_heads": 4},
        {"n_layers": 4},
        {"expert_width": 50},
        {"expert_rank": 11},
        {"expert_rank": 0, "d_model": 40, "expert_width": 30},
        EVERYTHING,
    ],
    ids=str,
)
def test_growth_keeps_the_loss(router, changes):
    model = trained(router=router)
    assert held_out_loss(grow(model, **changes)) == pytest.approx(held_out_loss(model), rel=5e-5)


def test_dense_experts_grow():
    model = with_full_attention(small(expert_rank=0))
    grown = grow(model, **EVERYTHING | {"expert_rank": 0})
    assert held_out_loss(grown) == pytest.approx(held_out_loss(model), rel=5e-5)


@pytest.mark.parametrize(("count", "bound"), [(5, 0.05), (16, 0.02), (128, 0.02)])
def test_more_experts_nearly_keep_the_loss(count, bound):
    """Five experts cannot cover the arcs of four, so many tokens get another pair."""
    model = trained(router="token")
    grown = grow(model, n_experts=count)
    assert held_out_loss(grown) == pytest.approx(held_out_loss(model), rel=bound)


def test_many_more_experts_keep_each_token_s_blend():
    model = with_full_attention(small(n_layers=1, n_experts=16))
    batch = next(lanes(1, rows=64, length=4))._replace(targets=None)
    before, after = (m(batch).logits for m in (model, grow(model, n_experts=128)))
    # Copying the nearest expert alone gives 0.2.
    assert (after - before).norm() < 0.07 * before.norm()


def test_a_larger_vocabulary_keeps_the_old_tokens_logits():
    model = trained(router="token")
    batch = next(lanes(1))._replace(targets=None)
    assert_close(grow(model, vocab_size=120)(batch).logits[:, :97], model(batch).logits)


def test_everything_new_learns_and_copies_drift_apart():
    model = grow(trained(router="token"), **EVERYTHING, n_experts=8)
    embedding, heads = model.observe.weight, model.layers[0].attn.b_qkv.view(3, 5, 16)
    assert torch.linalg.svdvals(embedding)[32] < 1e-5 and torch.equal(heads[:, 0], heads[:, 2])
    # SGD, because Adam would blow rounding errors up into differences.
    list(train(model, lanes(3, rows=32), torch.optim.SGD(model.parameters(), 0.02)))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert (parameter.grad != 0).float().mean() > 0.95, name
    assert torch.linalg.svdvals(embedding)[32] > 1e-4
    assert ((heads[:, 0] - heads[:, 2]).norm(dim=-1) > 1e-5).all()


def test_weights_do_not_depend_on_the_order_of_reading():
    model = trained(router="token")
    new = inherit(model.config, FractusConfig(**EVERYTHING))
    weights = InMemory(dict(model.named_parameters()))
    first, second = (continue_from(model.config, weights, new, 1) for _ in range(2))
    forwards = {name: read_whole(first, name) for name in first.shapes}
    backwards = {name: read_whole(second, name) for name in reversed(second.shapes)}
    assert_close(forwards, backwards, rtol=0, atol=0)


def test_the_original_checkpoint_grows_in_every_dimension(shared, caplog):
    old, weights = read_legacy(shared / "fractus/legacy_checkpoint.pt")
    sizes = EVERYTHING | {"expert_width": 64, "n_experts": 128, "n_oscillators": 16}
    with caplog.at_level(logging.WARNING):
        new = inherit(old, FractusConfig(**sizes))
    assert "model.router=token" in caplog.text and "model.state_decay=1.0" in caplog.text
    assert (new.router, new.state_decay) == ("token", FractusConfig().state_decay)
    assert inherit(old, new) == new
    model = build(new, continue_from(old, weights, new, 0))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    records = list(train(model, lanes(20, rows=8, length=128), optimizer))
    assert records[-1]["loss"] < 0.8 * records[0]["loss"]
    # The median, since single steps of 1,024 tokens range from about 100 to 128.
    assert statistics.median(record["experts_used"] for record in records) >= 0.9 * 128
    assert leak(model) < 1e-5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("vocab_size", 96),
        ("d_model", 16),
        ("n_layers", 1),
        ("n_heads", 1),
        ("head_size", 8),
        ("n_experts", 3),
        ("expert_width", 23),
        ("expert_rank", 7),
        ("n_levels", 3),
        ("n_oscillators", 16),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(key, value):
    with pytest.raises(UserError, match=f"model.{key}"):
        inherit(small(), FractusConfig(**{key: value}))


def test_sizes_that_are_not_stated_are_taken_over():
    old = small(head_size=8, n_levels=3, top_k=1, norm_eps=1e-6, state_decay=0.0)
    assert inherit(old, FractusConfig(state_decay=0.0)) == old


def test_dense_experts_cannot_become_low_rank():
    with pytest.raises(UserError, match="model.expert_rank=0"):
        inherit(small(expert_rank=0), small())
