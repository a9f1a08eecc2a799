"""Runs that diverge: how they end, what they keep, and how they roll back."""

import json
import math
import os
import re
import signal
import subprocess
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.cli.main import main
from fsdp_trainer.storage.checkpoint.format import Checkpoint
from fsdp_trainer.training import builder, loop
from tests import runs
from tests.ranks import free_port, run_ranks

STEP = 80
"""Tokens in a step of `runs.tiny`."""
POISON = runs.VOCABULARY - 1
IN_ORDER = ("data.shuffle=false", "train.steps=24", "checkpoint.every=4")
ROLLING = (*IN_ORDER, "train.max_skipped=3", "train.rollbacks=2", "model.dropout=0.1")
BLOWING_UP = ("optim.name=sgd", "optim.clip=0", "optim.weight_decay=0", "optim.warmup=0")


def write(path, poisoned=(), without=()):
    """Steps' worth of tokens. Each step begins with the same one, so steps can be cut out."""
    steps = np.random.default_rng(0).integers(0, 8, (60, STEP))
    steps[:, 0] = 0
    for step in poisoned:
        steps[step - 1, 1::2] = POISON
    np.save(path, np.delete(steps, [step - 1 for step in without], 0).ravel().astype(np.uint16))
    return str(path)


def train(data, out, *overrides, resume=False, prepare=lambda run: None):
    """With a model whose loss is NaN for the token POISON."""
    config = load_recipe(runs.tiny(data), [f"out={out}", *overrides])
    with builder.training(config, resume) as run:

        def spoil(module, args, output):
            bad = (args[0].inputs == POISON).any()
            return output._replace(loss=output.loss * torch.where(bad, math.nan, 1.0))

        run.backend.model.register_forward_hook(spoil, prepend=True)
        prepare(run)
        return loop.train(run)


def failure(*args, **options):
    with pytest.raises(UserError) as caught:
        train(*args, **options)
    return str(caught.value)


def rates_from(first, rate):
    """The learning rate jumps at that step."""

    def prepare(run):
        stage = run.schedule.plan

        def changed(step):
            made = stage(step)
            rates = {"rates": (rate,) * len(made.rates)} if step >= first else {}
            return type(made)(**vars(made) | rates)

        object.__setattr__(run.schedule, "plan", changed)

    return prepare


def test_a_run_whose_steps_were_nearly_all_skipped_fails(tmp_path, capsys):
    small = ["model.d_model=32", "model.n_layers=1", "model.n_heads=2", "data.seq_len=32"]
    wild = ["train.global_batch=4", "train.steps=20", "optim.lr=1e3", "precision=fp16"]
    assert main(["train", runs.SMALL_GPT, *small, *wild, f"out={tmp_path}"]) == 2
    message = capsys.readouterr().err
    assert "diverged at step 2: " in message and "learning rate" in message
    assert "No checkpoint had been written" in message and "Finished" not in message
    assert runs.saved_steps(tmp_path) == []
    assert runs.records(tmp_path, "diverged")[0]["onset"] == 2


@pytest.mark.parametrize("every", [1, 7, 0])
def test_bad_data_is_named_as_the_cause_whenever_losses_are_read(tmp_path, every):
    data = write(tmp_path / "ids.npy", poisoned=range(10, 60))
    message = failure(data, tmp_path, *IN_ORDER, "train.max_skipped=3", f"log.every={every}")
    assert "diverged at step 10: 3 steps in a row" in message and "cause is the data" in message
    assert f"last good checkpoint is {tmp_path}/checkpoints/step-00000008" in message
    assert runs.saved_steps(tmp_path) == ["step-00000004", "step-00000008"]


@pytest.mark.parametrize("rate", [1e3, 1e30], ids=["finite", "not finite"])
@pytest.mark.parametrize("steps", [6, 12], ids=["in the last step", "earlier"])
def test_an_update_that_ruins_the_weights_never_replaces_the_good_checkpoint(tmp_path, steps, rate):
    """Step 6 itself has a normal loss and gradient."""
    saving = (f"train.steps={steps}", "checkpoint.every=1", "checkpoint.keep=1")
    data = write(tmp_path / "ids.npy")
    message = failure(data, tmp_path, *saving, *BLOWING_UP, prepare=rates_from(6, rate))
    assert re.search("diverged at step [67]:", message) and "learning rate" in message
    assert runs.saved_steps(tmp_path) == ["step-00000005"]
    assert train(data, tmp_path, *saving, *BLOWING_UP, resume=True).loss < math.log(POISON)


