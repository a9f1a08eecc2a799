"""A model and a backend from another package train and plan, through the registries alone."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import fsdp_trainer
from tests import runs
from tests.ranks import run_ranks

ROWS, LENGTH, WIDTH, RATE = 5, 16, 12, 0.5


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Child processes find outside.py installed, with its entry point."""
    metadata = tmp_path / "site/outside-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[fsdp_trainer]\noutside = outside\n")
    (metadata.parent / "outside.py").symlink_to(Path(__file__).with_name("outside.py"))
    monkeypatch.syspath_prepend(metadata.parent)
    monkeypatch.setenv("PYTHONPATH", str(metadata.parent), prepend=":")
    settings = {
        **runs.tiny(runs.write_tokens(tmp_path / "ids.npy")),
        "model": {"kind": "bigram", "vocab_size": runs.VOCABULARY, "width": WIDTH},
        "backend.name": "allreduce",
        "data.shuffle": False,
        "optim": {"name": "sgd", "lr": RATE, "momentum": 0, "clip": 0, "schedule": "constant"},
        "checkpoint": {"every": 1, "keep": 0},
        "out": str(tmp_path / "run"),
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(settings))
    return tmp_path / "recipe.yaml"


def train_then_resume_on_ours(recipe):
    fsdp_trainer.train(recipe, ["train.stop_after=3"])
    fsdp_trainer.train(recipe, ["backend.name=fsdp2"], resume=True)


def test_they_train_as_plain_pytorch_does(recipe):
    run_ranks(train_then_resume_on_ours, 2, recipe)
    files = recipe.parent.glob("run/checkpoints/step-00000001/weights-*")
    weights = {name: t.requires_grad_() for file in files for name, t in load_file(file).items()}
    embed, matrix, bias = (weights[n] for n in ("embed.weight", "block.weight", "block.bias"))
    ids = torch.from_numpy(np.load(recipe.with_name("ids.npy")).astype(np.int64))
    expected = []
    for rows in ids.unfold(0, LENGTH + 1, LENGTH).split(ROWS)[1:4]:
        logits = F.linear(embed[rows[:, :-1]], matrix, bias).tanh() @ embed.T
        loss = F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        grads = torch.autograd.grad(loss, (embed, matrix, bias))
        expected.append((loss.item(), torch.nn.utils.get_total_norm(grads).item()))
        for weight, grad in zip((embed, matrix, bias), grads, strict=True):
            weight.data -= RATE * grad
    np.testing.assert_allclose(runs.curve(recipe.with_name("run"))[1:], expected, 1e-4)


@pytest.mark.slow
def test_they_are_planned(recipe):
    command = [*runs.PROGRAM, "plan", recipe, "--card", "rtx4080", "--world-size", "2", "--json"]
    done = subprocess.run([*command, "--fit", "16GB"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout.splitlines()[-1])
    params = WIDTH * (runs.VOCABULARY + WIDTH + 1)
    assert answer["fits"] and answer["params"] == params
    assert answer["device"]["training"]["weights"] == answer["sent_bytes_per_step"] == 4 * params
