"""What a release stored still opens. Each folder here was written by one, and is never edited.

It holds prepared data, a run stopped after step 2, that run's export, and the metrics of the same
run taken to its end.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fsdp_trainer
from fsdp_trainer import build
from tests import runs


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_the_run_carries_on_as_it_would_have(stored):
    moved = [f"out={stored / 'run'}", f"data.train={stored / 'tokens'}", "train.stop_after=null"]
    fsdp_trainer.train(stored / "run/config.yaml", moved, resume=True)
    np.testing.assert_allclose(runs.curve(stored / "run"), runs.curve(stored), 1e-4)


@pytest.mark.parametrize("model", ["run", "export"])
def test_the_weights_give_the_loss_that_they_gave(stored, model):
    loss, _ = build.load(str(stored / model), [f"data.val={stored / 'tokens'}"]).evaluate()
    assert loss == pytest.approx(runs.records(stored, "eval")[0]["val_loss"], 1e-5)
