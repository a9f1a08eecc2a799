"""Describes how work is shaped for a device. Kernels ask this, and never what the device is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch

from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import Card

Attention = Literal["varlen", "triton", "cpu", "masked", "scores"]


@dataclass(frozen=True)
class DeviceSpec:
    compiles: bool
    """Says whether a kernel's torch function is compiled, or runs as it is, a piece at a time."""
    asynchronous: bool
    """Says whether the host runs ahead of the device. No value is read then, so untrained tokens
    are masked and not dropped, and one launch does as much as it can."""
    piece: int
    """An uncompiled kernel takes this many elements at a time."""
    loss_chunk_bytes: int
    head_multiple: int
    """A 16-bit head is padded to a multiple of this many rows."""
    attention: Attention
    """Attention inside documents or a window takes torch's variable-length kernel, ours in Triton,
    a call for each document, or a mask. With `scores`, torch has no fused attention of any kind."""
    bf16: bool
    """Says whether a kernel may choose bf16 products for their speed."""
    flash_attention: bool = False
    """Says whether torch's causal kernel for 16 bits takes fewer key heads than query heads."""
    grouped_mm: bool = False
    """Says whether bf16 experts take torch's grouped product."""
    rms_norm: bool = False
    triton: bool = False
    """Says whether our own Triton programs run."""
    strict: bool = False
    """Says whether a kernel that fails its check ends the run, or takes its plain form."""


_CPU = DeviceSpec(
    compiles=False,
    asynchronous=False,
    # A few fp32 copies stay in cache, and each is under the 1 MiB from which fresh pages are used.
    piece=15 << 14,
    loss_chunk_bytes=128 << 20,
    head_multiple=1,
    attention="cpu",
    bf16=False,
)
_GPU = DeviceSpec(
    compiles=True,
    asynchronous=True,
    # Large enough for a kernel to outlast its launch.
    piece=1 << 23,
    # Each chunk reads the head twice and rewrites its gradient, which takes about 1,000 rows to
    # hide behind an H100's arithmetic.
    loss_chunk_bytes=384 << 20,
    # The fastest 16-bit products need sizes that 8 divides.
    head_multiple=8,
    attention="masked",
    bf16=True,
    grouped_mm=True,
)

_chosen: Mapping[str, DeviceSpec] = {}


def _attention(card: Card) -> Attention:
    if not card.has_fused_attention:
        return "scores"
    if card.has_flash_attention:
        return "varlen"
    # Triton uses no tensor cores on GPUs from before bf16.
    return "triton" if card.has_bf16 else "masked"


def describe(card: Card | None, kernels: str = "auto") -> DeviceSpec:
    """Describes a GPU, or with None a CPU, under a value of the key `kernels`."""
    if card is None:
        found = _GPU if kernels == "fused" else _CPU
    else:
        found = replace(
            _GPU,
            attention=_attention(card),
            bf16=card.has_bf16,
            flash_attention=card.has_flash_attention,
            grouped_mm=card.has_grouped_mm,
            rms_norm=True,
            triton=True,
        )
    if kernels == "fused":
        return replace(found, strict=True)
    if kernels == "plain":
        return replace(
            found,
            compiles=False,
            attention="scores" if found.attention == "scores" else "masked",
            grouped_mm=False,
            triton=False,
        )
    return found


def spec(device: torch.device) -> DeviceSpec:
    """Returns the running job's description of the device, or outside a job that of `auto`."""
    return _chosen.get(device.type) or describe(hardware.gpu(device))


@contextmanager
def using(specs: Mapping[str, DeviceSpec]) -> Iterator[None]:
    """Sets the descriptions, by type of device, for the whole process."""
    global _chosen
    before, _chosen = _chosen, specs
    try:
        yield
    finally:
        _chosen = before


def choose(kernels: str, device: torch.device) -> AbstractContextManager[None]:
    """Describes a job's device, and the host, where offloaded weights may be updated."""
    specs = {each.type: describe(hardware.gpu(each), kernels) for each in (hardware.CPU, device)}
    if (found := specs[device.type]).triton and not hardware.can_compile(device):
        attention = "masked" if found.attention == "triton" else found.attention
        specs[device.type] = replace(found, compiles=False, triton=False, attention=attention)
    return using(specs)


@contextmanager
def simulate(card: Card | None, kernels: str = "auto") -> Iterator[None]:
    """Makes the CPU's tensors take this card's path, for a trace on fake tensors."""
    with hardware.simulate(card), choose(kernels, hardware.CPU):
        yield
