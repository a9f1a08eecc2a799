"""The only place that puts components together."""

from fsdp_trainer.training.builder.assembly import Parts, assemble, build_model
from fsdp_trainer.training.builder.exporting import export
from fsdp_trainer.training.builder.loading import Loaded, load
from fsdp_trainer.training.builder.resolve import resolve_engine, resolve_model
from fsdp_trainer.training.builder.start import training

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
