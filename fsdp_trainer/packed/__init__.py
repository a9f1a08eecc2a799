"""Frozen weights that are held in a quantised format, and turned into matrices for each use."""

from fsdp_trainer.packed.base import Format, PackedWeight, pack, packed_weight, part_name

__all__ = ["Format", "PackedWeight", "pack", "packed_weight", "part_name"]
