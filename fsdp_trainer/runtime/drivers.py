"""Finds the GPUs that the operating system has, and the build of torch that each one needs.

It imports no library, because `make` runs it to choose the torch that it installs.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fsdp_trainer.errors import UserError

ROOT = Path("/")
_INDEX = "torch --index-url https://download.pytorch.org/whl/"
_ROCM = _INDEX + "rocm7.2"
_OR_THE_CPU = "To train on the CPU, set device=cpu."
# The graphics inside AMD's processors, as the kernel numbers them: gfx90c is 90012.
_INTEGRATED = re.compile(r"70000|80001|900(02|09|12)|100103|10030[3567]|110003|1105\d\d")


@dataclass(frozen=True)
class Gpu:
    name: str
    build: str
    """This follows `pip install`."""
    rocm: bool = False
    obstacle: str = ""
    """Says what to do first, if no build of torch could open it."""


def _cuda_build(capability: float, driver: int = 580) -> str:
    """PyPI's is for CUDA 13, which needs driver 580 and has no code for GPUs before Turing."""
    if capability >= 7.5 and driver >= 580:
        return "torch"
    return _INDEX + ("cu128" if capability >= 10 else "cu126")


def _hidden(*variables: str) -> bool:
    """The runtimes read such a list up to its first entry that names no GPU."""
    return any(not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get(v, "0")) for v in variables)


def _open_error(node: Path) -> str | None:
    try:
        os.close(os.open(node, os.O_RDWR))
    except OSError as error:
        return error.strerror
    return None


def _nvidia() -> Iterator[Gpu]:
    if _hidden("CUDA_VISIBLE_DEVICES"):
        return
    if program := shutil.which("nvidia-smi"):  # It also answers under WSL, which has no PCI.
        query = [program, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
        listing = subprocess.run(query, capture_output=True, text=True, errors="replace").stdout
        for name, capability, driver in re.findall(r"(?m)^(.+), (\d+\.\d), (\d+)\.", listing):
            yield Gpu(name, _cuda_build(float(capability), int(driver)))
    # A container or a cluster's job sees the host's PCI devices, but opens only its own GPUs.
    allowed = any(not _open_error(node) for node in ROOT.glob("dev/nvidia[0-9]*"))
    for device in ROOT.glob("sys/bus/pci/devices/*"):
        vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        driver = (device / "driver").resolve().name
        withheld = driver in ("vfio-pci", "pci-stub") or (driver == "nvidia" and not allowed)
        if vendor == "0x10de" and kind.startswith("0x03") and not withheld:
            obstacle = "NVIDIA's driver does not answer. Install version 580 or newer, and reboot."
            yield Gpu(f"NVIDIA GPU at {device.name}", "torch", obstacle=obstacle)


def _amd() -> Iterator[Gpu]:
    if _hidden("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        return
    compute = ROOT / "dev/kfd"
    for path in ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        with suppress(PermissionError):  # The kernel's answer for a GPU of another job.
            node = dict(re.findall(r"(\w+) (\d+)", path.read_text()))
            version = node.get("gfx_target_version", "0")
            render = ROOT / f"dev/dri/renderD{node.get('drm_render_minor')}"
            if version == "0" or _INTEGRATED.fullmatch(version):
                continue
            if compute.exists() and render.exists():
                error = _open_error(compute) or _open_error(render)
                obstacle = f"It cannot be opened ({error}). Join the groups render and video."
                major, minor, step = int(version[:-4]), int(version[-4:-2]), int(version[-2:])
                name = f"AMD GPU gfx{major}{minor}{step:x}"
                yield Gpu(name, _ROCM, rocm=True, obstacle=obstacle if error else "")


def find_gpu() -> Gpu | None:
    """Returns one that is meant for this process, and is no part of the processor."""
    return next(_nvidia(), None) or next(_amd(), None)


def _reinstall(build: str) -> str:
    """Two builds of one version look alike to pip, and both vendors' Tritons share a folder."""
    return f"`pip uninstall torch triton triton-rocm`, then `pip install {build}`"


def refuse_idle_gpu(version: str, cuda: str | None, hip: str | None) -> None:
    """Raises if the machine has a GPU. Call it for a torch that sees none, with its versions."""
    if (gpu := find_gpu()) is None:
        return
    if gpu.obstacle:
        advice = gpu.obstacle
    elif not (hip if gpu.rocm else cuda):
        target = "ROCm" if hip else "CUDA" if cuda else "CPUs"
        advice = f"It was built for {target}. Run {_reinstall(gpu.build)}."
    else:
        lists = [f"{k}={v}" for k, v in os.environ.items() if k.endswith("_VISIBLE_DEVICES")]
        advice = (
            f"Its {f'ROCm {hip}' if hip else f'CUDA {cuda}'} may be too new for the driver. "
            f"Update the driver, or run {_reinstall(gpu.build)}."
            + "".join(f" Check {one} too." for one in lists)
        )
    raise UserError(
        f"device: torch {version} cannot use this machine's {gpu.name}. {advice} {_OR_THE_CPU}"
    )


def refuse_missing_code(version: str, name: str, target: str, built: Sequence[str]) -> None:
    """`target` is a compute capability such as 8.9, or an AMD name such as gfx90a:xnack-."""
    target = target.partition(":")[0]
    if target.startswith("gfx"):
        runs = any(one.partition(":")[0] == target or "generic" in one for one in built)
        advice = f"Install a build for {target}, from pytorch.org or from AMD"
    else:
        # Machine code runs on later GPUs of its own generation, and PTX on any later GPU.
        number = int(target.replace(".", ""))
        runs = any(
            int(code) <= number and (kind == "compute" or int(code) // 10 == number // 10)
            for kind, code in re.findall(r"(\w+)_(\d+)", " ".join(built))
        )
        advice = f"Run {_reinstall(_cuda_build(float(target)))}"
    if built and not runs:
        raise UserError(
            f"device: torch {version} has no code for the {name}, whose architecture is {target}; "
            f"it was built for {', '.join(built)}. {advice}. {_OR_THE_CPU}"
        )


if __name__ == "__main__" and (found := find_gpu()):
    print(found.build)
