"""Which GPUs stop a run on the CPU, and what to install, on made-up machines."""

import errno
import os
import subprocess
from pathlib import Path

import pytest

from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import drivers

CPU_BUILD, CUDA_BUILD = ("2.16.0+cpu", None, None), ("2.16.0+cu132", "13.2", None)
ROCM_BUILD = ("2.14.0+rocm7.2", None, "7.2")


class Machine:
    def __init__(self, root):
        self.root = root

    def write(self, path, text=""):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def pci(self, driver, vendor="0x10de", kind="0x030000"):
        folder = self.write("sys/bus/pci/devices/0000:01:00.0/vendor", f"{vendor}\n").parent
        self.write(folder / "class", f"{kind}\n")
        if driver:
            (folder / "driver").symlink_to(f"../../drivers/{driver}")

    def smi(self, answer, status=0):
        self.write("bin/nvidia-smi", f"#!/bin/sh\necho '{answer}'\nexit {status}\n").chmod(0o755)

    def nvidia(self, line="NVIDIA GeForce RTX 4080, 8.9, 580.65.06"):
        self.pci("nvidia")
        self.write("dev/nvidia0")
        self.smi(line)

    def amd(self, *versions, nodes=True):
        topology = "sys/class/kfd/kfd/topology/nodes"
        self.write(f"{topology}/0/properties", "gfx_target_version 0\ndrm_render_minor 0\n")
        for minor, version in enumerate(versions, 128):
            text = f"simd_count 4\ngfx_target_version {version}\ndrm_render_minor {minor}\n"
            self.write(f"{topology}/{minor}/properties", text)
            if nodes:
                self.write("dev/kfd")
                self.write(f"dev/dri/renderD{minor}")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(drivers, "ROOT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
        monkeypatch.delenv(name)
    return Machine(tmp_path)


def refusal(build):
    with pytest.raises(UserError, match="device=cpu") as caught:
        drivers.refuse_idle_gpu(*build)
    return str(caught.value)


def deny(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(drivers.os, "open", refuse)


@pytest.mark.parametrize(("build", "made_for"), [(CPU_BUILD, "CPUs"), (ROCM_BUILD, "ROCm")])
def test_an_nvidia_gpu_under_another_build_is_named(machine, build, made_for):
    machine.nvidia()
    message = refusal(build)
    assert "RTX 4080" in message and f"built for {made_for}" in message
    assert "`pip install torch`" in message


@pytest.mark.parametrize(("build", "made_for"), [(CPU_BUILD, "CPUs"), (CUDA_BUILD, "CUDA")])
def test_a_radeon_under_another_build_is_named_beside_integrated_graphics(machine, build, made_for):
    machine.amd(100306, 110000)
    message = refusal(build)
    assert "gfx1100" in message and f"built for {made_for}" in message and "whl/rocm" in message


@pytest.mark.parametrize(
    ("line", "index"),
    [
        ("NVIDIA GeForce RTX 4080, 8.9, 550.54.14", "cu126"),
        ("NVIDIA GeForce RTX 5060 Ti, 12.0, 575.51", "cu128"),
        ("Tesla V100-SXM2-16GB, 7.0, 580.65.06", "cu126"),
    ],
)
def test_an_old_driver_or_gpu_gets_an_older_cuda_even_with_no_pci(machine, line, index):
    machine.smi(line)
    assert "CUDA 13.2 may be too new" in (message := refusal(CUDA_BUILD))
    assert f"whl/{index}`" in message


@pytest.mark.parametrize("driver", [None, "nouveau"])
def test_a_gpu_without_its_driver_asks_for_one(machine, driver):
    machine.pci(driver)
    assert "Install version 580" in refusal(CUDA_BUILD)


def test_a_driver_that_was_updated_while_loaded_asks_for_a_reboot(machine):
    machine.nvidia()
    machine.smi("Failed to initialize NVML: Driver/library version mismatch", 18)
    assert "reboot" in refusal(CUDA_BUILD)


def test_a_radeon_that_the_user_may_not_open_names_the_groups(machine, monkeypatch):
    machine.amd(90010)
    with monkeypatch.context() as patch:
        deny(patch, errno.EACCES)
        message = refusal(ROCM_BUILD)
    assert "gfx90a" in message and "groups render" in message


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles"])
def test_gpus_that_the_user_hid_stop_nothing(machine, monkeypatch, value):
    machine.nvidia()
    machine.amd(110000)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert drivers.refuse_idle_gpu(*CPU_BUILD) is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert "CUDA_VISIBLE_DEVICES=3" in refusal(CUDA_BUILD)


def test_nor_do_the_hosts_gpus_in_a_container_that_has_none(machine):
    machine.pci("nvidia")
    machine.smi("NVIDIA-SMI has failed", 9)
    machine.amd(110000, nodes=False)
    assert drivers.find_gpu() is None


def test_nor_do_those_of_another_job(machine, monkeypatch):
    machine.nvidia()
    machine.smi("No devices were found", 6)
    with monkeypatch.context() as patch:
        deny(patch, errno.EPERM)
        assert drivers.find_gpu() is None


@pytest.mark.parametrize(
    "device", [("i915", "0x8086"), ("vfio-pci",), ("snd_hda_intel", "0x10de", "0x040300")]
)
def test_nor_do_integrated_graphics_and_devices_that_are_not_ours(machine, device):
    machine.pci(*device)
    machine.amd(90012, 110003, 110500)
    assert drivers.find_gpu() is None


def test_a_radeon_needs_its_own_code():
    built = ["gfx90a", "gfx1030", "gfx1100"]
    drivers.refuse_missing_code("2.14.0", "MI210", "gfx90a:sramecc+:xnack-", built)
    with pytest.raises(UserError, match="no code for the RX 6700.*Install a build for gfx1031"):
        drivers.refuse_missing_code("2.14.0", "RX 6700", "gfx1031", built)


def test_a_gpu_older_than_the_build_is_told_which_to_install():
    drivers.refuse_missing_code("2.16.0", "RTX 4080", "8.9", ["sm_75", "sm_86"])
    with pytest.raises(UserError, match="no code for the V100.*whl/cu126"):
        drivers.refuse_missing_code("2.16.0", "V100", "7.0", ["sm_75", "compute_120"])


def test_make_installs_the_build_for_the_gpu(tmp_path):
    Machine(tmp_path).smi("Tesla V100-SXM2-16GB, 7.0, 580.65.06")
    variables = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    command = ["make", "--dry-run", "--always-make", "demo"]
    steps = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=variables).decode()
    assert "pip install torch --index-url https://download.pytorch.org/whl/cu126" in steps