def test_a_skipped_last_step_is_no_divergence(tmp_path, caplog):
    caplog.set_level("INFO")
    train(write(tmp_path / "ids.npy", poisoned=[24]), tmp_path, *IN_ORDER)
    assert "Finished all 24 steps, 1 of them skipped." in caplog.text
    assert runs.saved_steps(tmp_path)[-1] == "step-00000024"


def test_a_run_of_mostly_skipped_steps_fails_again_when_it_is_resumed(tmp_path):
    data = write(tmp_path / "ids.npy", poisoned=range(2, 24))
    for _ in range(2):
        assert "22 of 23 steps" in failure(data, tmp_path, *IN_ORDER, resume=True)


@pytest.mark.parametrize("by", ["callback", "signal"])
def test_a_stop_after_a_ruinous_update_keeps_the_good_checkpoint(tmp_path, by):
    data, saving = write(tmp_path / "ids.npy"), (*BLOWING_UP, "checkpoint.keep=1")
    runs.train(data, tmp_path, *saving, "train.stop_after=1")

    def stop(record):
        return "stop" if by == "callback" else os.kill(os.getpid(), signal.SIGUSR1)

    with pytest.raises(UserError, match="diverged") if by == "callback" else nullcontext():
        runs.train(data, tmp_path, *saving, "optim.lr=1e3", resume=True, callbacks=[stop])
    assert runs.saved_steps(tmp_path)[0] == "step-00000001"


