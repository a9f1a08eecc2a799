"""Checkpoints of the original project."""

import os

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from fsdp_trainer.contracts import Batch
from fsdp_trainer.errors import UserError
from fsdp_trainer.research.fractus.legacy import read_legacy
from tests.fractus.common import build, disturb, lanes, logits_of, small


def test_reproduces_the_original(shared):
    expected = load_file(shared / "fractus/expected.safetensors")
    config, weights = read_legacy(shared / "fractus/legacy_checkpoint.pt")
    model, tokens, carry = build(config, weights), expected["tokens"], None
    for chunk, inputs in enumerate((tokens[:, :12], tokens[:, 12:24])):
        before = carry
        logits, output = logits_of(model, inputs, carry)
        carry = output.carry
        assert_close(logits, expected[f"chunk{chunk}.logits"], rtol=0, atol=1e-4)
        balance = output.aux / 3 / 0.02
        assert_close(balance, expected[f"chunk{chunk}.balance_loss"], rtol=0, atol=1e-4)
    output = model(Batch(inputs, tokens[:, 13:]), before)
    (output.loss / 36 + output.aux / 3).backward()
    grads = {
        f"chunk1.grad.{name.replace('layers.', 'blocks.')}": parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    assert_close(grads, {k: v for k, v in expected.items() if ".grad." in k}, rtol=0, atol=1e-4)


def dense_checkpoint():
    model = disturb(build(small(router="chunk", expert_rank=0)))
    state = {k.replace("layers.", "blocks."): v for k, v in model.state_dict().items()}
    config = {"d_model": 32, "n_heads": 2, "d_head": 16, "n_levels": 2, "n_oscillators": 8}
    config |= {"coupling_rank": 4, "n_experts": 4, "top_k": 2, "expert_d_ff": 24}
    return model, {"model_state": state, "config": config | {"siren_rank": 0, "n_layers": 2}}


def test_reads_dense_experts_saved_without_the_compiler_s_prefix(tmp_path):
    model, saved = dense_checkpoint()
    torch.save(saved, tmp_path / "dense.pt")
    batch = next(lanes(1))
    assert build(*read_legacy(tmp_path / "dense.pt"))(batch).loss == model(batch).loss


@pytest.mark.parametrize(
    ("part", "key", "value", "message"),
    [
        ("config", "n_experts", None, "lacks n_experts"),
        ("config", "expert_d_ff", "wide", "expert_d_ff is invalid"),
        ("config", "expert_d_ff", 25, r"moe.w1 is \(4, 32, 24\)"),
        ("config", "n_layers", 10**9, "fewer blocks"),
        ("config", "n_layers", 1, "holds layers.1"),
        ("model_state", "observe.weight", None, "no embedding"),
        ("model_state", "blocks.0.moe.b1", None, "lacks layers.0.moe.b1"),
        ("model_state", "blocks.0.moe.b1", [1.0], "not a tensor"),
        ("model_state", "memory.keys", torch.ones(2), "holds memory.keys"),
        ("model_state", "output_head.weight", torch.ones(97, 32), "output_head.weight differs"),
        ("model_state", "blocks.1.moe.expert_phases", torch.ones(4), "expert_phases differs"),
    ],
)
def test_refuses_what_it_would_misread(tmp_path, part, key, value, message):
    _, saved = dense_checkpoint()
    saved[part][key] = value
    if value is None:
        del saved[part][key]
    torch.save(saved, tmp_path / "odd.pt")
    with pytest.raises(UserError, match=f"odd.pt: .*{message}"):
        read_legacy(tmp_path / "odd.pt")


def test_refuses_other_files(tmp_path):
    torch.save(torch.arange(9), tmp_path / "tokens.pt")
    torch.save(dense_checkpoint()[1], tmp_path / "whole.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "whole.pt").read_bytes()[:5000])
    (tmp_path / "text.pt").write_text("hello")
    causes = {"tokens": "model_state", "cut": "damaged", "text": "damaged", "gone": "no such file"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}.pt: .*{cause}"):
            read_legacy(tmp_path / f"{name}.pt")


def test_refuses_a_pickle_that_would_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model_state": {}, "config": MakesAFolder()}, tmp_path / "code.pt")
    with pytest.raises(UserError, match="could run code"):
        read_legacy(tmp_path / "code.pt")
    assert not (tmp_path / "ran").exists()
