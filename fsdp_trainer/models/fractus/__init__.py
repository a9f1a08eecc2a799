"""The `fractus` kind: the design of the public Fractus project (AFKmoney/fractus-cte)."""

from fsdp_trainer.models.fractus.growth import continue_from
from fsdp_trainer.models.fractus.inheritance import inherit
from fsdp_trainer.models.fractus.legacy import read_legacy
from fsdp_trainer.models.fractus.model import Fractus

__all__ = ["Fractus", "continue_from", "inherit", "read_legacy"]
