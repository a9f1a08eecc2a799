"""Documents begin as the model's own tokenizer would begin them."""

import json

import numpy as np
import pytest
import torch

import fsdp_trainer
from fsdp_trainer.data import load_tokenizer
from fsdp_trainer.data.prepare import prepare
from fsdp_trainer.errors import UserError
from tests.data.helpers import cut, ids_of, jsonl, sequences, training, word_tokenizer, write

TEXTS = ["w3 w4 w5 w6 w7 w8 w9", "w7 w8 w4"] * 20
PLAIN = [3, 4, 5, 6, 7, 8, 9, 0, 7, 8, 4, 0] * 20
MARKED = [1, 3, 4, 5, 6, 7, 8, 9, 0, 1, 7, 8, 4, 0] * 20


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {adds: word_tokenizer(tmp_path_factory.mktemp("words"), adds) for adds in (False, True)}


@pytest.fixture
def corpus(tmp_path):
    return write(tmp_path / "a.jsonl", jsonl(TEXTS))


@pytest.mark.parametrize(
    ("adds", "bos", "expected"),
    [(True, "auto", MARKED), (True, False, PLAIN), (False, "auto", PLAIN), (False, True, MARKED)],
)
def test_streams_validation_and_prepare_agree(tmp_path, corpus, folders, adds, bos, expected):
    keys = {"tokenizer": load_tokenizer(folders[adds]), "bos": bos}
    assert sequences(training(corpus, **keys)) == cut(expected)
    assert ids_of(corpus, **keys) == expected
    prepare([str(corpus)], folders[adds], tmp_path / "out", bos=bos)
    assert np.load(tmp_path / "out/train_000000.npy").tolist() == expected


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("start", ["", "w1 "])
def test_a_document_gets_one_bos_however_long(tmp_path, small, folders, name, start):
    text = start + " ".join(["w5"] * 900)
    path = write(tmp_path / name, text if name == "a.txt" else jsonl([text]))
    assert ids_of(path, tokenizer=load_tokenizer(folders[True])) == [1, *[5] * 900, 0]


def test_a_tokenizer_with_no_bos_cannot_add_one(corpus):
    with pytest.raises(UserError, match="has no BOS"):
        training(corpus, bos=True)


def test_data_that_version_1_began_to_prepare_is_finished_with_no_bos(
    tmp_path, corpus, folders, caplog
):
    tokenizer, out = load_tokenizer(folders[True]), tmp_path / "out"
    assert sequences(training(corpus, tokenizer=tokenizer, bos=False)) == cut(PLAIN)

    prepare([str(corpus)], folders[True], out, bos=False)
    manifest = json.loads((out / "manifest.json").read_text())
    del manifest["inputs"]["--bos"]
    unfinished = {"train": {"shards": [], "documents": 0, "position": [0] * 6}}
    write(out / "manifest.json", json.dumps({**manifest, "version": 1, "splits": unfinished}))
    prepare([str(corpus)], folders[True], out)
    assert sequences(training(out, tokenizer=tokenizer, repeat=False)) == cut(PLAIN)
    assert "prepared with no BOS" in caplog.text
    with pytest.raises(UserError, match="data.bos=true, but .* was prepared with no BOS"):
        training(out, tokenizer=tokenizer, bos=True)


def test_the_first_loss_is_that_of_transformers_on_its_own_tokens(tmp_path, corpus):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=1, initializer_range=0.2, **sizes)
    model = LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "base")
    theirs = AutoTokenizer.from_pretrained(word_tokenizer(tmp_path / "base", adds_bos=True))
    recipe = {
        "out": str(tmp_path / "run"),
        "precision": "fp32",
        "model": {"kind": "hf", "path": str(tmp_path / "base")},
        "data": {"train": str(corpus), "seq_len": 32, "shuffle": False},
        "train": {"steps": 2, "stop_after": 1, "global_batch": 1},
    }
    row = torch.tensor([[one for text in TEXTS for one in [*theirs(text).input_ids, 0]][:33]])
    expected = model(row, labels=row).loss.item()
    assert fsdp_trainer.train(recipe).loss == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UserError, match="data.bos"):
        fsdp_trainer.train(recipe, ["data.bos=false"], resume=True)
