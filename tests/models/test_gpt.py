"""The `gpt` kind, against transformers' Llama or Qwen3 loaded from its export."""

import math

import pytest
import torch
import torch.nn.functional as F

from fsdp_trainer.contracts import Batch
from fsdp_trainer.models.common.layers import RMSNorm
from fsdp_trainer.models.gpt.config import GPTConfig
from fsdp_trainer.models.gpt.model import GPT
from fsdp_trainer.models.hf.model import read_folder
from fsdp_trainer.tensors import InMemory, named_parameters, read_whole, replace_parameters
from tests.models.common import (
    VOCAB,
    assert_same_gradients,
    distance,
    filled,
    make_batch,
    open_export,
    plain_loss,
    save_export,
)


def _gpt(**changes):
    shape = {"vocab_size": VOCAB, "d_model": 32, "n_layers": 2, "n_heads": 4, **changes}
    with torch.device("meta"):
        return GPT(GPTConfig(**shape))


def _with_llama(folder, noise=0.1, **changes):
    torch.manual_seed(0)
    ours = filled(_gpt(**changes))
    replace_parameters(ours, lambda old: old + noise * torch.randn_like(old))
    export = ours.export(InMemory(named_parameters(ours)))
    export.config["max_position_embeddings"] = 64
    return ours, open_export(save_export(export, folder))


UNUSUAL = {"n_kv_heads": 2, "tie_embeddings": False, "rope_theta": 50, "norm_eps": 1e-2}


@pytest.mark.parametrize("changes", [{}, UNUSUAL, {"qk_norm": True}, UNUSUAL | {"qk_norm": True}])
def test_it_is_llama_or_qwen3(tmp_path, changes):
    (ours, theirs), batch = _with_llama(tmp_path / "out", **changes), make_batch()
    logits = theirs(batch.inputs).logits
    assert_same_gradients(ours, ours(batch).loss, theirs, plain_loss(logits, batch.targets))
    torch.testing.assert_close(ours(Batch(batch.inputs, None)).logits, logits[:, -1])
    saved = read_folder(_gpt(**changes), tmp_path / "out")
    assert all(torch.equal(read_whole(saved, n), p) for n, p in named_parameters(ours).items())


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize("pure", [False, True])
def test_bf16_tracks_fp32(tmp_path, pure, qk_norm):
    ours, theirs = _with_llama(tmp_path / "out", noise=0.02, n_kv_heads=2, qk_norm=qk_norm)
    batch = make_batch()
    if pure:
        replace_parameters(ours, lambda old: old.bfloat16())
    with torch.autocast("cpu", torch.bfloat16, enabled=not pure):
        loss = ours(batch).loss
    wanted = plain_loss(theirs(batch.inputs).logits, batch.targets)
    assert_same_gradients(ours, loss, theirs, wanted, tolerance=0.04)


def test_positions_keep_documents_apart(tmp_path):
    (ours, theirs), batch = _with_llama(tmp_path / "out", n_kv_heads=2), make_batch()
    wanted = sum(
        plain_loss(theirs(batch.inputs[:, part]).logits, batch.targets[:, part])
        for part in (slice(4), slice(4, None))
    )
    positions = torch.cat((torch.arange(4), torch.arange(6))).expand(3, -1)
    assert_same_gradients(ours, ours(batch._replace(positions=positions)).loss, theirs, wanted)


def test_a_fresh_model_starts_near_the_uniform_loss_and_drops_out_only_in_training():
    model, batch = filled(_gpt(dropout=0.5)), make_batch()
    loss = model(batch).loss
    assert loss.item() / (batch.targets >= 0).sum().item() == pytest.approx(math.log(VOCAB), 0.03)
    assert model(batch).loss == loss != model.train()(batch).loss


def test_zero_init_zeroes_the_outputs_and_leaves_the_other_weights_as_they_are():
    usual, zeroed = (named_parameters(filled(_gpt(zero_init=on))) for on in (False, True))
    for name, weight in usual.items():
        is_output = name == "model.norm.weight" or "o_proj" in name or "down_proj" in name
        assert weight.any() and torch.equal(zeroed[name], weight * (not is_output))


def test_the_1b_shape_has_its_stated_size():
    shape = {"d_model": 2048, "n_layers": 16, "n_heads": 16, "n_kv_heads": 8, "d_ff": 5632}
    assert sum(p.numel() for p in _gpt(vocab_size=128_000, **shape).parameters()) == 1_017_186_304


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("frozen", [False, True])
def test_rms_norm_follows_its_formula_and_keeps_only_its_input(dtype, tolerance, frozen):
    torch.manual_seed(0)
    norm, saved = RMSNorm(48, 0.1).to(dtype).requires_grad_(not frozen), []
    norm.weight.data.uniform_(0.5, 2)
    # Not contiguous, and with a mean that a layer norm would remove.
    x = (torch.randn(3000, 2, 48) + 1).to(dtype).transpose(0, 1).requires_grad_()
    upstream = (torch.randn(3000, 2, 48) + 0.5).to(dtype).transpose(0, 1)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours = norm(x)
    theirs = F.rms_norm(x.double(), (48,), norm.weight.double(), 0.1)
    leaves = [x] if frozen else [x, norm.weight]
    got, wanted = (torch.autograd.grad(y, leaves, upstream.to(y.dtype)) for y in (ours, theirs))
    assert ours.dtype == dtype
    assert max(map(distance, (ours, *got), (theirs, *wanted))) < tolerance
    assert sum(t.nbytes for t in saved) < 1.1 * x.nbytes
