"""Tasks of srun and mpirun, hang-ups, ranks that hang and elastic torchrun, as real processes."""

import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
import torch

from fsdp_trainer.cli.main import main
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.distributed import hangs, tasks
from fsdp_trainer.distributed.world import connect
from tests import runs
from tests.launch.test_launchers import LAUNCH, ROOT
from tests.launch.test_tasks import open_mpi
from tests.ranks import free_port
from tests.runs import steps_logged, until

# SGD shows a wrongly scaled gradient.
SGD = ("optim.name=sgd", "optim.lr=0.1", "optim.schedule=constant", "compile=false")
# These take as many steps as the machine allows. At a higher rate, rounding errors would grow.
ENDLESS = (*SGD, "optim.lr=0.003", "train.steps=1000000")
FORKS = multiprocessing.get_context("forkserver")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.write_tokens(tmp_path_factory.mktemp("data") / "tokens.npy")


def assert_as_one_process(data, out, *overrides):
    steps = len(runs.records(out))
    assert runs.saved_steps(out)[-1] == f"step-{steps:08d}"
    alone = runs.train(data, out.with_name("alone"), *overrides, f"train.stop_after={steps}").out
    np.testing.assert_allclose(runs.curve(out), runs.curve(alone), 1e-3)


def _process(log, env, function, args):
    os.environ.update(env)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(function(*args))


@contextmanager
def started(folder, *each):
    """A process for each (environment, function, *args), with a `result()`: status and output."""
    port, processes = {"MASTER_PORT": str(free_port())}, []

    def result(number):
        processes[number].join(300)
        return processes[number].exitcode, (folder / f"{number}.log").read_text()

    try:
        for number, (env, function, *args) in enumerate(each):
            where = (folder / f"{number}.log", port | env)
            processes.append(FORKS.Process(target=_process, args=(*where, function, args)))
            processes[-1].start()
        yield result
    finally:
        for process in processes:
            process.kill()


def of_srun(rank):
    step = {"NUM_TASKS": 2, "TASKS_PER_NODE": "1(x2)", "NODELIST": "127.0.0.[1-2]", "ID": 0}
    task = {"JOB_ID": 7, "PROCID": rank, "LOCALID": 0, "NODEID": rank}
    task |= {f"STEP_{name}": value for name, value in step.items()}
    return {f"SLURM_{name}": str(value) for name, value in task.items()}


def of_mpirun(rank):
    return open_mpi(rank, 2, rank, 2)


def test_tasks_of_srun_train_as_one_run(data, tmp_path):
    words = runs.command(data, tmp_path / "run", *SGD)
    with started(tmp_path, *((of_srun(rank), main, words) for rank in (0, 1))) as result:
        (status, said), (other_status, _) = result(0), result(1)
    assert (status, other_status) == (0, 0), said
    assert "on 2 x cpu" in said
    assert_as_one_process(data, tmp_path / "run", *SGD)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI or MPICH")
def test_tasks_of_a_real_mpirun_train_as_one_run_and_stop_together(data, tmp_path):
    out, log = tmp_path / "run", tmp_path / "log"
    command = ["mpirun", "-n", "2", *runs.PROGRAM, *runs.command(data, out, *ENDLESS)]
    # For Open MPI: in a container, on a small machine, and on loopback.
    env = dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1")
    env |= {"OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_oob_tcp_if_include": "lo"}
    with launched(command, log, env) as mpirun:
        until(lambda: steps_logged(out) >= 3 or mpirun.poll() is not None)
        assert mpirun.poll() is None, log.read_text()
        mpirun.send_signal(signal.SIGUSR1)
        assert mpirun.wait(120) == 0, log.read_text()
    assert "on 2 x cpu" in log.read_text()
    assert_as_one_process(data, out, *ENDLESS)


def test_tasks_of_mpirun_do_not_silently_train_alone(data, tmp_path):
    """The other task never comes."""
    env = {"MASTER_ADDR": "127.0.0.1", **of_mpirun(0)}
    del env["OMPI_COMM_WORLD_LOCAL_SIZE"]
    words = runs.command(data, tmp_path / "run", "train.hang_minutes=0.01")
    with started(tmp_path, (env, main, words)) as result:
        status, said = result(0)
    assert status == 2 and "Of 2 ranks, rank 1 did not join" in said, said
    assert "Traceback" not in said and not (tmp_path / "run").exists()


def test_tasks_with_different_settings_are_refused(data, tmp_path):
    sweep = [runs.command(data, tmp_path / f"run{n}", f"seed={n}") for n in (0, 1)]
    with started(tmp_path, *((of_mpirun(n), main, sweep[n]) for n in (0, 1))) as result:
        statuses, said = zip(result(0), result(1), strict=True)
    assert statuses == (2, 2) and "".join(said).count("set WORLD_SIZE=1") == 1, said


def _threads_when_pinned(cores):
    os.environ.pop("OMP_NUM_THREADS")
    os.sched_setaffinity(0, cores)
    tasks.adopt()
    connect(load_recipe({})).any(False)
    print(f"threads={torch.get_num_threads()}", flush=True)


