"""`export --average N` against the mean of each checkpoint's own export."""

import pytest
import torch
from safetensors.torch import load_file

from fsdp_trainer.cli.main import main
from tests import runs

SAVING = ["checkpoint.every=1", "checkpoint.keep=4"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("average")
    data = runs.write_tokens(folder / "tokens.npy")
    runs.train(data, folder / "full", *SAVING)
    adapter = ["adapter.kind=lora", "adapter.rank=2", "optim.lr=0.1"]
    runs.train(data, folder / "lora", *SAVING, *adapter, f"model.init_from={folder / 'full'}")
    return folder


def exported(source, out, *flags):
    assert main(["export", str(source), "--out", str(out), *flags]) == 0
    return load_file(out / "model.safetensors")


@pytest.mark.parametrize("run", ["full", "lora"])
def test_it_is_the_mean_of_the_last_checkpoints(trained, tmp_path, run):
    saved = sorted((trained / run / "checkpoints").iterdir())
    each = [exported(path, tmp_path / path.name) for path in saved[-3:]]
    mean = exported(trained / run, tmp_path / "mean", "--average", "3")
    assert len(saved) == 4 and mean.keys() == each[0].keys()
    still = [name for name in mean if torch.equal(each[0][name], each[2][name])]
    assert len(still) < len(mean) and bool(still) == (run == "lora")
    for name, tensor in mean.items():
        expected = torch.stack([one[name].double() for one in each]).mean(0).float()
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0 if name in still else 3e-7)


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ("full", ["--average", "5"], "only 4 checkpoint"),
        ("full", ["--average", "0"], "1 or more"),
        ("full/checkpoints/step-00000004", ["--average", "2"], "not a run folder"),
        ("lora", ["--average", "2", "--adapter"], "higher rank"),
    ],
)
def test_refusals(trained, tmp_path, capsys, source, flags, cause):
    assert main(["export", str(trained / source), "--out", str(tmp_path / "out"), *flags]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_old_best_checkpoint_is_not_among_the_last(tmp_path, capsys):
    data, run = runs.write_tokens(tmp_path / "tokens.npy"), tmp_path / "run"
    val = runs.write_tokens(tmp_path / "val.npy", 200, seed=1)
    words = ["checkpoint.every=1", "checkpoint.keep=2", f"data.val={val}", "eval.every=1"]
    runs.train(data, run, *words, "train.stop_after=1")
    runs.train(data, run, *words, "eval.every=0", resume=True)
    assert [int(name[-1]) for name in runs.saved_steps(run)] == [1, 3, 4]
    assert main(["export", str(run), "--out", str(tmp_path / "out"), "--average", "3"]) == 2
    assert "only 2 checkpoint" in capsys.readouterr().err
