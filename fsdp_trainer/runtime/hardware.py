"""Holds all that differs between a GPU (CUDA or ROCm) and a CPU. No other file says `cuda`."""

from __future__ import annotations

import math
import mmap
import os
import platform
import resource
import shutil
import sys
import sysconfig
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import drivers
from fsdp_trainer.runtime.cards import Card, identify
from fsdp_trainer.runtime.job_memory import job_memory

CPU = torch.device("cpu")
_simulated: Card | None = None


def count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@contextmanager
def simulate(card: Card | None) -> Iterator[None]:
    """Makes `gpu` answer with this card for any device, while a run is traced on fake tensors."""
    global _simulated
    before, _simulated = _simulated, card
    try:
        yield
    finally:
        _simulated = before


def gpu(device: torch.device) -> Card | None:
    """Returns None for a CPU. Kernels ask `device_spec.spec` instead."""
    if _simulated is not None or device.type != "cuda":
        return _simulated
    return _installed(device)


@cache
def _installed(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    capability, rocm = (found.major, found.minor), torch.version.hip is not None
    if rocm:
        # Without it, Radeons take the attention kernel whose memory is quadratic in the length.
        os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
    gfx = found.gcnArchName.partition(":")[0] if rocm else ""
    return identify(found.name, found.total_memory, capability, rocm, gfx)


def own_cores() -> Collection[int]:
    """Returns those that this process may use, which under Slurm are fewer than the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)


def count_cores() -> int:
    return len(own_cores())


def claim_device(wanted: str, local_rank: int | None, fraction: float) -> torch.device:
    """Returns this rank's device, its allocator set up. With no launcher, it is the current one."""
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    if wanted != "cpu" and not count_gpus():
        drivers.refuse_idle_gpu(torch.__version__, torch.version.cuda, torch.version.hip)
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
    card, built = _installed(device), torch.cuda.get_arch_list()
    target = card.gfx or ".".join(map(str, card.capability))
    drivers.refuse_missing_code(torch.__version__, device_name(device), target, built)
    torch.cuda.set_device(device)
    torch.cuda.set_per_process_memory_fraction(fraction, device)
    if "RTX 40" in device_name(device):
        # These cards have no peer-to-peer path, and NCCL can hang when it tries one.
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
    return device


def device_name(device: torch.device) -> str:
    if _simulated is not None:
        return _simulated.name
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
    """Returns whether the hardware has it, since emulated bf16 is slower than fp32."""
    if card := gpu(device):
        return card.has_bf16
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def runs_bf16(device: torch.device) -> bool:
    """Returns whether bf16 runs there at any speed."""
    return gpu(device) is None or has_bf16(device)


def has_cxx_compiler() -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return shutil.which(os.environ.get("CXX", "g++")) is not None and headers.exists()


def can_compile(device: torch.device) -> bool:
    """A simulated card's machine is taken to have the tools."""
    card = gpu(device)
    if card is None:
        return has_cxx_compiler()
    has_tools = _simulated is not None or (find_spec("triton") is not None and has_cxx_compiler())
    return has_tools and card.capability >= (7, 0)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class _HostMark:
    """Imitates the part of a GPU's event that tells the time."""

    def __init__(self) -> None:
        self._at = perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: _HostMark) -> float:
        return 1000 * (end._at - self._at)


def mark_time(device: torch.device) -> Any:
    """Records an event at this point of the device's work. The host does not wait."""
    if device.type != "cuda":
        return _HostMark()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def pin(tensor: Tensor, device: torch.device) -> Tensor:
    """Page-locks it, so that a copy to the device does not wait for it."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def pinned_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates host memory for long use, whose size torch would round up to a power of two."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cuda" or size < 1 << 20:
        return pin(torch.zeros(shape, dtype=dtype, device=CPU), device)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    tensor, driver = torch.frombuffer(pages, dtype=dtype), torch.cuda.cudart()
    address = tensor.data_ptr()
    if int(driver.cudaHostRegister(address, size, 0)):
        raise MemoryError(f"the host could not pin another {size >> 20} MiB")

    def release(_: mmap.mmap) -> None:
        synchronize(device)
        driver.cudaHostUnregister(address)

    weakref.finalize(tensor.untyped_storage(), release, pages).atexit = False
    return tensor.view(shape)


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
    """Returns the process's peaks: `resident`, and on a GPU `allocated` and `reserved`."""
    peaks = {"resident": peak_resident_bytes()}
    if device.type == "cuda":
        peaks["allocated"] = torch.cuda.max_memory_allocated(device)
        peaks["reserved"] = torch.cuda.max_memory_reserved(device)
    return peaks


def total_memory(device: torch.device) -> int:
    card = gpu(device)
    return card.memory if card else job_memory().total


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )


def best_time(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    """Returns the shortest of the calls that fit in about that long, after one to warm up."""
    work()
    times: list[float] = []
    deadline = perf_counter() + seconds
    # Three, since on a busy machine one call may wait for longer than it works.
    while len(times) < 3 or perf_counter() < deadline:
        synchronize(device)
        began = perf_counter()
        work()
        synchronize(device)
        times.append(perf_counter() - began)
    return min(times)


def noise(*shape: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Makes values for timing, where constants would run faster. No generator is advanced."""
    return torch.arange(math.prod(shape), device=device).float().sin_().view(shape).to(dtype)


def matmul_ceiling(device: torch.device, dtype: torch.dtype, seconds: float = 0.1) -> float:
    """Returns the FLOP/s that MFU is a share of, from a GPU's data sheet or else measured."""
    card = gpu(device)
    if card and card.half_flops:
        return card.peak_flops(dtype.itemsize)
    # A CPU emulates a type that it lacks in fp32, at a speed that varies 20-fold with the layout.
    native = card is not None or (dtype == torch.bfloat16 and has_bf16(device))
    return _measured_flops(device, dtype if native else torch.float32, seconds)


@cache
def _measured_flops(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    side = 4096 if device.type == "cuda" else 1024
    a = noise(side, side, device=device, dtype=dtype)
    product = partial(torch.mm, a, out=torch.empty_like(a))
    return 2 * side**3 / min(best_time(partial(product, b), device, seconds / 2) for b in (a, a.T))
