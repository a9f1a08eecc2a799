"""The fused head and loss, against whole logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from fsdp_trainer.contracts import IGNORE, Batch
from fsdp_trainer.kernels import loss
from fsdp_trainer.kernels.loss import LogitMap
from fsdp_trainer.models.gpt.config import GPTConfig
from fsdp_trainer.models.gpt.model import GPT
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.runtime import device_spec
from fsdp_trainer.runtime.cards import CARDS
from tests.kernels.counting import Dispatches
from tests.kernels.forms import (
    form,  # noqa: F401
    head_loss,
)
from tests.models.common import LargestTensor, distance, filled, tiny_config

both_forms = pytest.mark.usefixtures("form")
TOKENS, WIDTH, VOCAB = 203, 24, 101


def _inputs():
    generator = torch.Generator().manual_seed(0)
    shapes = ((TOKENS, WIDTH), (VOCAB, WIDTH), (VOCAB,))
    leaves = [torch.randn(s, generator=generator).mul_(0.6).requires_grad_() for s in shapes]
    targets = torch.randint(VOCAB, (TOKENS,), generator=generator)
    targets[::7] = targets[20:40] = IGNORE
    return leaves, targets


def _whole(hidden, weight, bias, targets, scale=1.0, cap=None):
    logits = F.linear(hidden.double(), weight.double(), bias.double()) * scale
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    return F.cross_entropy(logits, targets, reduction="sum")


def _assert_same(ours, theirs, leaves, tolerance):
    assert ours.dtype == torch.float32 and distance(ours, theirs) < tolerance
    got, wanted = (torch.autograd.grad(value * 0.37, leaves) for value in (ours, theirs))
    assert max(map(distance, got, wanted)) < tolerance


@both_forms
@pytest.mark.parametrize("rows", [1, 5, 64, 2048])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.3, None), (1.0, 2.0), (1.7, 3.0)])
def test_any_chunking_gives_the_plain_loss_and_gradients(monkeypatch, rows, scale, cap):
    monkeypatch.setattr(loss, "_MAX_CHUNK_ROWS", rows)
    (hidden, weight, bias), targets = _inputs()
    ours = head_loss(hidden, weight, targets, bias, LogitMap(scale, cap))
    theirs = _whole(hidden, weight, bias, targets, scale, cap)
    _assert_same(ours, theirs, (hidden, weight, bias), 1e-5)
    with torch.no_grad():
        assert head_loss(hidden, weight, targets, bias, LogitMap(scale, cap)) == ours


@both_forms
@pytest.mark.parametrize("rows", [2, 2048])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.015), (torch.float16, 0.002)])
def test_16_bits_stay_close_over_many_chunks(monkeypatch, rows, autocast, dtype, tolerance):
    monkeypatch.setattr(loss, "_MAX_CHUNK_ROWS", rows)
    leaves, targets = _inputs()
    hidden, weight, bias = leaves if autocast else (leaf.to(dtype) for leaf in leaves)
    with torch.autocast("cpu", dtype, enabled=autocast):
        ours = head_loss(hidden, weight, targets, bias)
    _assert_same(ours, _whole(*leaves, targets), leaves, tolerance)


@both_forms
@pytest.mark.parametrize("vocabulary", [96, VOCAB])
def test_padding_in_16_bits_takes_no_part_in_a_scaled_and_capped_softmax(vocabulary):
    (hidden, weight, bias), targets = _inputs()
    targets[targets >= vocabulary] = IGNORE
    # So low that a padded logit of zero would take most of the probability.
    head = (weight[:vocabulary], bias[:vocabulary] - 6)
    with torch.autocast("cpu", torch.bfloat16):
        ours = head_loss(hidden, head[0], targets, head[1], LogitMap(0.7, 9.0))
    _assert_same(ours, _whole(hidden, *head, targets, 0.7, 9.0), (hidden, weight, bias), 0.015)


@both_forms
def test_a_frozen_head_still_passes_the_gradient_down():
    (hidden, weight, bias), targets = _inputs()
    ours = head_loss(hidden, weight.detach(), targets, bias.detach())
    _assert_same(ours, _whole(hidden, weight, bias, targets), (hidden,), 1e-5)


@both_forms
@pytest.mark.parametrize("tokens", [0, TOKENS])
def test_no_target_gives_zeros(tokens):
    leaves, _ = _inputs()
    total = head_loss(leaves[0][:tokens], leaves[1], torch.full((tokens,), IGNORE), leaves[2])
    assert total == 0
    assert not any(grad.any() for grad in torch.autograd.grad(total, leaves))


@both_forms
def test_a_target_far_below_the_rest_has_a_finite_loss():
    hidden, weight = torch.tensor([[300.0], [-300.0]]), torch.tensor([[1.0], [0.0], [-1.0]])
    assert head_loss(hidden, weight.requires_grad_(), torch.tensor([2, 2])) == 600


@both_forms
@pytest.mark.parametrize("autocast", [False, True])
def test_a_16_bit_gradient_is_scaled_by_the_unrounded_factor(autocast):
    (hidden, weight, _), targets = _inputs()
    weight = weight if autocast else weight.bfloat16()
    sizes = []
    for factor in (0.7, 0.7 * 1.001):  # Equal in bf16.
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            (grad,) = torch.autograd.grad(head_loss(hidden, weight, targets) * factor, weight)
        sizes.append(grad.double().abs().sum())
    assert sizes[1] / sizes[0] == pytest.approx(1.001, abs=2e-4)


def test_the_plain_form_on_a_gpu_masks_ignored_rows_and_padding():
    leaves, targets = _inputs()
    with device_spec.simulate(CARDS["t4"], "plain"), torch.autocast("cpu", torch.float16):
        ours = head_loss(leaves[0], leaves[1], targets, leaves[2] - 6, LogitMap(0.7, 9.0))
    _assert_same(ours, _whole(*leaves[:2], leaves[2] - 6, targets, 0.7, 9.0), leaves, 0.002)


@both_forms
def test_extra_logits_are_added_before_the_cap(monkeypatch):
    monkeypatch.setattr(loss, "_MAX_CHUNK_ROWS", 64)
    (hidden, weight, bias), targets = _inputs()
    ids, values = torch.tensor([7, 100, 3]), hidden[:, :3].detach().mul(3).requires_grad_()
    ours = head_loss(hidden, weight.detach(), targets, bias, LogitMap(0.7, 9.0), (ids, values))
    logits = F.linear(hidden, weight, bias) + values @ F.one_hot(ids, VOCAB).float()
    theirs = F.cross_entropy(9 * torch.tanh(logits * 0.7 / 9), targets, reduction="sum")
    _assert_same(ours, theirs, (hidden, bias, values), 1e-5)


def test_a_cpu_multiplies_only_the_counted_rows():
    (hidden, weight, _), targets = _inputs()
    with FlopCounterMode(display=False) as flops, torch.no_grad():
        head_loss(hidden, weight, targets)
    assert flops.get_total_flops() == 2 * (targets != IGNORE).sum() * WIDTH * VOCAB


def test_a_cpu_does_not_copy_a_head_with_an_odd_vocabulary():
    hidden, weight = torch.ones(1, 512).bfloat16(), torch.ones(VOCAB, 512).bfloat16()
    with Dispatches() as mode:
        head_loss(hidden, weight, torch.tensor([3]))
    assert weight.nbytes < mode.counts.bytes < 1.2 * weight.nbytes


@pytest.mark.parametrize("kind", ["gpt", "hf"])
@pytest.mark.parametrize("training", [True, False])
def test_whole_logits_never_exist(monkeypatch, kind, training):
    monkeypatch.setattr(loss, "_MAX_CHUNK_ROWS", 64)
    if kind == "gpt":
        model = GPT(GPTConfig(vocab_size=1000, d_model=32, n_layers=1, n_heads=2))
    else:
        model = HFModel(HFConfig(config=tiny_config("granite", vocab_size=1000)))
    tokens = torch.randint(1000, (16, 32))
    filled(model).train(training)
    with LargestTensor() as largest, torch.set_grad_enabled(training):
        total = model(Batch(tokens, tokens)).loss
        if training:
            total.backward()
    assert largest.elements == 64 * 1000
