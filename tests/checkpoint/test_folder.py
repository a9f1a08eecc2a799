"""The run folder's rules, and damage."""

import json
import logging
import pickle
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.storage.checkpoint import format as checkpoint_format
from fsdp_trainer.training import builder
from fsdp_trainer.training.builder.checkpoints import best_checkpoint
from tests import runs
from tests.export.helpers import words


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.write_tokens(tmp_path_factory.mktemp("data") / "tokens.npy")


@pytest.fixture(scope="module")
def expected(data, tmp_path_factory):
    return runs.curve(runs.train(data, tmp_path_factory.mktemp("whole")).out)


@pytest.fixture
def run(data, tmp_path):
    return runs.train(data, tmp_path / "run", "checkpoint.every=1", "train.stop_after=3").out


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip(path):
    contents = bytearray(path.read_bytes())
    contents[-200] ^= 1
    path.write_bytes(contents)


@pytest.mark.parametrize("harm", [truncate, flip, Path.unlink])
@pytest.mark.parametrize(
    "file", ["manifest.json", "weights-00000.safetensors", "optimizer-00000.safetensors"]
)
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(
    data, run, expected, harm, file, caplog
):
    harm(run / "checkpoints/step-00000003" / file)
    runs.train(data, run, resume=True)
    assert f"step-00000003/{file}" in caplog.text
    np.testing.assert_array_equal(runs.curve(run), expected)
    assert (run / "set-aside/step-00000003").is_dir()
    assert runs.saved_steps(run) == ["step-00000001", "step-00000002", "step-00000004"]


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda path: flip(path / "manifest.json")])
def test_a_run_that_lost_every_checkpoint_does_not_start_afresh(data, run, harm):
    for path in list((run / "checkpoints").iterdir()):
        harm(path)
    with pytest.raises(UserError, match="no whole checkpoint"):
        runs.train(data, run, resume=True)
    assert len(runs.records(run)) == 3


@pytest.mark.parametrize("background", [True, False])
def test_a_disk_that_refuses_more_costs_no_earlier_checkpoint(data, run, expected, background):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        with pytest.raises(UserError, match="cannot be written.*Earlier checkpoints are untouched"):
            runs.train(
                data, run, "checkpoint.keep=1", f"checkpoint.background={background}", resume=True
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)
    assert runs.saved_steps(run) == [f"step-0000000{step}" for step in (1, 2, 3)]
    runs.train(data, run, resume=True)
    np.testing.assert_array_equal(runs.curve(run), expected)


@pytest.mark.parametrize(
    "change",
    [
        *("model.n_heads=1", "model.d_ff=32", "optim.name=sgd", "seed=1", "train.global_batch=4"),
        *("data.seq_len=8", "data.isolate_documents=true", "train.length_growth=true"),
    ],
)
def test_a_changed_run_is_refused_by_name(data, run, change):
    recipe = (run / "config.yaml").read_text()
    with pytest.raises(UserError, match=change.partition("=")[0]):
        runs.train(data, run, change, resume=True)
    assert (run / "config.yaml").read_text() == recipe


def test_a_resume_refuses_a_data_key_that_the_fingerprint_does_not_know(data, run):
    with pytest.raises(UserError, match="data.columns was .* and is now .*question"):
        runs.train(data, run, "data.columns.prompt=question", resume=True)
    harmless = ("data.max_left_out=0.5", "data.bad_records=3", "data.repeat=true", "kernels=plain")
    assert runs.train(data, run, *harmless, resume=True).step == 4


def test_a_resume_on_token_files_refuses_another_tokenizer(data, tmp_path):
    words().save_pretrained(tmp_path / "words")
    runs.train(data, tmp_path / "run", "data.tokenizer=bytes", "train.stop_after=1")
    with pytest.raises(UserError, match=r"data has changed \(data.tokenizer"):
        runs.train(data, tmp_path / "run", f"data.tokenizer={tmp_path / 'words'}", resume=True)


@pytest.mark.parametrize("name", ["checkpoints/step-00000009", "checkpoints/step-2", "step-2"])
def test_a_missing_checkpoint_lists_those_that_exist(data, run, name):
    said = "no such checkpoint.* has step-00000001, step-00000002, step-00000003"
    with pytest.raises(UserError, match=said):
        builder.load(str(run / name))
    with pytest.raises(UserError, match=said):
        runs.train(data, run, resume=run / name)


