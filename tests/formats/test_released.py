"""What a release stored still opens, and what it offered still works.

The folders here are never edited. Release b657748 wrote `v1` (prepared data, a run stopped after
step 2, its export, and the metrics of the whole run) and `v1_runs`. Release 10ab169 wrote `v2_runs`
with store.py.
"""

import argparse
import inspect
import json
import shutil
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import fsdp_trainer
from fsdp_trainer.cli.main import main
from fsdp_trainer.config.keys import keys_of
from fsdp_trainer.config.migrations import upgrade_manifest
from fsdp_trainer.contracts import IGNORE, LanguageModel, Output
from fsdp_trainer.storage.checkpoint.format import Checkpoint
from tests import runs
from tests.formats import store

HERE = Path(__file__).parent
INTERFACES = {p.parent.name: json.loads(p.read_text()) for p in HERE.glob("*/interface.json")}
RELEASED = INTERFACES["v2_runs"]


def stored_runs(pattern):
    return sorted((path.parts[-3], path.stem) for path in HERE.glob(pattern))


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
def home(tmp_path, release):
    home = shutil.copytree(HERE / release, tmp_path / "home")
    store.move(home, INTERFACES[release]["home"], str(home))
    return home


def numbers(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return [row[key] for row in rows for key in ("loss", "grad_norm", "val_loss") if key in row]


@pytest.mark.parametrize(("release", "name"), stored_runs("*/runs/*.jsonl"))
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


@pytest.mark.parametrize(("release", "name"), [("v1_runs", "jsonl")])
def test_a_run_resumes_from_a_recipe_that_has_no_version(home, name):
    """The tokenizer adds a BOS that the release left out."""
    recipe = fsdp_trainer.load_recipe(home / "runs" / name).model_dump(exclude_defaults=True)
    recipe.pop("version", None)
    fsdp_trainer.train(recipe, ["train.stop_after=null"], resume=True)
    expected = numbers(home / f"runs/{name}.jsonl")
    np.testing.assert_allclose(numbers(home / "runs" / name / "metrics.jsonl"), expected, 2e-4)


@pytest.mark.parametrize("release", ["v1_runs"])
@pytest.mark.parametrize("name", ["folder", "fractus", "mamba", "mixtral"])
def test_a_run_resumes_from_a_recipe_that_lacks_the_upgraded_keys(home, name):
    recipe = yaml.safe_load((home / "runs" / name / "config.yaml").read_text())
    del recipe["version"]
    for stop in ("3", "null"):
        fsdp_trainer.train(recipe, [f"train.stop_after={stop}"], resume=True)
    expected = numbers(home / f"runs/{name}.jsonl")
    np.testing.assert_allclose(numbers(home / "runs" / name / "metrics.jsonl"), expected, 2e-4)


def test_a_norm_that_moves_from_muon_to_adamw_keeps_its_momentum():
    (folder,) = (HERE / "v1_runs/runs/cohere/checkpoints").iterdir()
    name, state = (
        "model.layers.0.self_attn.q_norm.weight",
        Checkpoint.open(folder).optimizer_state(),
    )
    momentum = load_file(folder / "optimizer-00000.safetensors")[
        f"{name}/momentum_buffer"
    ].flatten()
    assert momentum.any()
    assert torch.equal(state.read(f"{name}/exp_avg", 0, len(momentum)), momentum)
    assert torch.equal(state.read(f"{name}/exp_avg_sq", 0, len(momentum)), momentum**2)
    assert state.read(f"{name}/step", 0, 1) == 2


def test_upgrading_a_manifest_again_changes_nothing():
    paths = list(HERE.glob("*/runs/*/checkpoints/*/manifest.json"))
    assert paths
    for path in paths:
        manifest = Checkpoint.open(path.parent).manifest
        assert upgrade_manifest(manifest) == manifest, path


def test_a_new_run_cannot_ask_for_an_earlier_versions_rules():
    with pytest.raises(fsdp_trainer.UserError, match="version cannot be 1"):
        fsdp_trainer.load_recipe("demo", ["version=1"])


@pytest.mark.parametrize("release", ["v2_runs"])
@pytest.mark.parametrize("name", ["stage", "lora", "lora-on-run"])
def test_a_run_resumes_from_the_command_that_started_it(home, name, monkeypatch):
    """These commands leave out what now has another default, such as alpha and rope_theta."""
    monkeypatch.chdir(home)
    command = f"{store.COMMON} {store.RUNS[name]} out=runs/{name}".split()
    for stop in ("3", "null"):
        fsdp_trainer.train({}, [*command, f"train.stop_after={stop}"], resume=True)
    expected = numbers(home / f"runs/{name}.jsonl")
    np.testing.assert_allclose(numbers(home / "runs" / name / "metrics.jsonl"), expected, 2e-4)


@pytest.mark.parametrize(("release", "name"), stored_runs("v2_runs/exports/*"))
def test_a_run_exports_as_its_release_did(home, name, tmp_path):
    assert main(["export", str(home / "runs" / name), "--out", str(tmp_path / "now")]) == 0
    now, then = tmp_path / "now", home / "exports" / name
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (now, then)))
    for file in ("config.json", "tokenizer.json", "chat_template.jinja"):
        if (then / file).exists():
            assert (now / file).read_text() == (then / file).read_text(), file


@pytest.mark.parametrize(("release", "name"), stored_runs("v1_runs/exports/*"))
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
        if ".NAME." in key:
            assert key in keys_of(kind)
            continue
        if key == "version":
            assert all(fsdp_trainer.load_recipe({key: old}).version == 3 for old in (1, 2))
            continue
        if key != "adapter.alpha":  # CHANGELOG.md has its upgrade step.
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
