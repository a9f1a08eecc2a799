"""Finds the files of the pretrained model that a run began with, which its exports copy."""

from __future__ import annotations

from fsdp_trainer.config.schema import Config
from fsdp_trainer.registry import MODELS, HasSource, SourceFiles
from fsdp_trainer.storage.checkpoint.format import SOURCE, Checkpoint
from fsdp_trainer.training.builder.base_model import config_on_base
from fsdp_trainer.training.builder.stored import Stored, open_stored, with_trust


def stored_source(stored: Stored, trusted: bool) -> SourceFiles | None:
    if stored.checkpoint is not None:
        return run_source(stored.checkpoint, trusted)
    return None if stored.config is None else new_source(stored.config, trusted)


def new_source(config: Config, trusted: bool, stored: Stored | None = None) -> SourceFiles | None:
    """Returns the files of the model that gives a run its first weights."""
    section, kind = config.model, MODELS[config.model.kind]
    if not isinstance(kind, HasSource):
        return None
    if section.init_from:
        stored = stored or open_stored(section.init_from)
        if source := stored_source(stored, trusted):
            return source
    return kind.open_source(with_trust(section, trusted))


def run_source(checkpoint: Checkpoint, trusted: bool) -> SourceFiles | None:
    """Returns the checkpoint's own copy or, where it has none, the original."""
    section = checkpoint.config.model
    kind = MODELS[section.kind]
    if isinstance(kind, HasSource) and (kept := checkpoint.part(SOURCE)):
        return kind.open_source(with_trust(section, trusted), kept)
    if checkpoint.holds_its_parts and checkpoint.manifest["base"] is None:
        return None
    return new_source(config_on_base(checkpoint), trusted)
