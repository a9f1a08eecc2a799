"""The scripts in examples/ and the code of docs/python.md run as they are."""

import re
import runpy
import subprocess
import sys

import pytest

from tests import runs
from tests.ranks import free_port
from tests.test_docs import ROOT, blocks

SHORT = ["train.steps=10", "data.seq_len=32", "eval.tokens=512", "eval.sample_tokens=4"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def example(name, monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", [name, *words])
    return runpy.run_path(str(ROOT / "examples" / name))


def test_the_page():
    names = {}
    exec(blocks(ROOT / "docs/python.md", "python")[0], names)
    assert names["result"].step == names["records"][-1].step == 5


def test_own_data(monkeypatch, capsys):
    result = example("own_data.py", monkeypatch)["result"]
    assert result.step < 300 and result.val_loss < 1
    assert re.fullmatch(r"12 plus 7\d? is \d+\.?", capsys.readouterr().out.splitlines()[-1])


def test_own_model(monkeypatch):
    result = example("own_model.py", monkeypatch, *SHORT)["result"]
    assert result.val_loss < runs.curve(result.out)[0, 0] - 1


def test_own_objective(monkeypatch):
    result = example("own_objective.py", monkeypatch, "train.steps=3", "eval.every=0")["result"]
    assert 0 < result.loss < runs.records(result.out)[-1]["cross_entropy"]


@pytest.mark.slow
def test_own_model_sharded(monkeypatch):
    options = [*SHORT, "precision=fp32"]
    alone = example("own_model.py", monkeypatch, *options)["result"]
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", f"--master_port={free_port()}"]
    script = [ROOT / "examples/own_model.py", *options, "backend.name=fsdp2", "out=sharded"]
    subprocess.run([sys.executable, "-m", *torchrun, *script], check=True)
    assert runs.curve("sharded") == pytest.approx(runs.curve(alone.out), 1e-4)
