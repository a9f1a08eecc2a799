"""What a release stored still opens, and what it offered still works.

The folders here were written by release b657748, and are never edited. `v1` holds prepared data,
a run stopped after step 2, its export, and the metrics of the whole run. store.py wrote `v1_runs`.
"""

import argparse
import hashlib
import inspect
import json
import shutil
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch

import fsdp_trainer
from fsdp_trainer.cli.main import main
from fsdp_trainer.contracts import IGNORE, LanguageModel, Output
from tests import runs

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "v1_runs/interface.json").read_text())


def evaluate(capsys, model, *overrides):
    assert main(["eval", str(model), *overrides, "--json"]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(HERE / "v1", tmp_path / "stored")


def test_a_run_on_prepared_data_carries_on_as_it_would_have(stored):
    moved = [f"out={stored / 'run'}", f"data.train={stored / 'tokens'}", "train.stop_after=null"]
    fsdp_trainer.train(stored / "run/config.yaml", moved, resume=True)
    np.testing.assert_allclose(runs.curve(stored / "run"), runs.curve(stored), 1e-4)


@pytest.mark.parametrize("model", ["run", "export"])
def test_the_weights_give_the_loss_that_they_gave(stored, model, capsys):
    loss = evaluate(capsys, stored / model, f"data.val={stored / 'tokens'}")
    assert loss == pytest.approx(runs.records(stored, "eval")[0]["val_loss"], 1e-5)


@pytest.fixture
def home(tmp_path):
    """`v1_runs` as if it had been written here: runs record absolute paths."""
    home = shutil.copytree(HERE / "v1_runs", tmp_path / "home")
    for path in [*home.glob("runs/*/config.yaml"), *home.glob("runs/*/*/*/manifest.json")]:
        text = path.read_text().replace(RELEASED["home"], str(home))
        if path.suffix == ".json":
            body = {key: value for key, value in json.loads(text).items() if key != "sha256"}
            digest = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
            text = json.dumps({**body, "sha256": digest})
        path.write_text(text)
    return home


def numbers(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return [row[key] for row in rows for key in ("loss", "grad_norm", "val_loss") if key in row]


@pytest.mark.parametrize("name", sorted(p.stem for p in HERE.glob("v1_runs/runs/*.jsonl")))
def test_a_run_resumes_to_the_numbers_that_it_would_have_had(home, name):
    run = home / "runs" / name
    # Twice, because the first resume stores the run in today's format.
    for stop in ("3", "null"):
        result = fsdp_trainer.train(run, [f"train.stop_after={stop}"], resume=True)
    assert result.step == 5
    # CPUs round bf16 products differently, and Muon's are bf16 at any precision.
    config = fsdp_trainer.load_recipe(run)
    tolerance = 5e-3 if "bf16" in config.precision or config.optim.name == "muon" else 2e-4
    expected = numbers(run.with_suffix(".jsonl"))
    np.testing.assert_allclose(numbers(run / "metrics.jsonl"), expected, tolerance)


def test_a_run_resumes_from_the_command_that_started_it(home):
    """That command has no `version`, and the tokenizer adds a BOS that the release left out."""
    recipe = fsdp_trainer.load_recipe(home / "runs/jsonl").model_dump(exclude_defaults=True)
    recipe.pop("version", None)
    fsdp_trainer.train(recipe, ["train.stop_after=null"], resume=True)
    expected = numbers(home / "runs/jsonl.jsonl")
    np.testing.assert_allclose(numbers(home / "runs/jsonl/metrics.jsonl"), expected, 2e-4)


@pytest.mark.parametrize("name", sorted(p.name for p in HERE.glob("v1_runs/exports/*")))
def test_an_export_gives_the_loss_that_its_run_gave(home, name, capsys):
    data = [f"data.train={home / 'text.jsonl'}", "data.holdout=0.2", "eval.tokens=128"]
    loss = evaluate(capsys, home / "exports" / name, *data)
    assert loss == pytest.approx(numbers(home / f"runs/{name}.jsonl")[-1], 1e-4)


def test_benchmark_results_open(tmp_path):
    assert main(["report", str(HERE / "v1_results"), "--out", str(tmp_path / "page.md")]) == 0
    page = (tmp_path / "page.md").read_text()
    assert "zero3" in page and "SmolLM2" in page


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_kept(command):
    parser = argparse.ArgumentParser()
    import_module(f"fsdp_trainer.cli.{command}").add_arguments(parser)
    assert set(RELEASED["flags"][command]) <= set(parser._option_string_actions)


@pytest.mark.parametrize("kind", RELEASED["keys"])
def test_every_key_keeps_its_default_and_its_choices(kind):
    blank = fsdp_trainer.load_recipe({"model.kind": kind})
    for key, (default, *choices) in RELEASED["keys"][kind].items():
        if key not in ("version", "memory.host_cache_mib"):  # Neither changes a number.
            assert json.loads(json.dumps(blank.at(key))) == default, key
        for value in [default, *choices]:
            config = fsdp_trainer.load_recipe({"model.kind": kind, key: value})
            assert json.loads(json.dumps(config.at(key))) == value, key


def test_every_recipe_and_public_name_is_kept():
    assert all(fsdp_trainer.load_recipe(name).model.kind for name in RELEASED["recipes"])
    assert issubclass(fsdp_trainer.UserError, Exception)
    assert fsdp_trainer.Config(seed=3).changed({"optim.lr": 0.5}).at("optim.lr") == 0.5
    for name, released in RELEASED["parameters"].items():
        now = list(inspect.signature(attrgetter(name)(fsdp_trainer)).parameters)
        assert now[: len(released)] == released, name


class Bigram(LanguageModel):
    """As the release's docs tell users to write one."""

    vocab_size = runs.VOCABULARY

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(self.vocab_size, self.vocab_size)

    def forward(self, batch, carry=None):
        inputs, targets, _positions = batch
        logits = self.table(inputs).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(
            logits, targets.flatten(), ignore_index=IGNORE, reduction="sum"
        )
        return Output(loss)

    def blocks(self):
        return []

    def flops_per_token(self, length):
        return 1.0


def test_a_users_language_model_trains(tmp_path):
    model = Bigram()
    torch.nn.init.zeros_(model.table.weight)
    runs.train(runs.write_tokens(tmp_path / "ids.npy"), tmp_path / "run", model=model)
    assert runs.curve(tmp_path / "run")[0, 0] == pytest.approx(np.log(runs.VOCABULARY))
    assert model.table.weight.any()
