"""Runs and models in a bucket, against the same in a local folder."""

import json
import logging
import os
import re
import time

import numpy as np
import pytest

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.cli.main import main
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint import staging
from fsdp_trainer.training import builder, loop
from fsdp_trainer.training.builder.checkpoints import best_checkpoint
from tests import runs
from tests.export import helpers as pretrained
from tests.loop import test_divergence as divergence
from tests.storage import server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gate")]

FILES = ["manifest.json", "optimizer-00000.safetensors", "weights-00000.safetensors"]


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    return runs.train(data, tmp_path_factory.mktemp("whole"), "checkpoint.every=1").out


@pytest.fixture
def expected(whole):
    return runs.curve(whole).tolist()


@pytest.fixture
def run(gate, data, bucket, new_machine):
    """Stopped after step 3, on a machine that is gone."""
    runs.train(data, bucket / "run", "checkpoint.every=1", "train.stop_after=3")
    new_machine()
    gate.open()
    return bucket / "run"


def _until(condition):
    deadline = time.monotonic() + 60
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


@pytest.mark.parametrize("background", [False, True])
def test_a_run_is_stored_as_in_a_folder(data, bucket, expected, tmp_path, background):
    out = bucket / "a [run]*"
    options = ("checkpoint.every=1", "checkpoint.keep=2", f"checkpoint.background={background}")
    assert runs.train(data, out, *options, "train.stop_after=3").out == str(out)
    kept = [f"checkpoints/step-0000000{step}/{name}" for step in (2, 3) for name in FILES]
    assert out.names() == [".has-saved", ".launch", *kept, "config.yaml", "metrics.jsonl"]
    assert not list(remote.cache_folder().rglob("*.safetensors"))
    copy = out.get(tmp_path / "copy")
    assert runs.curve(runs.train(data, copy, resume=True).out).tolist() == expected


def test_a_new_machine_needs_only_the_url(run, expected):
    assert main(["train", str(run), "train.stop_after=null", "--resume"]) == 0
    assert run.curve() == expected and run.steps() == [2, 3, 4]


def test_training_goes_on_during_an_upload_and_the_manifest_goes_last(gate, data, bucket):
    working, seen = remote.working_folder(remote.place(str(bucket))), []

    def hold(method, path):
        if method == "PUT" and "step-00000002/weights" in path:
            went_on = _until(lambda: (working / "metrics.jsonl").read_text().count("\n") == 4)
            seen.append((went_on, bucket.steps()))

    gate.rule = hold
    runs.train(data, bucket, "checkpoint.every=2")
    assert seen == [(True, [])] and bucket.steps() == [2, 4]


def test_a_failed_upload_is_retried(gate, data, bucket, expected, caplog):
    failures = [500, 502]
    gate.rule = lambda how, path: failures and how == "PUT" and "weights" in path and failures.pop()
    runs.train(data, bucket)
    assert caplog.text.count("Trying again") == 2
    assert bucket.curve() == expected and bucket.steps() == [4]


@pytest.mark.parametrize("same_machine", [True, False])
@pytest.mark.parametrize("file", ["weights", "manifest"])
def test_an_upload_that_keeps_failing_ends_the_run_and_loses_nothing(
    gate, data, bucket, expected, new_machine, caplog, file, same_machine
):
    caplog.set_level(logging.INFO, "fsdp_trainer")
    gate.refuse("PUT", f"step-00000003/{file}")
    with pytest.raises(UserError, match=f"(?s){file}.*cannot be written.*step 3 is kept in"):
        runs.train(data, bucket, "checkpoint.every=1", "checkpoint.keep=1")
    assert bucket.steps() == [2]
    gate.open()
    if not same_machine:
        new_machine()
    runs.train(data, bucket, "checkpoint.keep=1", resume=True)
    assert f"Resuming after step {3 if same_machine else 2}" in caplog.text
    assert bucket.curve() == expected
    assert (bucket / "checkpoints").names() == [f"step-00000004/{name}" for name in FILES]


