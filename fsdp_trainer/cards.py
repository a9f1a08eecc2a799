"""What a GPU has and can do, and a table of common ones. Rates are dense, from data sheets."""

from __future__ import annotations

from dataclasses import dataclass

_MIB, _GB, _TERA = 1 << 20, 1e9, 1e12


@dataclass(frozen=True)
class Card:
    name: str
    memory: int
    """Bytes that torch sees, which are fewer than the box says."""
    capability: tuple[int, int]
    """CUDA's compute capability; for ROCm, the gfx generation."""
    half_flops: float
    """Of 16-bit matrix products that accumulate in fp32."""
    fp32_flops: float
    bandwidth: float
    """Bytes a second to its own memory."""
    rocm: bool = False

    @property
    def has_bf16(self) -> bool:
        return self.rocm or self.capability >= (8, 0)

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


CARDS = {
    card.name: card
    for card in (
        Card("t4", 14_913 * _MIB, (7, 5), 65 * _TERA, 8.1 * _TERA, 320 * _GB),
        Card("rtx4080", 16_049 * _MIB, (8, 9), 97.5 * _TERA, 48.7 * _TERA, 717 * _GB),
        Card("rx7900gre", 16_368 * _MIB, (11, 0), 92 * _TERA, 46 * _TERA, 576 * _GB, rocm=True),
        Card("h100", 81_090 * _MIB, (9, 0), 989 * _TERA, 67 * _TERA, 3350 * _GB),
    )
}
