"""Whole runs that could learn, or keep, the wrong thing without any error."""

import gzip
import json

import pytest

from fsdp_trainer import UserError, load_recipe
from tests import runs

TEXT = ("data.tokenizer=bytes", "model.vocab_size=257", "train.steps=1")


def test_a_later_stage_leaves_the_held_out_share_out(tmp_path):
    data = runs.write_tokens(tmp_path / "ids.npy")
    runs.train(data, tmp_path / "a", "data.holdout=0.1", "train.steps=1")
    runs.train(data, tmp_path / "b", f"train.continue_from={tmp_path / 'a'}", "train.steps=1")
    assert load_recipe(tmp_path / "b").data.holdout == 0.1


def test_a_compressed_copy_of_the_validation_file_is_not_trained_on(tmp_path):
    lines = (json.dumps({"text": "some words " * 9}) + "\n") * 9
    (tmp_path / "a.jsonl").write_text(lines)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    validated = (f"data.val={tmp_path / 'a.jsonl'}", "eval.every=1")
    with pytest.raises(UserError, match="validation data too"):
        runs.train(tmp_path / "a.jsonl.gz", tmp_path / "run", *TEXT, *validated)


def test_a_frequent_token_s_gradient_survives_bf16(tmp_path):
    rows = ("data.seq_len=128", "train.global_batch=128", "train.micro_batch=128")
    for precision in ("fp32", "bf16_pure"):
        runs.train("pydoc", tmp_path / precision, *TEXT, *rows, f"precision={precision}")
    exact, narrow = (runs.records(tmp_path / each)[0] for each in ("fp32", "bf16_pure"))
    assert narrow["grad_norm/embedding"] == pytest.approx(exact["grad_norm/embedding"], rel=0.03)
