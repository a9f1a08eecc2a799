import json
import math
import subprocess

import numpy as np
import pytest
import torch

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.cli.main import main
from fsdp_trainer.training import builder, loop
from tests import runs


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.write_tokens(tmp_path_factory.mktemp("data") / "tokens.npy")


def test_evaluating_and_sampling_leave_training_alone(data, tmp_path):
    val = runs.write_tokens(tmp_path / "val.npy", 200, seed=1)
    model = ("model.dropout=0.3", "model.vocab_size=256", "data.tokenizer=bytes")
    runs.train(data, tmp_path / "plain", *model)
    evaluated = (f"data.val={val}", "eval.every=1", "eval.prompt=a", "eval.sample_tokens=3")
    runs.train(data, tmp_path / "evaluated", *model, *evaluated)
    assert [record["step"] for record in runs.records(tmp_path / "evaluated", "eval")] == [
        1,
        2,
        3,
        4,
    ]
    np.testing.assert_array_equal(
        runs.curve(tmp_path / "evaluated"), runs.curve(tmp_path / "plain")
    )


def test_records_hold_the_fixed_keys_at_the_first_every_nth_and_last_step(data, tmp_path):
    runs.train(data, tmp_path, "train.tokens=550", "log.every=3")
    steps = runs.records(tmp_path)
    assert [(r["step"], r["tokens"]) for r in steps] == [(1, 80), (3, 240), (6, 480), (7, 560)]
    for key in ("loss", "grad_norm", "lr", "tok_per_s", "mfu", "peak_mem_bytes"):
        assert all(record[key] > 0 for record in steps)


def test_no_value_is_read_from_a_parameters_device_between_log_points(data, tmp_path):
    """A read shows in a profile as `_local_scalar_dense`. Counting targets is on the host."""
    reads = []
    for steps in (2, 5):
        config = load_recipe(runs.tiny(data), [f"train.steps={steps}", "log.every=100"])
        config = config.changed({"out": str(tmp_path / str(steps)), "model.n_layers": 1})
        with builder.training(config) as run, torch.profiler.profile() as profile:
            loop.train(run)
        reads.append(sum(e.name == "aten::item" and _is_ours(e) for e in profile.events()))
    assert reads[1] - reads[0] == 3


def _is_ours(event):
    """Not a CPU kernel reading its own argument."""
    parent = event.cpu_parent
    return (
        parent is None or parent.name == "aten::is_nonzero" or not parent.name.startswith("aten::")
    )


def test_data_that_runs_out_ends_the_run_with_a_checkpoint(tmp_path, caplog, monkeypatch):
    # As for a source that is too large to be counted at the start.
    monkeypatch.setattr("fsdp_trainer.data.ending.Ending.require", lambda *_: None)
    caplog.set_level("INFO")
    short = runs.write_tokens(tmp_path / "short.npy", 2 * 80 + 20)
    assert runs.train(short, tmp_path / "run", "data.repeat=false").step == 2
    assert "The data ran out after step 2 of 4" in caplog.text
    assert runs.saved_steps(tmp_path / "run") == ["step-00000002"]


def test_a_bad_token_names_its_file_and_loses_no_step(data, tmp_path, monkeypatch):
    monkeypatch.setattr("fsdp_trainer.data.tokens._CHECKED_AT_START", 80)
    tokens = np.load(data)
    tokens[3 * 80 + 5] = 999
    np.save(tmp_path / "bad.npy", tokens)
    with pytest.raises(UserError, match="bad.npy"):
        runs.train(tmp_path / "bad.npy", tmp_path / "run", "data.shuffle=false")
    assert runs.saved_steps(tmp_path / "run") == ["step-00000003"]


def test_settings_that_the_run_does_not_use_are_named(data, tmp_path, caplog):
    runs.train(data, tmp_path, "train.steps=1", "optim.momentum=0.5", "adapter.rank=4")
    assert "optim.momentum: no effect, since optim.name=adamw" in caplog.text
    assert "adapter.rank: no effect, since adapter.kind=none" in caplog.text
    assert caplog.text.count("no effect") == 2


def test_many_skips_in_a_row_stop_the_run_and_keep_the_last_good_checkpoint(data, tmp_path):
    options = ["train.steps=20", "train.max_skipped=3", "checkpoint.every=1", "checkpoint.keep=1"]
    with builder.training(load_recipe(runs.tiny(data), [f"out={tmp_path}", *options])) as run:
        run.backend.model.lm_head.register_forward_hook(
            lambda head, _, loss: (
                loss * (math.nan if head.training and run.progress.step > 1 else 1)
            )
        )
        with pytest.raises(UserError, match="3 steps in a row"):
            loop.train(run)
    assert [record["skipped"] for record in runs.records(tmp_path)] == [0, 0, 1, 2, 3]
    assert runs.saved_steps(tmp_path) == ["step-00000002"]


def test_the_profiler_writes_a_trace_of_whole_steps(data, tmp_path):
    runs.train(data, tmp_path, "log.profile_steps=2", "train.steps=5")
    events = json.loads((tmp_path / "trace-rank0.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("ProfilerStep") for event in events) == 2
    assert any(event["name"] == "aten::mm" for event in events)


@pytest.mark.slow
def test_the_demo_learns_english_and_its_run_serves_every_command(tmp_path, capsys):
    out = tmp_path / "demo"
    done = subprocess.run(
        [*runs.PROGRAM, "train", "demo", f"out={out}"], capture_output=True, text=True, check=True
    )
    loss = runs.records(out, "eval")[-1]["val_loss"]
    assert loss < 1.8
    assert f"validation loss {loss:.4f}" in done.stdout and "sample:\nThe " in done.stdout
    assert_serves_every_command(out, tmp_path, capsys)


def test_a_short_demo_serves_every_command(tmp_path, capsys):
    short = ["train.steps=30", "data.seq_len=32", "eval.sample_tokens=4"]
    assert main(["train", "demo", f"out={tmp_path / 'demo'}", *short]) == 0
    assert_serves_every_command(tmp_path / "demo", tmp_path, capsys)


def assert_serves_every_command(out, tmp_path, capsys):
    loss = runs.records(out, "eval")[-1]["val_loss"]
    assert main(["eval", str(out), "--json"]) == 0
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["loss"] == pytest.approx(loss, 1e-3)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))

    from transformers import AutoModelForCausalLM, AutoTokenizer

    assert main(["export", str(out), "--out", str(tmp_path / "hf")]) == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    ids = AutoModelForCausalLM.from_pretrained(tmp_path / "hf").generate(
        tokenizer("The ", return_tensors="pt").input_ids, max_new_tokens=20, do_sample=False
    )
    for model in (out, tmp_path / "hf"):
        capsys.readouterr()
        greedy = ["--prompt", "The ", "--tokens", "20", "--temperature", "0", "precision=fp32"]
        assert main(["sample", str(model), *greedy]) == 0
        assert capsys.readouterr().out == tokenizer.decode(ids[0]) + "\n"
