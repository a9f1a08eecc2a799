"""Describes GPUs, and lists common ones. Rates are dense, from data sheets."""

from __future__ import annotations

from dataclasses import dataclass, replace

_MIB, _GB, _TERA = 1 << 20, 1e9, 1e12
_VEGA = ("gfx900", "gfx902", "gfx906", "gfx90c")


@dataclass(frozen=True)
class Card:
    name: str
    memory: int
    """torch sees this many bytes, which are fewer than the box says."""
    capability: tuple[int, int]
    """This is CUDA's compute capability, or for ROCm the gfx generation."""
    half_flops: float
    """This is the rate of 16-bit matrix products that accumulate in fp32."""
    fp32_flops: float
    bandwidth: float
    """This is in bytes a second, to its own memory."""
    rocm: bool = False
    bus: float = 31.5 * _GB
    """This is in bytes a second to the host, each way. The default is 16 lanes of PCIe 4."""
    nvlink: float = 0.0
    """This is in bytes a second to other GPUs, each way, and 0 if they talk through the host."""
    gfx: str = ""
    """This is an AMD GPU's architecture, such as gfx1100."""

    def peak_flops(self, itemsize: int) -> float:
        """Returns the rate of matrix products on numbers of that many bytes."""
        return self.fp32_flops if itemsize > 2 else self.half_flops * 2 / itemsize

    @property
    def has_bf16(self) -> bool:
        if self.rocm:
            return self.capability[0] != 10 and self.gfx not in _VEGA
        return self.capability >= (8, 0)

    @property
    def has_fused_attention(self) -> bool:
        """AOTriton, which gives torch its attention on ROCm, begins with the MI200 and RDNA 3."""
        return not self.rocm or (self.has_bf16 and self.gfx != "gfx908")

    @property
    def has_fp8(self) -> bool:
        return not self.rocm and self.capability >= (8, 9)

    @property
    def has_flash_attention(self) -> bool:
        return not self.rocm and self.capability >= (8, 0)

    @property
    def has_grouped_mm(self) -> bool:
        """Elsewhere torch loops over the groups, after waiting for the device."""
        return not self.rocm and self.capability[0] in (9, 10)


# By the name that the driver gives, so that a laptop's or a PCIe variant is not mistaken for one.
# Ours, MiB, capability, TFLOP/s in 16 and 32 bits, and GB/s of memory, PCIe and NVLink.
_TABLE = {
    "Tesla T4": ("t4", 14_913, (7, 5), 65, 8.1, 320, 15.8, 0),
    "NVIDIA GeForce RTX 3090": ("rtx3090", 24_135, (8, 6), 71, 35.6, 936, 31.5, 0),
    "NVIDIA GeForce RTX 4080": ("rtx4080", 16_049, (8, 9), 97.5, 48.7, 717, 31.5, 0),
    "NVIDIA GeForce RTX 4090": ("rtx4090", 24_081, (8, 9), 165.2, 82.6, 1008, 31.5, 0),
    "NVIDIA GeForce RTX 5060 Ti": ("rtx5060ti", 15_841, (12, 0), 47.4, 23.7, 448, 31.5, 0),
    "NVIDIA GeForce RTX 5090": ("rtx5090", 32_110, (12, 0), 209.5, 104.8, 1792, 63, 0),
    "Radeon RX 7900 GRE": ("rx7900gre", 16_368, (11, 0), 92, 46, 576, 31.5, 0),
    "NVIDIA A100-SXM4-80GB": ("a100", 81_050, (8, 0), 312, 19.5, 2039, 31.5, 300),
    "NVIDIA H100 80GB HBM3": ("h100", 81_090, (9, 0), 989, 67, 3350, 63, 450),
    "NVIDIA H200": ("h200", 143_072, (9, 0), 989, 67, 4800, 63, 450),
}
_BY_PRODUCT = {
    product: Card(
        name,
        mib * _MIB,
        capability,
        half * _TERA,
        fp32 * _TERA,
        bandwidth * _GB,
        rocm=product.startswith("Radeon"),
        bus=bus * _GB,
        nvlink=nvlink * _GB,
    )
    for product, (name, mib, capability, half, fp32, bandwidth, bus, nvlink) in _TABLE.items()
}
CARDS = {card.name: card for card in _BY_PRODUCT.values()}


def identify(
    product: str, memory: int, capability: tuple[int, int], rocm: bool, gfx: str = ""
) -> Card:
    """Describes an installed GPU. One that the table lacks has rates of 0, and is timed."""
    if known := _BY_PRODUCT.get(product.removeprefix("AMD ")):
        return replace(known, memory=memory, gfx=gfx)
    return Card(product, memory, capability, 0.0, 0.0, 0.0, rocm, gfx=gfx)