def test_pruning_spares_the_best_checkpoint_and_the_summary_names_it(tmp_path, caplog):
    """The model first learns which tokens are common, and then a short file by heart."""
    caplog.set_level(logging.INFO, "fsdp_trainer")
    data, out = runs.write_tokens(tmp_path / "short.npy", 170), tmp_path / "run"
    val = f"data.val={runs.write_tokens(tmp_path / 'other.npy', 300, seed=1)}"
    often = (val, "eval.every=3", "checkpoint.every=3", "checkpoint.keep=1", "optim.lr=0.03")
    for stop in (24, "null"):
        runs.train(data, out, *often, "train.steps=30", f"train.stop_after={stop}", resume=True)
    best = min(runs.records(out, "eval"), key=lambda row: row["val_loss"])
    name = f"step-{best['step']:08d}"
    assert best["step"] < 24 and runs.saved_steps(out) == [name, "step-00000030"]
    assert best_checkpoint(str(out)) == str(out / "checkpoints" / name)
    assert f"{name}, with a validation loss of {best['val_loss']:.4f}" in caplog.messages[-2]

    # Losses on harder data are higher, which says nothing against the later weights.
    np.save(tmp_path / "harder.npy", np.arange(300, dtype=np.uint16) % 30 + 100)
    runs.train(data, out, *often, "train.steps=31", f"data.val={tmp_path}/harder.npy", resume=True)
    assert runs.records(out, "eval")[-1]["val_loss"] > best["val_loss"]
    assert best_checkpoint(str(out)).endswith("step-00000031")
    assert runs.saved_steps(out) == [name, "step-00000031"]


def test_the_last_evaluation_counts_although_it_follows_the_last_save(data, tmp_path):
    often = ("data.holdout=0.1", "eval.every=1", "checkpoint.every=1", "checkpoint.keep=1")
    losses = [
        row["val_loss"] for row in runs.records(runs.train(data, tmp_path, *often).out, "eval")
    ]
    assert losses == sorted(losses, reverse=True)
    assert runs.saved_steps(tmp_path) == ["step-00000004"]


def test_a_run_with_no_validation_has_no_best_checkpoint(run):
    with pytest.raises(UserError, match="no checkpoint of a step that was validated"):
        best_checkpoint(str(run))


def test_the_summary_counts_the_records_that_were_left_out(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"text": "some text"}\n' * 49 + '{"text": ""}\n')
    runs.train(tmp_path / "a.jsonl", tmp_path / "run", "data.tokenizer=bytes")
    assert "data.train: left out 1 of 50 records (2.0%): 1 empty." in caplog.messages


def test_other_data_is_refused_but_moved_data_is_not(data, run, expected, tmp_path):
    with pytest.raises(UserError, match="data.train"):
        runs.train(runs.write_tokens(tmp_path / "other.npy", seed=1), run, resume=True)
    runs.train(shutil.copy(data, tmp_path / "tokens.npy"), run, resume=True)
    np.testing.assert_array_equal(runs.curve(run), expected)


def test_a_folder_that_holds_a_run_needs_resume(data, run):
    with pytest.raises(UserError, match="already holds a run"):
        runs.train(data, run)


def test_resuming_an_older_checkpoint_into_another_folder(data, run, expected, tmp_path):
    runs.train(data, tmp_path / "fork", resume=run / "checkpoints/step-00000002")
    np.testing.assert_array_equal(runs.curve(tmp_path / "fork"), expected)
    assert len(runs.saved_steps(run)) == 3


def test_the_runs_own_config_is_a_recipe(run, expected, tmp_path):
    again = ["train.stop_after=null", f"out={tmp_path / 'again'}"]
    np.testing.assert_array_equal(
        runs.curve(fsdp_trainer.train(run / "config.yaml", again).out), expected
    )


