"""Puts the components together, which no other package does.

To train, `start` finds a checkpoint (`checkpoints`), checks the config against it (`resume`), fills
in every `auto` (`resolve`, `data`, `adapter_tokens`), builds the model on a backend (`assembly`)
and writes the `run_folder`.

To use a trained model, `loading` and `exporting` open it with `stored`, which finds the frozen
weights under adapters with `base_model`. `source_files` finds what an export copies.
"""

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