def test_a_staged_checkpoint_is_not_uploaded_over_a_run_that_went_on_elsewhere(
    gate, data, bucket, new_machine, monkeypatch
):
    first = new_machine()
    gate.refuse("PUT", "step-00000004")
    with pytest.raises(UserError, match="step 4 is kept"):
        runs.train(data, bucket, "checkpoint.every=2")
    gate.open()
    new_machine()
    runs.train(data, bucket, "optim.lr=0.1", "train.stop_after=3", resume=True)
    went_on = bucket.curve()
    monkeypatch.setenv("FSDP_TRAINER_CACHE", str(first))
    runs.train(data, bucket, "optim.lr=0.1", "train.stop_after=3", resume=True)
    assert bucket.steps() == [2, 3] and bucket.curve() == went_on


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_an_outage_is_not_taken_for_damage(gate, data, run, method):
    before = run.contents()
    gate.refuse(method, "step-00000003/weights")
    with pytest.raises(UserError, match="step-00000003/weights.*cannot be"):
        runs.train(data, run, resume=True)
    assert run.contents() == before


@pytest.mark.parametrize("harm", ["flip", "delete"])
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(data, run, expected, harm, caplog):
    file = run / "checkpoints/step-00000003/optimizer-00000.safetensors"
    if harm == "flip":
        contents = bytearray(file.read())
        contents[-200] ^= 1
        file.write(bytes(contents))
    else:
        file.delete()
    runs.train(data, run, resume=True)
    assert str(file) in caplog.text
    assert run.curve() == expected and run.steps() == [1, 2, 4]
    assert "step-00000003/weights-00000.safetensors" in (run / "set-aside").names()


def test_a_run_that_lost_every_checkpoint_does_not_start_afresh(data, run):
    for name in (run / "checkpoints").names():
        (run / "checkpoints" / name).delete()
    with pytest.raises(UserError, match=f"{run}/checkpoints holds no whole checkpoint"):
        runs.train(data, run, resume=True)


def test_a_refused_start_changes_nothing(data, run):
    before = run.contents()
    with pytest.raises(UserError, match=f"{run} already holds a run"):
        runs.train(data, run)
    with pytest.raises(UserError, match="seed was 0"):
        runs.train(data, run, "seed=1", resume=True)
    assert run.contents() == before


def test_a_new_run_overwrites_and_deletes_nothing_that_it_finds(data, bucket):
    mine = ("config.yaml", "tokenizer/notes", "checkpoints/step-1/model.pt", "data/big")
    for name in mine:
        (bucket / name).write(name.encode())
    runs.train(data, bucket, "checkpoint.every=1", "checkpoint.keep=1")
    for name in mine:
        assert (
            bucket / (name if name in mine[2:] else f"set-aside/{name}")
        ).read() == name.encode()


@pytest.mark.parametrize("goes_on", [loop.train, lambda run: run.checkpoints.restore([2])])
def test_the_later_of_two_launches_has_the_run(data, run, expected, new_machine, goes_on):
    config = fsdp_trainer.load_recipe(runs.tiny(data), [f"out={run}", "optim.lr=1"])
    with pytest.raises(UserError, match="another launch has taken over"):  # noqa: SIM117
        with builder.training(config, True) as earlier:
            new_machine()
            runs.train(data, run, resume=True)
            later = run.contents()
            goes_on(earlier)
    assert run.contents() == later and run.curve() == expected


def test_metrics_are_uploaded_between_checkpoints(data, bucket, monkeypatch):
    monkeypatch.setattr(staging, "MIRROR_SECONDS", 0.05)
    with builder.training(fsdp_trainer.load_recipe(runs.tiny(data), [f"out={bucket}"])) as run:
        run.final_save = False
        loop.train(run)
        assert _until(lambda: "metrics.jsonl" in bucket.names() and len(bucket.records()) == 4)
    assert bucket.steps() == []


def test_the_last_evaluation_and_a_trace_reach_the_bucket(data, bucket):
    result = runs.train(data, bucket, "eval.every=100", "data.holdout=0.1", "log.profile_steps=1")
    assert [record["val_loss"] for record in bucket.records("eval")] == [result.val_loss]
    assert "trace-rank0.json" in bucket.names()


def test_a_resume_moves_a_run_between_a_bucket_and_a_disk(data, run, whole, expected, tmp_path):
    runs.train(data, tmp_path / "down", resume=f"{run}/checkpoints/step-00000002")
    assert runs.curve(tmp_path / "down").tolist() == expected
    runs.train(data, run / "up", resume=whole / "checkpoints/step-00000002")
    assert (run / "up").curve() == expected


