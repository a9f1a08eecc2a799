"""Says how fast a device does each kind of work, from a GPU's data sheet or by timing it.

docs/memory.md gives the source of each constant. None is fitted to a run.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F

from fsdp_trainer.kernels.cpu.products import fp32_products
from fsdp_trainer.planner.usage import MIB, Target
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import Card

# The shares of a data sheet's figures that are reached.
PRODUCTS, MEMORY, LINKS = 0.8, 0.9, 0.8
ATTENTION, ATTENTION_ON_HOPPER = 0.6, 0.35
LAUNCH_SECONDS = 10e-6
# Bytes a second: between GPUs that talk through the host, in host memory, and between CPU ranks.
THROUGH_HOST, HOST_MEMORY, LOOPBACK = 10e9, 40e9, 1e9
DISK = 2e9
"""An NVMe drive gives this many bytes a second to pages that were dropped."""
_SECONDS_TO_TIME = 0.04
# Where torch has no fused attention it holds every score several times: 256 MiB each, in fp32.
_GPU_HEADS, _GPU_LENGTH = 16, 2048


@dataclass(frozen=True)
class Rates:
    products: Callable[[torch.dtype, int], float]
    """Gives FLOP/s by type and shortest side."""
    attention: Callable[[torch.dtype, int], float]
    """Gives FLOP/s by type and length."""
    bandwidth: float
    link: float
    """A rank sends this many bytes a second to the others."""
    bus: float
    """This many bytes a second pass between host and GPU."""


def _data_sheet(card: Card) -> Rates:
    share = ATTENTION_ON_HOPPER if card.capability[0] == 9 and not card.rocm else ATTENTION
    return Rates(
        lambda dtype, _: PRODUCTS * card.peak_flops(dtype.itemsize),
        lambda dtype, _: share * card.peak_flops(dtype.itemsize),
        MEMORY * card.bandwidth,
        LINKS * card.nvlink or THROUGH_HOST,
        LINKS * card.bus,
    )


class _Stopwatch:
    """Times a device as one rank would find it."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device, self._threads = device, threads
        self._scale = 1 if device == hardware.CPU else 4

    def _noise(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        # fp8 is emulated in bf16 on a CPU, and taken to be no faster on an unknown GPU.
        dtype = dtype if dtype.itemsize > 1 else torch.bfloat16
        return hardware.noise(*shape, device=self._device, dtype=dtype)

    def _time(self, work: Callable[[], object]) -> float:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with fp32_products(self._device):
                return hardware.best_time(work, self._device, _SECONDS_TO_TIME)
        finally:
            torch.set_num_threads(before)

    def products(self, dtype: torch.dtype, width: int) -> float:
        """Times a linear layer's three products, forward and backward."""
        rows, width = 1024 * self._scale, width * self._scale
        x, weight = self._noise(dtype, rows, width), self._noise(dtype, width, width)
        products = (
            partial(torch.mm, a, b, out=a.new_empty(len(a), width))
            for a, b in ((x, weight.T), (x, weight), (x.T, x))
        )
        return 6 * rows * width**2 / sum(map(self._time, products))

    def attention(self, dtype: torch.dtype, length: int) -> float:
        # A CPU gives each head to a thread. A GPU's work has nothing to do with the host's threads.
        rows, heads = 1024 // length, self._threads
        if self._device != hardware.CPU:
            length = min(length * self._scale, _GPU_LENGTH)
            rows, heads = _GPU_LENGTH // length, _GPU_HEADS
        q = self._noise(dtype, rows, heads, length, 64).requires_grad_()

        def both_passes() -> None:
            out = F.scaled_dot_product_attention(q, q, q, is_causal=True)
            torch.autograd.grad(out, q, q)

        return 7 * q.numel() * length / self._time(both_passes)

    def bandwidth(self) -> float:
        a, b, out = (self._noise(torch.float32, 4 * MIB * self._scale**2) for _ in range(3))
        return 3 * a.nbytes / self._time(partial(torch.mul, a, b, out=out))


@cache
def rates_of(target: Target) -> Rates:
    """A CPU, or an installed GPU that is not in the table, is timed, in about a second."""
    if target.card and target.card.half_flops:
        return _data_sheet(target.card)
    threads = torch.get_num_threads()
    if target.world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, hardware.count_cores() // target.world_size)
    watch = _Stopwatch(torch.device(0) if target.card else hardware.CPU, threads)
    link = THROUGH_HOST if target.card else LOOPBACK
    bus = LINKS * target.card.bus if target.card else math.inf
    return Rates(cache(watch.products), cache(watch.attention), watch.bandwidth(), link, bus)
