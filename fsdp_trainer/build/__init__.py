"""The only place that puts components together."""

from fsdp_trainer.build.assembly import Parts, assemble
from fsdp_trainer.build.loading import Loaded, export, load
from fsdp_trainer.build.resolve import settle_engine, settle_model
from fsdp_trainer.build.starting import training

__all__ = [
    "Loaded",
    "Parts",
    "assemble",
    "export",
    "load",
    "settle_engine",
    "settle_model",
    "training",
]
