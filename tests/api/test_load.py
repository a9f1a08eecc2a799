"""`load`: transformers' own loss, with what it gives, is the one that the run reported."""

import numpy as np
import pytest
import torch

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.training import builder
from tests import runs

PAGE = "Seventeen letters"
SMALL = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
LLAMA = {"model_type": "llama", "num_attention_heads": 2, "initializer_range": 0.2, **SMALL}
GPT = {"vocab_size": 256, "d_model": 32, "n_layers": 2, "n_heads": 2}
MODELS = {
    "gpt": {"model": GPT},
    "ternary": {"model": {"kind": "ternary", **GPT}},
    "lora": {"model": {"kind": "hf", "config": LLAMA}, "adapter": {"kind": "lora", "rank": 2}},
}


def train(folder, changes):
    np.save(folder / "page.npy", np.array(list(PAGE.encode()), np.uint16))
    overrides = [f"out={folder / 'run'}", f"data.val={folder / 'page.npy'}", "eval.every=4"]
    recipe = runs.tiny("pydoc") | changes
    return fsdp_trainer.train(recipe, [*overrides, "data.tokenizer=bytes"])


def loss_of(name):
    model, tokenizer = fsdp_trainer.load(name)
    assert not model.training
    ids = tokenizer(PAGE, return_tensors="pt").input_ids
    assert model.generate(ids[:, :4], min_new_tokens=2, max_new_tokens=2).shape == (1, 6)
    return model(ids, labels=ids).loss.item()


@pytest.mark.parametrize("kind", MODELS)
def test_a_run_loads(kind, tmp_path):
    result = train(tmp_path, MODELS[kind])
    assert loss_of(result.out) == pytest.approx(result.val_loss, 1e-5)


def test_an_export_loads_and_code_in_it_is_not_run(tmp_path):
    result = train(tmp_path, MODELS["ternary"])
    builder.export(str(result.out), tmp_path / "export")
    (tmp_path / "export/modeling_ternary.py").write_text("raise SystemExit('it ran')")
    assert loss_of(tmp_path / "export") == pytest.approx(result.val_loss, 1e-5)


def test_a_run_with_no_tokenizer_in_another_type(tmp_path):
    result = runs.train(runs.write_tokens(tmp_path / "ids.npy"), tmp_path / "run")
    model, tokenizer = fsdp_trainer.load(result.out, dtype=torch.bfloat16)
    assert (model.dtype, tokenizer) == (torch.bfloat16, None)


def test_what_cannot_be_loaded_is_refused(tmp_path):
    bigram = torch.nn.Embedding(runs.VOCABULARY, runs.VOCABULARY)
    result = runs.train(runs.write_tokens(tmp_path / "ids.npy"), tmp_path / "run", model=bigram)
    with pytest.raises(UserError, match="needs the module itself"):
        fsdp_trainer.load(result.out)
    with pytest.raises(UserError, match="absent"):
        fsdp_trainer.load(tmp_path / "absent")
