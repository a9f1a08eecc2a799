"""The head's log-probabilities and divergence, against whole logits."""

import pytest
import torch
import torch.nn.functional as F

from fsdp_trainer.contracts import IGNORE
from fsdp_trainer.kernels import loss
from fsdp_trainer.kernels.loss import LogitMap, Logits
from tests.kernels.forms import changed_spec, form  # noqa: F401
from tests.models.common import LargestTensor, distance

pytestmark = pytest.mark.usefixtures("form")
ROWS, LENGTH, IDS = 3, 47, torch.tensor([5, 60])


def head(vocabulary, seed, dtype=torch.float32, width=24, shape=None):
    """Returns a head with all its options, its leaves, and its whole logits in fp64."""
    generator, shape = torch.Generator().manual_seed(seed), shape or LogitMap()
    sizes = (ROWS, LENGTH, width), (vocabulary, width), (vocabulary,), (ROWS, LENGTH, len(IDS))
    leaves = [(0.5 * torch.randn(s, generator=generator)).to(dtype).requires_grad_() for s in sizes]
    targets = torch.randint(90, (ROWS, LENGTH), generator=torch.Generator().manual_seed(9))
    targets[:, :11] = targets[1, 30:] = IGNORE
    hidden, weight, bias, added = leaves
    whole = F.linear(hidden.double(), weight.double(), bias.double())
    whole = shape(whole.index_add(2, IDS, added.double()))
    return Logits(hidden, weight, targets, bias, shape, (IDS, added)), leaves, whole


def assert_same_gradients(ours, theirs, leaves, tolerance):
    got, wanted = (torch.autograd.grad(value * 0.37, leaves) for value in (ours, theirs))
    assert max(map(distance, got, wanted)) < tolerance


TYPES = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)]
)
CHUNKS = pytest.mark.parametrize("rows", [4, 2048])


@TYPES
@CHUNKS
@changed_spec(head_multiple=8)
def test_log_probabilities_take_any_gradient(monkeypatch, rows, dtype, tolerance):
    monkeypatch.setattr(loss, "_MAX_CHUNK_ROWS", rows)
    logits, leaves, whole = head(101, 0, dtype, shape=LogitMap(0.7, 9.0))
    ours = logits.log_probs()
    theirs = -F.cross_entropy(whole.transpose(1, 2), logits.targets, reduction="none")
    assert ours.dtype == torch.float32 and distance(ours, theirs) < tolerance
    assert not ours[logits.targets == IGNORE].any()
    assert_same_gradients(
        *(v.sum(1).mul(0.01).sin().sum() for v in (ours, theirs)), leaves, tolerance
    )


@TYPES
@CHUNKS
@pytest.mark.parametrize("teacher_size", [93, 101, 128])
@changed_spec(head_multiple=8)
def test_the_divergence_is_exact(monkeypatch, teacher_size, rows, dtype, tolerance):
    monkeypatch.setattr(loss, "_MAX_CHUNK_ROWS", rows)
    logits, leaves, whole = head(101, 0, dtype, shape=LogitMap(0.7, 9.0))
    teacher, _, taught = head(teacher_size, 1, dtype, 40, LogitMap(1.3, 5.0))
    ours, kl, labels = logits.distillation(teacher, 2.0, 0.25)
    counted, shared = logits.targets != IGNORE, min(101, teacher_size)
    student = (whole[counted] / 2).log_softmax(1)[:, :shared]
    wanted = F.kl_div(
        student, (taught[counted, :][:, :shared] / 2).softmax(1).detach(), reduction="sum"
    )
    entropy = F.cross_entropy(whole[counted], logits.targets[counted], reduction="sum")
    theirs = 0.75 * 4 * wanted + 0.25 * entropy
    assert max(map(distance, (ours, kl, labels), (theirs, wanted, entropy))) < tolerance
    assert_same_gradients(ours, theirs, leaves, tolerance)


def test_a_model_that_makes_whole_logits_has_the_same_operations():
    fused, leaves, whole = head(101, 0)
    plain = Logits(whole.float(), None, fused.targets)
    teacher = Logits(head(101, 1)[2].detach().float(), None, fused.targets)
    ours, theirs = (
        e.log_probs().square().sum() + e.distillation(teacher)[0] for e in (plain, fused)
    )
    assert distance(ours, theirs) < 1e-5
    assert_same_gradients(ours, theirs, leaves, 1e-5)


def test_whole_logits_never_exist(monkeypatch):
    monkeypatch.setattr(loss, "_MAX_CHUNK_ROWS", 8)
    logits, teacher = (head(1000, seed, width=8)[0] for seed in (0, 1))
    with LargestTensor() as largest:
        (logits.log_probs().sum() + logits.distillation(teacher)[0]).backward()
    assert largest.elements <= 8 * 1000