def test_without_out_each_run_gets_a_folder_and_resume_finds_the_last(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (fsdp_trainer.train(runs.tiny(data), ["train.stop_after=1"]) for _ in range(2))
    assert first.out != second.out and first.out.parent == tmp_path / "runs"
    resumed = fsdp_trainer.train(runs.tiny(data), resume=True)
    assert (resumed.out, resumed.step) == (second.out, 4)


def test_init_from_takes_the_weights_alone(data, run, tmp_path):
    straight = ["data.shuffle=false", "train.steps=1"]
    new = runs.train(data, tmp_path / "new", f"model.init_from={run}", *straight)
    np.save(tmp_path / "first.npy", np.load(data)[:81])
    loss, _ = builder.load(str(run), [f"data.val={tmp_path / 'first.npy'}"]).evaluate()
    assert (new.step, new.loss) == (1, pytest.approx(loss, 1e-6))
    with pytest.raises(UserError, match="does not fit the model: for model.layers.0.mlp"):
        runs.train(data, tmp_path / "wide", f"model.init_from={run}", "model.d_ff=32")


def test_a_run_in_a_folder_named_checkpoints_is_still_a_run(data, expected, tmp_path):
    out = runs.train(data, tmp_path / "checkpoints/first", "train.stop_after=2").out
    np.testing.assert_array_equal(runs.curve(runs.train(data, out, resume=out).out), expected)
    assert builder.load(str(out)).config.model.d_model == 20


def test_a_new_run_neither_overwrites_nor_adopts_what_it_finds(data, tmp_path):
    for name in ("checkpoints", "tokenizer"):
        (tmp_path / name).mkdir()
    (tmp_path / "config.yaml").write_text("# mine")
    runs.train(data, tmp_path)
    assert (tmp_path / "set-aside/config.yaml").read_text() == "# mine"
    assert (tmp_path / "set-aside/tokenizer").exists() and not (tmp_path / "tokenizer").exists()


def test_eval_does_not_score_a_share_that_was_trained_on(data, tmp_path):
    old = runs.tiny(data) | {"version": 2, "data.holdout": 0.1}
    fsdp_trainer.train(old, [f"out={tmp_path}"])
    with pytest.raises(UserError, match="no validation data"):
        builder.load(str(tmp_path)).evaluate()


@pytest.mark.parametrize(("every", "saved"), [(2, 2), (4, 4)])
def test_broken_validation_data_costs_no_step(data, tmp_path, every, saved):
    (tmp_path / "val.jsonl").write_text('{"text": "sound text"}\n' * 20 + "{broken\n")
    val = [f"data.val={tmp_path / 'val.jsonl'}", "data.tokenizer=bytes", "model.vocab_size=256"]
    val.append(f"eval.every={every}")
    with pytest.raises(UserError, match="val.jsonl"):
        runs.train(data, tmp_path / "run", *val)
    assert runs.saved_steps(tmp_path / "run") == [f"step-0000000{saved}"]


def test_saving_by_tokens_and_by_minutes(data, tmp_path):
    runs.train(data, tmp_path / "a", "checkpoint.every_tokens=200", "train.steps=7")
    assert runs.saved_steps(tmp_path / "a") == [f"step-0000000{step}" for step in (3, 5, 7)]
    runs.train(data, tmp_path / "b", "checkpoint.every_minutes=1e-9", "checkpoint.keep=0")
    assert len(runs.saved_steps(tmp_path / "b")) == 4


def test_a_newer_format_is_refused_not_passed_over(data, run, monkeypatch):
    path = run / "checkpoints/step-00000003/manifest.json"
    body = {k: v for k, v in json.loads(path.read_text()).items() if k not in ("version", "sha256")}
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_format, "VERSION", checkpoint_format.VERSION + 1)
        path.write_text(checkpoint_format.manifest_text(body))
    with pytest.raises(UserError, match="Upgrade fsdp-trainer"):
        runs.train(data, run, resume=True)


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(("name", "said"), [("a.pt", "run code"), ("ckpt_last.pt", "migrating")])
def test_a_pickle_is_never_run(data, tmp_path, name, said):
    payload = {"model_state": _Touches(tmp_path / "ran"), "config": {}}
    torch.save(payload, tmp_path / name, pickle_protocol=pickle.DEFAULT_PROTOCOL - 2)
    with pytest.raises(UserError, match=said):
        runs.train(data, tmp_path / "run", f"model.init_from={tmp_path / name}")
    assert not (tmp_path / "ran").exists()
