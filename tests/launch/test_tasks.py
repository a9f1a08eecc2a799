"""What the variables of srun and mpirun are taken to mean. Ranks run in test_clusters.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fsdp_trainer import UserError
from fsdp_trainer.distributed import hangs, tasks
from fsdp_trainer.distributed.world import share_of_cores

ROOT = Path(__file__).parents[2]
PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
BATCH_SCRIPT = {
    "SLURM_JOB_ID": "41",
    "SLURM_NTASKS": "7",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
SRUN = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),3",
    "SLURM_STEP_NODELIST": "gpu[07-08,12]",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


def open_mpi(rank, size, local_rank, local_size):
    place = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in place.items()}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (SRUN, "5 7 1 3 gpu07"),
        (SRUN | {"PMI_RANK": "5", "PMI_SIZE": "7", "WORLD_SIZE": "7"}, "5 7 1 3 gpu07"),
        (SRUN | {"SLURM_NODEID": "1", "SLURM_STEP_NODELIST": "a,b[1-2]"}, "5 7 1 2 a"),
        (SRUN | {"SLURM_STEP_NODELIST": "r[3,5]n[10-11]-ib,x"}, "5 7 1 3 r3n10-ib"),
        (open_mpi(1, 2, 1, 2), "1 2 1 2 127.0.0.1"),
        (SRUN | open_mpi(3, 4, 1, 2) | {"MASTER_ADDR": "node0"}, "3 4 1 2 node0"),
        (SRUN | HYDRA, "1 2 1 2 127.0.0.1"),
    ],
)
def test_a_task_finds_its_place(env, expected):
    assert [tasks.variables(env)[name] for name in PLACE] == expected.split()


@pytest.mark.parametrize(
    "env",
    [{}, BATCH_SCRIPT, SRUN | {"RANK": "0"}, SRUN | {"WORLD_SIZE": "1"}, open_mpi(0, 1, 0, 1)],
    ids=["no launcher", "a batch script", "torchrun inside srun", "a sweep", "one task"],
)
def test_other_processes_are_left_as_they_are(env):
    assert tasks.variables(env) == {}


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (open_mpi(0, 4, 0, 2), "-x MASTER_ADDR"),
        (SRUN | {"WORLD_SIZE": "3"}, "7 tasks, but WORLD_SIZE=3"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, "Use torchrun"),
    ],
)
def test_tasks_that_cannot_meet_are_refused(env, said):
    with pytest.raises(UserError, match=said):
        tasks.variables(env)


def test_a_jobs_tasks_share_a_port_and_other_jobs_get_another():
    others = ({"SLURM_PROCID": "0"}, {"SLURM_STEP_ID": "1"}, {"MASTER_PORT": "1234"})
    own, peer, next_step, stated = (tasks.variables(SRUN | o)["MASTER_PORT"] for o in ({}, *others))
    assert own == peer != next_step
    assert stated == "1234"


def test_open_mpi_inside_slurm_agrees_on_a_port():
    """Only the tasks on other nodes than mpirun's are started through a step."""

    def port(env, namespace):
        job = {"MASTER_ADDR": "node0", "PMIX_NAMESPACE": namespace}
        return tasks.variables(env | job)["MASTER_PORT"]

    near, far = BATCH_SCRIPT | open_mpi(0, 2, 0, 1), SRUN | open_mpi(1, 2, 0, 1)
    assert port(near, "prterun-a-7@1") == port(far, "prterun-a-7@1") != port(near, "prterun-a-8@1")


def test_each_job_of_mpich_or_intel_mpi_has_its_own_port(tmp_path):
    (proxy := tmp_path / "hydra_pmi_proxy").symlink_to("/bin/sh")
    show = "from fsdp_trainer.distributed.tasks import *; print(variables(os.environ))"

    def port(address, node):
        words = ["--control-port", address, "--proxy-id", node]
        command = [proxy, "-c", f"'{sys.executable}' -c '{show}'; true", "proxy", *words]
        said = subprocess.check_output(command, env=os.environ | HYDRA, cwd=ROOT, text=True)
        return said.partition("MASTER_PORT")[2]

    assert port("node0:40001", "0") == port("node0:40001", "1") != port("node0:40002", "0")
    one, other = (tasks.variables(HYDRA | {"I_MPI_HYDRA_UUID": name}) for name in "ab")
    assert one["MASTER_PORT"] != other["MASTER_PORT"]


def test_a_command_typed_into_the_shell_of_srun_is_no_task():
    terminal = SRUN | {"SLURM_PTY_PORT": "40123", "SLURM_PROCID": "0"}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as shell:
        typed = terminal | {"SLURM_TASK_PID": str(shell.pid)}
        assert tasks.variables(typed) == {}
        assert tasks.variables(typed | open_mpi(0, 2, 0, 2))["WORLD_SIZE"] == "2"
    assert tasks.variables(terminal) == {}
    # The tasks of an srun that was typed there, or of `srun --pty fsdp-trainer`.
    assert tasks.variables(terminal | {"SLURM_TASK_PID": str(os.getpid())})["WORLD_SIZE"] == "7"
    assert tasks.variables(terminal | {"SLURM_PROCID": "5"})["RANK"] == "5"


def test_the_slurm_script_asks_for_all_of_a_nodes_memory():
    header = (ROOT / "launch/slurm.sh").read_text().partition("\nset ")[0].splitlines()
    assert {"#SBATCH --exclusive", "#SBATCH --mem=0"} <= set(header)


@pytest.mark.parametrize(
    ("on_node", "expected"),
    [
        ([range(12)] * 3, [4, 4, 4]),
        ([range(8), range(8, 16)], [8, 8]),
        ([range(6), range(6), range(6), range(6, 12)], [2, 2, 2, 6]),
        ([range(2)] * 3, [1, 1, 1]),
    ],
    ids=["unpinned", "pinned", "pinned to sockets", "more ranks than cores"],
)
def test_threads(on_node, expected):
    assert [share_of_cores(own, on_node) for own in on_node] == expected


def test_a_rank_that_is_behind_because_it_waits_is_not_blamed():
    """Ranks 0 and 1 wait for all. Rank 2 has not come, as it waits for rank 3 on its node."""
    counts = {0: {"all": 8, "a": 5}, 1: {"all": 8, "a": 5}}
    counts |= {2: {"all": 7, "b": 6}, 3: {"all": 7, "b": 5}}
    assert hangs.awaited(counts) == ([0, 1, 2], [3])
    assert hangs.awaited({0: {"all": 8}, 1: {"all": 8}}) == ([], [])
