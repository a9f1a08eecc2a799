"""Absurd sizes are refused at once, by name."""

import json
import re
from pathlib import Path

import pytest

from fsdp_trainer import load_recipe
from fsdp_trainer.cli.main import main
from fsdp_trainer.config import limits
from fsdp_trainer.config.keys import keys_of
from fsdp_trainer.registry import MODELS
from tests.config.helpers import refusal

SMALL = ["demo", "model.d_model=32", "model.n_layers=1", "model.n_heads=2", "precision=fp32"]
LLAMA = {"model_type": "llama", "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 256}


def refused(capsys, folder, *words):
    assert main(["train", *words, f"out={folder / 'run'}"]) == 2
    assert not (folder / "run").exists()
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("model.d_model=1e9", "model.d_model cannot be 1000000000.0. The limit is 1,048,576."),
        ("train.epochs=1e308", "train.epochs cannot be 1e+308. The limit is 1,000,000."),
        ("train.global_batch=4M", "counts sequences, not tokens"),
        ("model.d_model=1e6", "parameters take at least"),
    ],
)
def test_an_absurd_override_is_refused(override, said, tmp_path, capsys):
    assert said in refused(capsys, tmp_path, *SMALL, override)


@pytest.mark.parametrize("key", limits.RECIPE)
def test_each_limit_is_that_of_a_key_and_names_its_line(key, tmp_path):
    kind = next(kind for kind in MODELS if key in keys_of(kind))
    path = tmp_path / "recipe.yaml"
    # Twice the limit keeps the sizes that must divide one another doing so.
    others = {"model.d_model": "model.n_heads: 2", "model.n_heads": f"model.d_model: {1 << 20}"}
    path.write_text(f"{key}: {2 * limits.RECIPE[key]}\nmodel.kind: {kind}\n{others.get(key, '')}")
    assert re.match(
        rf".*recipe.yaml:1: {key} cannot be .* The limit is", refusal(load_recipe, path)
    )


def test_a_number_that_means_never_has_no_limit():
    config = load_recipe("demo", dict.fromkeys(("checkpoint.every", "train.max_skipped"), 10**30))
    assert config.checkpoint.every == 10**30


@pytest.mark.parametrize("key", ["num_hidden_layers", "hidden_size", "vocab_size"])
def test_an_absurd_config_json_is_refused(key, tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA | {key: 10**10}))
    said = refused(capsys, tmp_path, "demo", "model.kind=hf", f"model.path={path}")
    assert f"{key} is past its limit" in said


def test_a_weight_file_is_not_read_as_a_config(tmp_path, capsys):
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(1 << 36)
    assert "over 64 MiB" in refused(capsys, tmp_path, "demo", "model.kind=hf", f"model.path={path}")


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[2] / "docs/getting-started.md").read_text()
    for key, most in limits.RECIPE.items():
        (row,) = (line for line in page.splitlines() if line[:1] == "|" and f"`{key}`" in line)
        assert row.endswith(f"| {limits.in_words(most)} |"), key