def test_a_pinned_rank_takes_its_own_cores(tmp_path):
    """Two nodes of two ranks and one: the pair shares the cores that the third has to itself."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    envs = [
        open_mpi(rank, 3, rank % 2, 2) | {"GROUP_RANK": str(rank // 2), "MASTER_ADDR": "127.0.0.1"}
        for rank in range(3)
    ]
    with started(tmp_path, *((env, _threads_when_pinned, cores) for env in envs)) as result:
        found = [re.findall(r"threads=(\d+)", result(rank)[1]) for rank in range(3)]
    assert found == [["1"], ["1"], [str(len(cores))]]


def _in_a_terminal(words, terminal):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    descriptor = os.open(terminal, os.O_RDWR)  # It becomes the session's terminal.
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    status = main(words)
    print("More output.", flush=True)
    return status


def test_closing_the_terminal_saves_and_stops(data, tmp_path):
    out, (window, terminal) = tmp_path / "run", os.openpty()
    words = runs.command(data, out, *ENDLESS)
    with started(tmp_path, ({}, _in_a_terminal, words, os.ttyname(terminal))) as result:
        until(lambda: steps_logged(out) >= 2)
        os.close(window)
        status, _ = result(0)
    os.close(terminal)
    assert status == 0
    assert_as_one_process(data, out, *ENDLESS)


def _under_nohup(data, out):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    runs.train(data, out, callbacks=[lambda _: os.kill(os.getpid(), signal.SIGHUP)])


def test_under_nohup_a_run_goes_on(data, tmp_path):
    with started(tmp_path, ({}, _under_nohup, data, tmp_path / "run")) as result:
        assert result(0)[0] == 0
    assert runs.saved_steps(tmp_path / "run") == ["step-00000004"]


LIMIT_SECONDS = 6


def _train_and_hang(data, out, backend, how):
    def after_step(record):
        if record.step == 2 and how == "freezes":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif record.step == 2 and how == "sleeps":
            time.sleep(3600)
        elif record.step == 2 and how == "is slow":
            time.sleep(2 * LIMIT_SECONDS)
        elif record.step == 2 and how == "is slow to save":
            with hangs.patient():
                time.sleep(2 * LIMIT_SECONDS)

    tasks.adopt()
    connect(load_recipe({}))  # With the usual time to join.
    overrides = (f"train.hang_minutes={LIMIT_SECONDS / 60}", "checkpoint.every=1")
    runs.train(data, out, *overrides, f"backend.name={backend}", callbacks=[after_step])


def _hanging(data, folder, backend, *ways):
    envs = [open_mpi(rank, len(ways), rank, len(ways)) for rank in range(len(ways))]
    shared = (_train_and_hang, data, folder / "run", backend)
    return started(folder, *((env, *shared, how) for env, how in zip(envs, ways, strict=True)))


slow = pytest.mark.slow


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "ways", "named"),
    [
        ("ddp", (None, "sleeps"), r"wait for rank 1, on .*Rank 1 is at:.*in after_step"),
        pytest.param("fsdp2", ("sleeps", None, None), "wait for rank 0, on", marks=slow),
        pytest.param("ddp", (None, "freezes"), "no answer comes from rank 1:", marks=slow),
        pytest.param("ddp", ("freezes", None), "rank 0, at .* does not answer", marks=slow),
    ],
)
def test_a_hung_rank_ends_the_run_and_is_named(data, tmp_path, backend, ways, named):
    alive = [rank for rank, how in enumerate(ways) if how != "freezes"]
    with _hanging(data, tmp_path, backend, *ways) as result:
        statuses, said = zip(*map(result, alive), strict=True)
    assert set(statuses) == {1} and "".join(said).count("error") == 1, said
    assert re.search(named, "".join(said), re.DOTALL), said
    assert runs.saved_steps(tmp_path / "run") == ["step-00000001"]


@slow
@pytest.mark.parametrize("ways", [("is slow", "is slow"), ("is slow to save", None)])
def test_a_long_pause_is_no_hang(data, tmp_path, ways):
    with _hanging(data, tmp_path, "ddp", *ways) as result:
        statuses, said = zip(result(0), result(1), strict=True)
    assert statuses == (0, 0), said


@contextmanager
def launched(command, log, env):
    with log.open("w") as file:
        process = psutil.Popen(
            list(map(str, command)),
            env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)} | env,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    try:
        yield process
    finally:
        kill(process)


def kill(launcher):
    with suppress(psutil.NoSuchProcess):
        for process in [launcher, *launcher.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@slow
def test_an_elastic_run_carries_on_as_nodes_join_leave_and_are_lost(data, tmp_path):
    out, port = tmp_path / "run", str(free_port())
    words = runs.command(data, out, *ENDLESS, "checkpoint.every=20")[1:]
    logs = [tmp_path / f"{name}.log" for name in ("stays", "leaves", "lost")]

    def node(number):
        env = {"NODES": "1:2", "RANKS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        env |= {"PET_LOCAL_ADDR": "127.0.0.1", "PET_RDZV_CONF": "last_call_timeout=3"}
        return launched([LAUNCH / "torchrun.sh", *words], logs[number], env)

    def said():
        return "".join(log.read_text() for log in logs if log.exists())

    def trains(ranks, times):
        """Until a start with that many ranks has taken some steps."""
        until(lambda: said().count(f"on {ranks} x cpu") == times or first.poll() is not None)
        seen = len(re.findall(r"^step \d+/", said(), re.MULTILINE))
        until(lambda: len(re.findall(r"^step \d+/", said(), re.M)) > seen + 5 or first.poll())
        assert first.poll() is None, said()

    with node(0) as first:
        trains(1, 1)
        with node(1) as second:
            trains(2, 1)
            second.terminate()
            trains(1, 2)
        with node(2) as third:
            trains(2, 2)
            kill(third)
            trains(1, 3)
        first.children()[0].send_signal(signal.SIGUSR1)
        assert first.wait(120) == 0, said()
    assert said().count("Stopped on request") == 4, "only the lost node may cost steps"
    assert_as_one_process(data, out, *ENDLESS)
