"""The `ternary` kind: BitLinear blocks, looped in the middle, and their 2-bit export."""

from fsdp_trainer.models.ternary.model import Ternary
from fsdp_trainer.models.ternary.packing import unpack

__all__ = ["Ternary", "unpack"]
