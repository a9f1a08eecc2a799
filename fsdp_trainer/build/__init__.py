"""The only place that puts components together."""

from fsdp_trainer.build.assembly import Parts, assemble, build_model
from fsdp_trainer.build.exporting import export
from fsdp_trainer.build.loading import Loaded, load
from fsdp_trainer.build.resolve import resolve_engine, resolve_model
from fsdp_trainer.build.start import training

__all__ = [
    "Loaded",
    "Parts",
    "assemble",
    "build_model",
    "export",
    "load",
    "resolve_engine",
    "resolve_model",
    "training",
]