def test_a_high_loss_that_is_higher_without_dropout_is_no_divergence(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.dropout = nn.Embedding(runs.VOCABULARY, 128), nn.Dropout(0.1)

        def forward(self, ids):
            hidden = nn.functional.layer_norm(self.dropout(self.embedding(ids)), [128])
            return hidden @ self.embedding.weight.T

    torch.manual_seed(0)
    result = runs.train(write(tmp_path / "ids.npy"), tmp_path, "optim.lr=1e-4", model=Tied())
    assert result.loss > 50 and runs.saved_steps(tmp_path) == ["step-00000004"]


@pytest.mark.parametrize("paused", [False, True])
def test_harder_data_is_no_divergence_while_the_weights_are_sound(tmp_path, caplog, paused):
    tokens = np.load(write(tmp_path / "ids.npy"))
    tokens[15 * STEP :] += 50
    np.save(tmp_path / "ids.npy", tokens)
    spikes = ("train.spike_size=1", "train.spike_steps=3", "optim.lr=0.03")
    run, frozen = (tmp_path / "ids.npy", tmp_path, *IN_ORDER, *spikes), rates_from(16, 0.0)
    if paused:
        train(*run, "train.stop_after=17", prepare=frozen)
    result = train(*run, resume=True, prepare=frozen)
    assert result.step == 24 and "From step 16," in caplog.text and "harder" in caplog.text


def test_a_validation_loss_that_is_not_finite_fails_the_run_but_keeps_it(tmp_path):
    val = write(tmp_path / "val.npy", poisoned=[1])
    message = failure(write(tmp_path / "ids.npy"), tmp_path, f"data.val={val}", "eval.every=2")
    assert "validation loss at step 4 is not finite" in message
    assert runs.saved_steps(tmp_path) == ["step-00000004"]


def _roll_back(folder, layouts):
    for name, layout in layouts.items():
        train(folder / "poisoned.npy", folder / f"rolled-{name}", *ROLLING, *layout)
        train(folder / "cut.npy", folder / f"cut-{name}", *ROLLING, *layout)


def assert_same_end(one, other):
    np.testing.assert_array_equal(runs.curve(one), runs.curve(other))
    ends = [Checkpoint.open(run / "checkpoints/step-00000024") for run in (one, other)]
    assert ends[0].manifest["files"] == ends[1].manifest["files"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Steps 14 to 16 are poisoned, so a rollback skips the three before them too."""
    folder = tmp_path_factory.mktemp("rollback")
    write(folder / "poisoned.npy", poisoned=range(14, 17))
    write(folder / "cut.npy", without=range(11, 17))
    _roll_back(folder, {"one": [], "lora": ["adapter.kind=lora", "adapter.rank=2"]})
    return folder


@pytest.mark.parametrize("name", ["one", "lora"])
def test_a_rollback_gives_the_run_whose_data_lacks_that_stretch(folder, name):
    assert_same_end(folder / f"rolled-{name}", folder / f"cut-{name}")
    (record,) = runs.records(folder / f"rolled-{name}", "rollback")
    assert [record[key] for key in ("onset", "restored", "skip_at", "batches")] == [14, 8, 11, 6]
    assert [dropped["step"] for dropped in record["dropped"]] == list(range(9, 17))
    assert (folder / f"rolled-{name}/set-aside/step-00000012").is_dir()


@pytest.mark.slow
def test_every_backend_rolls_back_exactly_on_two_ranks(folder):
    layouts = {name: [f"backend.name={name}"] for name in runs.BACKENDS}
    layouts["background"] = ["backend.name=fsdp2", "checkpoint.background=true"]
    layouts["offload"] = ["backend.name=zero3", "backend.offload=all", "backend.cpu_adam=false"]
    layouts["fp16"] = ["backend.name=zero2", "precision=fp16"]
    run_ranks(_roll_back, 2, folder, layouts)
    for name in layouts:
        assert len(runs.records(folder / f"rolled-{name}", "rollback")) == 1
        assert_same_end(folder / f"rolled-{name}", folder / f"cut-{name}")


@pytest.mark.parametrize("killed_in", [9, 10, 13], ids="step {}".format)
def test_a_resume_after_a_rollback_is_exact(folder, tmp_path, killed_in):
    """Step 9 comes before the first checkpoint that knows of the rollback."""

    def prepare(run):
        def begin_step(stage):
            if run.progress.rollbacks and stage.step == killed_in:
                raise KeyboardInterrupt

        run.backend.model.begin_step = begin_step

    with pytest.raises(KeyboardInterrupt):
        train(folder / "poisoned.npy", tmp_path, *ROLLING, prepare=prepare)
    train(folder / "poisoned.npy", tmp_path, *ROLLING, resume=True)
    assert_same_end(tmp_path, folder / "cut-one")
    assert len(runs.records(tmp_path, "rollback")) == 1


def test_a_pause_among_skipped_steps_keeps_their_count(folder, tmp_path):
    train(folder / "poisoned.npy", tmp_path, *ROLLING, "train.stop_after=15")
    train(folder / "poisoned.npy", tmp_path, *ROLLING, resume=True)
    assert_same_end(tmp_path, folder / "cut-one")


def test_a_damaged_checkpoint_is_passed_over(folder, tmp_path):
    train(folder / "poisoned.npy", tmp_path, *ROLLING, "train.stop_after=12")
    (tmp_path / "checkpoints/step-00000008/manifest.json").write_text("{")
    train(folder / "poisoned.npy", tmp_path, *ROLLING, resume=True)
    assert runs.records(tmp_path, "rollback")[0]["restored"] == 4
    assert_same_end(tmp_path, folder / "cut-one")


def test_rollbacks_skip_more_each_time_and_run_out(tmp_path):
    data = write(tmp_path / "ids.npy", poisoned=range(14, 60))
    assert "rolled back 2 time(s)" in failure(data, tmp_path, *ROLLING)
    assert [record["reach"] for record in runs.records(tmp_path, "rollback")] == [3, 6]
    steps = [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").open()]
    assert steps == sorted(steps)


def test_a_users_module_gets_no_weights_from_a_diverged_run(tmp_path):
    model = nn.Sequential(nn.Embedding(runs.VOCABULARY, 8), nn.Linear(8, runs.VOCABULARY))
    before = model[0].weight.clone()
    with pytest.raises(UserError, match="diverged"):
        runs.train(write(tmp_path / "ids.npy"), tmp_path, "optim.lr=1e4", model=model)
    assert torch.equal(model[0].weight, before)


@pytest.mark.slow
def test_under_a_launcher_divergence_is_one_message(tmp_path):
    launcher = [*runs.PROGRAM[:2], "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "fsdp_trainer"]
    command = runs.command(write(tmp_path / "ids.npy"), tmp_path / "run", "optim.lr=1e4")
    done = subprocess.run([*launcher, *command], capture_output=True, text=True, timeout=300)
    assert done.returncode and done.stderr.count("error: The run diverged") == 1