@pytest.mark.parametrize("key", ["train.continue_from", "model.init_from"])
@pytest.mark.parametrize("part", ["", "/checkpoints/step-00000003"])
def test_a_new_run_starts_from_one_in_a_bucket(data, run, whole, tmp_path, key, part):
    runs.train(data, tmp_path / "a", f"{key}={run}{part}")
    runs.train(data, tmp_path / "b", f"{key}={whole}/checkpoints/step-00000003")
    np.testing.assert_array_equal(runs.curve(tmp_path / "a"), runs.curve(tmp_path / "b"))


def test_eval_export_and_report(gate, data, run, whole, bucket, tmp_path, new_machine):
    def loss(model):
        return builder.load(str(model), [f"data.val={data}", "eval.tokens=320"]).evaluate()

    local = whole / "checkpoints/step-00000003"
    assert loss(run) == loss(local)
    assert not [path for _, path in gate.requests if "optimizer-" in path]
    assert main(["export", str(run), "--out", str(bucket / "export")]) == 0
    assert [path for how, path in gate.requests if how == "PUT"][-1].endswith("/config.json")
    assert main(["export", str(local), "--out", str(tmp_path / "export")]) == 0
    files = {path.name: path.read_bytes() for path in (tmp_path / "export").iterdir()}
    assert (bucket / "export").contents() == files
    assert main(["export", str(run), "--out", str(bucket / "export")]) == 2
    new_machine()
    assert loss(bucket / "export") == loss(tmp_path / "export")
    assert main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert str(run) in page and f"{run.curve()[-1][0]:.4f}" in page


