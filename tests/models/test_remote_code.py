"""Fractus and ternary exports in transformers, in a process that cannot import this package."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fsdp_trainer
from fsdp_trainer.cli.main import main
from tests.fractus.common import SMALL, VOCABULARY, english
from tests.grids import chosen, grid

TERNARY = {"kind": "ternary", "vocab_size": VOCABULARY, "d_model": 32, "n_layers": 4, "d_ff": 21}
TERNARY |= {"n_heads": 4, "n_kv_heads": 2, "rope_theta": 50.0}
CASES = {
    "fractus": ({"kind": "fractus", **SMALL}, []),
    "fractus-dense": ({"kind": "fractus", **SMALL, "expert_rank": 0, "router": "chunk"}, []),
    "ternary": (TERNARY | {"tie_embeddings": True}, []),
    "ternary-looped": (TERNARY | {"loops": [1, 3], "mtp_heads": 1, "tie_embeddings": False}, []),
    "ternary-packed": (TERNARY | {"loops": 2, "outer_layers": 0}, ["--packed"]),
}
every_case = pytest.mark.parametrize("name", grid(CASES, ["fractus", "ternary-packed"]))


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([str(word) for word in words]) == 0
    return printed.getvalue().splitlines()[-1]


@pytest.fixture(scope="module")
def exports(request, tmp_path_factory):
    """Their folder, and the loss that `eval` gives for each run."""
    folder, losses = tmp_path_factory.mktemp("exports"), {}
    np.save(folder / "train.npy", english()[:3000].int().numpy())
    np.save(folder / "val.npy", english()[-65:].int().numpy())
    for name in chosen(request, "name"):
        model, flags = CASES[name]
        run = folder / f"{name}-run"
        recipe = {"out": str(run), "precision": "fp32", "model": model, "eval": {"every": 0}}
        recipe["data"] = {"train": str(folder / "train.npy"), "seq_len": 16}
        recipe["train"] = {"steps": 12, "global_batch": 4, "micro_batch": 4}
        fsdp_trainer.train(recipe, {"optim.lr": 0.02})
        command("export", run, "--out", folder / name, *flags)
        data = (f"data.val={folder}/val.npy", "train.global_batch=1", "--json")
        ours, exported = (
            json.loads(command("eval", m, *data))["loss"] for m in (run, folder / name)
        )
        assert exported == pytest.approx(ours, rel=1e-4)
        losses[name] = ours
    return folder, losses


@pytest.fixture(scope="module", params=["5", pytest.param("4", marks=pytest.mark.slow)])
def opened(request, exports):
    (folder, names), old = exports, os.environ.get("TRANSFORMERS_4")
    env = os.environ | {"HF_MODULES_CACHE": str(folder / "modules"), "HF_HUB_OFFLINE": "1"}
    if request.param == "4":
        env["PYTHONPATH"] = old or pytest.skip("needs transformers 4.57 in $TRANSFORMERS_4")
    script = [sys.executable, "-P", Path(__file__).with_name("open_export.py"), folder / "val.npy"]
    done = subprocess.run(
        [*script, *(folder / name for name in names)], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert results[0]["version"].startswith(request.param)
    return dict(zip(names, results, strict=True))


@every_case
def test_the_loss_is_that_of_eval(exports, opened, name):
    assert opened[name]["complaints"] == []
    # A last bit can tip a ternary model's activation to the next of its 255 levels.
    tolerance = 1e-5 if "fractus" in name else 2e-4
    assert opened[name]["loss"] == pytest.approx(exports[1][name], rel=tolerance)
    assert opened[name]["bf16_loss"] == pytest.approx(exports[1][name], rel=0.02)


@every_case
def test_generation_does_not_depend_on_the_cache_or_on_padding(opened, name):
    result = opened[name]
    assert result["generated"] == result["greedy"]
    assert result["moved_by_padding"] < 0.01
    if name != "fractus-dense":  # Its router sees the future, so a whole text scores otherwise.
        assert -result["beam_score"] == pytest.approx(result["beam_loss"], rel=1e-3)
