"""Host memory under cgroups, on trees that are laid out as the kernel's documentation says."""

from pathlib import Path
from types import SimpleNamespace

import pytest

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.runtime import hardware, job_memory
from tests import runs

GIB = 1 << 30
UNLIMITED_V1 = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has 512 GiB, of which 400 are free, and 8 of swap."""
    memory = SimpleNamespace(total=512 * GIB, available=400 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(total=8 * GIB))
    monkeypatch.setattr(job_memory, "PROC", tmp_path)

    def lay_out(own, mounts, groups):
        (tmp_path / "cgroup").write_text(own)
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        lines += [f"36 22 0:31 {root} {tmp_path}/{at} rw - {kind}" for root, at, kind in mounts]
        (tmp_path / "mountinfo").write_text("\n".join(lines))
        for folder, values in groups.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, value in values.items():
                (tmp_path / folder / f"memory.{name}").write_text(f"{value}\n")

    return lay_out


def v2(limit, charged, cache=0, swap="max"):
    """A GiB of what is charged is shared memory, which `file` counts but nothing can drop."""
    half = cache * GIB // 2
    stat = f"file {2 * half + GIB}\nshmem {GIB}\nactive_file {half}\ninactive_file {half}"
    limit = limit if limit == "max" else int(limit * GIB)
    return {"max": limit, "current": charged * GIB, "stat": stat, "swap.max": swap}


def v1(own, inherited, charged, cache=0, more=""):
    half = cache * GIB // 2
    stat = f"inactive_file 0\ntotal_active_file {half}\ntotal_inactive_file {half}\n"
    stat += f"hierarchical_memory_limit {inherited * GIB}{more}"
    return {"limit_in_bytes": own, "usage_in_bytes": charged * GIB, "stat": stat}


V2 = [("/", "fs", "cgroup2 cgroup2 rw")]
V1 = [("/", "cpu", "cgroup cgroup rw,cpu"), ("/", "memory", "cgroup cgroup rw,memory"), *V2]
CASES = {
    "no limit": ("0::/a", V2, {"fs": {"stat": "anon 1"}, "fs/a": v2("max", 100)}, (512, 400, 520)),
    "a container": ("0::/", V2, {"fs": v2(16, 15, cache=10, swap=0)}, (16, 11, 16)),
    "a job's step": (
        "0::/job/step/task",
        V2,
        {"fs/job": v2(64, 60), "fs/job/step": v2(32, 2), "fs/job/step/task": v2("max", 1)},
        (32, 4, 40),
    ),
    "over its limit": ("0::/", V2, {"fs": v2(16, 17)}, (16, 0, 24)),
    "version 1, nested": (
        "5:cpu:/other\n4:memory:/job/task\n0::/",
        V1,
        {"memory/job": v1(64 * GIB, 64, 50, cache=20), "memory/job/task": v1(UNLIMITED_V1, 64, 1)},
        (64, 34, 72),
    ),
    "version 1, in a container whose pod has the limit": (
        "4:memory:/pod/box",
        [("/pod/box", "memory", "cgroup cgroup rw,memory")],
        {"memory": v1(UNLIMITED_V1, 16, 6, more=f"\nhierarchical_memsw_limit {18 * GIB}")},
        (16, 10, 18),
    ),
    "nothing mounted": ("0::/a", [], {}, (512, 400, 520)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts_and_cached_files_are_free(machine, case):
    *layout, expected = CASES[case]
    machine(*layout)
    assert job_memory.job_memory() == tuple(size * GIB for size in expected)
    assert hardware.total_memory(hardware.CPU) == expected[0] * GIB


def test_a_system_with_no_cgroups_has_the_machine(machine):
    assert job_memory.job_memory() == (512 * GIB, 400 * GIB, 520 * GIB)


def test_a_model_that_fits_the_machine_but_not_the_job_is_refused(machine, tmp_path):
    machine("0::/", V2, {"fs": v2(1 / 1024, 0, swap=0)})
    with pytest.raises(UserError, match="parameters take at least"):
        runs.train(runs.write_tokens(tmp_path / "a.npy"), tmp_path / "run", "model.d_model=256")


def test_nothing_else_asks_for_the_machines_memory():
    sources = Path(fsdp_trainer.__file__).parent.rglob("*.py")
    asking = [path.name for path in sources if "virtual_memory" in path.read_text()]
    assert asking == ["job_memory.py"]
