"""Everything that differs between a GPU (CUDA or ROCm) and a CPU. No other file says `cuda`."""

from __future__ import annotations

import os
import platform
import resource
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

import psutil
import torch
from torch import Tensor

from fsdp_trainer.cards import Card
from fsdp_trainer.errors import UserError

CPU = torch.device("cpu")
_simulated: Card | None = None


def count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@contextmanager
def simulate(card: Card | None) -> Iterator[None]:
    """Make `gpu` answer with this card for any device, while a run is traced on fake tensors."""
    global _simulated
    before, _simulated = _simulated, card
    try:
        yield
    finally:
        _simulated = before


def gpu(device: torch.device) -> Card | None:
    """None for a CPU. Code asks this, not a tensor's device, so that `plan` can simulate a card."""
    if _simulated is not None or device.type != "cuda":
        return _simulated
    return _installed(device)


@cache
def _installed(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    capability, rocm = (found.major, found.minor), torch.version.hip is not None
    return Card(found.name, found.total_memory, capability, 0.0, 0.0, 0.0, rocm)


def count_cores() -> int:
    """Those that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def claim_device(wanted: str, local_rank: int | None, fraction: float) -> torch.device:
    """This rank's device, with its allocator set up. With no launcher, the caller's current one."""
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    if wanted == "cpu" or (wanted == "auto" and not count_gpus()):
        return CPU
    if local_rank is None:
        local_rank = torch.cuda.current_device() if count_gpus() else 0
    if local_rank >= count_gpus():
        raise UserError(
            f"device: local rank {local_rank} has no GPU, for this machine shows {count_gpus()}. "
            "Start one rank for each GPU, or set device=cpu."
        )
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    torch.cuda.set_per_process_memory_fraction(fraction, device)
    if "RTX 40" in device_name(device):
        # These cards have no peer-to-peer path, and NCCL can hang when it tries one.
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def collective_backend(device: torch.device) -> str:
    # Offloaded tensors and the stop flag live on the host, so GPU runs need gloo as well.
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def runs_bf16(device: torch.device) -> bool:
    """At any speed."""
    return device == CPU or has_bf16(device)


def _is_ampere_or_newer(tensor: Tensor) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_properties(tensor.device).major >= 8


def fuses_grouped_attention(query: Tensor) -> bool:
    """On a GPU only flash attention takes fewer key heads; the fallback is quadratic in memory."""
    return not query.is_cuda or (query.dtype != torch.float32 and _is_ampere_or_newer(query))


def has_grouped_mm(tensor: Tensor) -> bool:
    """Before Hopper, and on consumer cards, torch itself loops over the groups."""
    return not tensor.is_cuda or (tensor.dtype == torch.bfloat16 and _is_ampere_or_newer(tensor))


def has_cxx_compiler() -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return shutil.which(os.environ.get("CXX", "g++")) is not None and headers.exists()


def can_compile(device: torch.device) -> bool:
    if device.type == "cuda":
        recent = torch.cuda.get_device_properties(device).major >= 7
        return recent and find_spec("triton") is not None and has_cxx_compiler()
    return has_cxx_compiler()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def pin(tensor: Tensor, device: torch.device) -> Tensor:
    """Page-locked, so that a copy to the device does not wait for it."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def seed(device: torch.device, value: int) -> None:
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)


def peak_resident_bytes() -> int:
    # getrusage inherits the peak of the process that started this one; Linux's own count does not.
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else []:
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def peak_memory(device: torch.device) -> dict[str, int]:
    """Peaks since the process began: `resident`, and on a GPU `allocated` and `reserved`."""
    peaks = {"resident": peak_resident_bytes()}
    if device.type == "cuda":
        peaks["allocated"] = torch.cuda.max_memory_allocated(device)
        peaks["reserved"] = torch.cuda.max_memory_reserved(device)
    return peaks


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return psutil.virtual_memory().total


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )


@cache
def matmul_ceiling(device: torch.device, dtype: torch.dtype, seconds: float = 0.1) -> float:
    """The best FLOP/s seen for a square matrix product within about that long."""
    side = 4096 if device.type == "cuda" else 256 if dtype == torch.float16 else 1024
    # Not constants: a chip that multiplies equal bits draws less power and runs faster.
    a = torch.arange(side * side, device=device).float().sin_().view(side, side).to(dtype)
    out, best, deadline = a @ a, float("inf"), perf_counter() + seconds
    while best == float("inf") or perf_counter() < deadline:
        synchronize(device)
        began = perf_counter()
        torch.mm(a, a.T, out=out)
        synchronize(device)
        best = min(best, perf_counter() - began)
    return 2 * side**3 / best
