"""Signals, kills and failures, on real processes."""

import contextlib
import multiprocessing
import os
import random
import signal
import sys
import time

import numpy as np
import psutil
import pytest
import torch

from fsdp_trainer import UserError
from fsdp_trainer.storage.checkpoint import folder
from tests import runs
from tests.grids import grid
from tests.launch.test_clusters import started as forked
from tests.ranks import free_port
from tests.runs import steps_logged, until

ENDLESS = ("train.steps=100000", "optim.schedule=constant", "compile=false")
FORKS = multiprocessing.get_context("forkserver")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.write_tokens(tmp_path_factory.mktemp("data") / "tokens.npy")


def _resume(data, out, *overrides):
    runs.train(data, out, *overrides, resume=True)


def _matches_an_uninterrupted_run(data, out, tolerance):
    stopped = len(runs.records(out))
    assert runs.saved_steps(out)[-1] == f"step-{stopped:08d}"
    more = (*ENDLESS, f"train.stop_after={stopped + 2}")
    _resume(data, out, *more)
    whole = runs.train(data, out.with_name("whole"), *more).out
    np.testing.assert_allclose(runs.curve(out), runs.curve(whole), tolerance)


@pytest.mark.parametrize("background", grid([False, True], [True]))
def test_twenty_kills_change_no_loss(data, tmp_path, background):
    out, chance, in_a_save = tmp_path / "run", random.Random(0), 0
    options = (*ENDLESS, "checkpoint.every=1", "checkpoint.keep=1", "model.dropout=0.1")
    options += (f"checkpoint.background={background}",)
    for attempt in range(20):
        lines = steps_logged(out)
        process = FORKS.Process(target=_resume, args=(data, out, *options))
        process.start()
        try:
            if attempt % 4:  # The others die while starting.
                until(lambda: steps_logged(out) > lines or not process.is_alive())  # noqa: B023
            if attempt % 4 == 1:
                until(lambda: any((out / "checkpoints").glob(".unfinished-*")))
            else:
                time.sleep(chance.uniform(0, 0.15))
        finally:
            process.kill()
            process.join()
        assert process.exitcode == -signal.SIGKILL
        in_a_save += any((out / "checkpoints").glob(".unfinished-*"))
    assert in_a_save
    end = f"train.stop_after={steps_logged(out) + 3}"
    _resume(data, out, *options, end)
    whole = runs.train(data, tmp_path / "whole", *options, end, "checkpoint.every=0").out
    np.testing.assert_array_equal(runs.curve(out), runs.curve(whole))
    assert len(runs.saved_steps(out)) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_the_last_whole_step(data, tmp_path, number, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_PATIENCE_SECONDS", 0)
    out = tmp_path / "run"
    process = FORKS.Process(target=_resume, args=(data, out, *ENDLESS))
    process.start()
    try:
        until(lambda: steps_logged(out) >= 2)
        with pytest.raises(UserError, match="another run is using"):
            _resume(data, out, *ENDLESS)
        os.kill(process.pid, number)
        process.join(120)
    finally:
        process.kill()
    assert process.exitcode == 0
    _matches_an_uninterrupted_run(data, out, 0)


@contextlib.contextmanager
def _launched(launcher, words, log):
    port = f"--master_port={free_port()}"
    start = {
        "torchrun": ["torch.distributed.run", "--nproc-per-node=2", port, "-m"],
        "deepspeed": ["deepspeed.launcher.runner", "--num_gpus=2", port, "--module"],
    }[launcher]
    with log.open("w") as file:
        process = psutil.Popen(
            [sys.executable, "-m", *start, "fsdp_trainer", *words], stdout=file, stderr=file
        )
    started = []

    def ranks():
        started.extend(process.children(recursive=True))
        found = {int(p.environ()["RANK"]): p for p in started if "RANK" in p.environ()}
        return [found[0], found[1]]

    try:
        yield process, ranks
    finally:
        with contextlib.suppress(psutil.Error):
            started.extend(process.children(recursive=True))
        for each in (process, *started):
            with contextlib.suppress(psutil.Error):
                each.kill()


def _gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("launcher", "backend", "victim", "number"),
    [
        pytest.param("torchrun", "zero3", "rank 1", signal.SIGUSR1, marks=pytest.mark.slow),
        pytest.param("torchrun", "fsdp2", "launcher", signal.SIGKILL, marks=pytest.mark.slow),
        ("deepspeed", "ddp", "launcher", signal.SIGTERM),
    ],
)
def test_all_ranks_stop_and_save_together(data, tmp_path, launcher, backend, victim, number):
    out, log = tmp_path / "run", tmp_path / "log"
    words = runs.command(data, out, *ENDLESS, f"backend.name={backend}")
    with _launched(launcher, words, log) as (process, find_ranks):
        until(lambda: steps_logged(out) >= 2 or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        ranks = find_ranks()
        (process if victim == "launcher" else ranks[1]).send_signal(number)
        until(lambda: all(map(_gone, ranks)))
        assert victim == "launcher" or process.wait(60) == 0
    assert "Stopped on request" in log.read_text()
    _matches_an_uninterrupted_run(data, out, 1e-4)


class _FailsOnRank1(torch.nn.Embedding):
    def forward(self, ids):
        if torch.is_grad_enabled():
            if os.environ["RANK"] == "1":
                raise ValueError("the real cause")
            time.sleep(3600)
        return super().forward(ids)


def _fail_on_rank_1(data, out):
    runs.train(data, out, model=_FailsOnRank1(runs.VOCABULARY, runs.VOCABULARY))


def test_an_error_on_one_rank_ends_a_stuck_one_with_no_launcher_to_help(data, tmp_path):
    shared = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2"}
    envs = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    work = (_fail_on_rank_1, data, tmp_path / "run")
    with forked(tmp_path, *((env, *work) for env in envs)) as result:
        statuses, said = zip(result(0), result(1), strict=True)
    assert statuses == (1, 1)
    assert "error on rank 1" in said[1] and said[1].rstrip().endswith("the real cause")
    assert "Traceback" not in said[0]