@pytest.mark.parametrize("key", ["model.path", "model.init_from"])
def test_a_pretrained_model_in_a_bucket_leaves_no_local_path_in_the_run(
    data, bucket, tmp_path, new_machine, key
):
    def train(out, model, *overrides, resume=False):
        recipe = runs.tiny(tmp_path / "text.txt") | {"model": {"kind": "hf"}}
        fsdp_trainer.train(recipe, [f"out={out}", f"{key}={model}", *overrides], resume=resume)

    pretrained.save(tmp_path / "base")
    (tmp_path / "text.txt").write_text(" ".join(f"w{n * n % 50}" for n in range(2000)))
    base, out, first = (bucket / "base").put(tmp_path / "base"), bucket / "run", new_machine()
    train(out, base, "train.stop_after=2")
    assert not any(str(first).encode() in contents for contents in out.contents().values())
    new_machine()
    train(out, base, resume=True)
    train(tmp_path / "whole", tmp_path / "base")
    assert out.curve() == runs.curve(tmp_path / "whole").tolist()

    for name in base.names():
        (base / name).delete()
    second = new_machine()
    for source, name in ((out, "a"), (tmp_path / "whole", "b")):
        builder.export(str(source), tmp_path / name)
    a, b = ({p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b
    if key == "model.init_from":
        train(bucket / "next", out)
        assert str(second).encode() not in (bucket / "next/config.yaml").read()
        assert f"tokenizer: {out}/checkpoints/".encode() in (bucket / "next/config.yaml").read()


def test_adapters_in_a_bucket_outlive_their_base_and_a_copy_brings_its_tokenizer(
    gate, data, bucket, tmp_path, new_machine
):
    pretrained.words().save_pretrained(tmp_path / "words")
    base = bucket / "base"
    runs.train(data, base, f"data.tokenizer={tmp_path / 'words'}")
    lora = (f"model.init_from={base}", "adapter.kind=lora", "checkpoint.every=1")
    whole = runs.train(data, tmp_path / "whole", *lora).out
    runs.train(data, bucket / "run", *lora, "train.stop_after=2")
    for name in base.names():
        (base / name).delete()
    new_machine()
    runs.train(data, bucket / "run", *lora, "checkpoint.keep=1", resume=True)
    assert (bucket / "run").curve() == runs.curve(whole).tolist()
    assert {name.split("/")[0] for name in (bucket / "run/checkpoints").names()} == {
        "step-00000004"
    }
    new_machine()
    copy = (bucket / "run/checkpoints/step-00000004").get(tmp_path / "copy")
    assert fsdp_trainer.load(copy)[1]("w20").input_ids == [20]


def test_pruning_spares_the_best_checkpoint(gate, bucket, tmp_path, new_machine):
    data = runs.write_tokens(tmp_path / "short.npy", 170)
    val = f"data.val={runs.write_tokens(tmp_path / 'other.npy', 300, seed=1)}"
    often = (val, "eval.every=3", "checkpoint.every=3", "checkpoint.keep=1", "optim.lr=0.03")
    for stop in (24, "null"):
        runs.train(data, bucket, *often, "train.steps=30", f"train.stop_after={stop}", resume=True)
        new_machine()
    best = min(bucket.records("eval"), key=lambda row: row["val_loss"])["step"]
    assert best < 24 and bucket.steps() == [best, 30]
    assert best_checkpoint(str(bucket)) == f"{bucket}/checkpoints/step-{best:08d}"


def test_a_file_of_several_parts_arrives_whole(gate, bucket, tmp_path):
    (tmp_path / "big").write_bytes(contents := os.urandom(1 << 20) * 101)
    url = remote.place(str(bucket / "big"))
    remote.upload(tmp_path / "big", url)
    assert sum("partNumber" in path for _, path in gate.requests) > 1
    assert remote.local(url).read_bytes() == contents
    remote.copy(url, url.parent / "copy")
    assert (bucket / "copy").read() == contents


def test_a_rollback_in_a_bucket_gives_the_run_whose_data_lacks_that_stretch(bucket, tmp_path):
    poisoned = divergence.write(tmp_path / "poisoned.npy", poisoned=range(14, 17))
    cut = divergence.write(tmp_path / "cut.npy", without=range(11, 17))
    divergence.train(poisoned, bucket, *divergence.ROLLING)
    divergence.train(cut, tmp_path / "cut", *divergence.ROLLING)
    assert bucket.curve() == runs.curve(tmp_path / "cut").tolist()
    assert "set-aside/step-00000012/manifest.json" in bucket.names()


def test_credentials_reach_nothing_that_is_stored_or_printed(data, bucket, tmp_path, capfd):
    (tmp_path / "tiny.yaml").write_text(json.dumps(runs.tiny((bucket / "a.npy").put(data))))
    train = ["train", str(tmp_path / "tiny.yaml")]
    assert main([*train, f"out={bucket}/run", "log.wandb=project"]) == 0
    signed = str(bucket).replace("s3://", "s3://{}:{}@".format(*server.TRAINER))
    for words in (
        [*train, f"out={signed}"],
        [*train, f"data.train={signed}"],
        [*train, "--resume", signed],
        ["eval", signed],
        ["report", signed],
        ["export", f"{bucket}/run", "--out", signed],
    ):
        assert main(words) == 2
    said = "".join(capfd.readouterr())
    assert len(re.findall("holds? (a )?credential", said)) == 6
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    for contents in (said.encode(), *files, *bucket.contents().values()):
        assert not any(secret.encode() in contents for secret in server.TRAINER)


@pytest.mark.parametrize("keys", [server.READER, (server.TRAINER[0], "wrong")])
def test_keys_that_cannot_write_are_refused_before_any_step(
    gate, sign_in, data, bucket, keys, caplog, capfd
):
    sign_in(gate.server_port, keys)
    with pytest.raises(UserError, match=f"(?s){bucket}.*AWS credentials"):
        runs.train(data, bucket)
    assert "Trying again" not in caplog.text and "step 1" not in capfd.readouterr().out


def test_what_cannot_be_read_or_written_is_refused(data, bucket, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train = runs.command(data, tmp_path / "run")
    for words, said in [
        ([*train, "out=memory://run"], "memory:// cannot be written to"),
        ([*train, "out=s3://"], "s3://BUCKET/KEY"),
        ([*train, f"out={bucket}/../../../x"], "no `..`"),
        ([*train, "out=s3://absent/run"], "s3://absent/run"),
        ([*train, "--resume", f"{bucket}/none"], "no run folder or checkpoint"),
        (["eval", f"{bucket}/none"], "does not exist"),
        (["report", f"{bucket}/none"], "does not exist"),
        (["report", ".", "--out", f"{bucket}/a.html"], "must be a local path"),
        (["prepare", "pydoc", "--tokenizer=bytes", f"--out={bucket}"], "must be a local path"),
    ]:
        assert main(words) == 2 and said in capsys.readouterr().err, words
    assert not list(tmp_path.glob("*:")) and bucket.names() == []
