"""Changes to a meta model before a backend takes it, in the one order that works."""

from __future__ import annotations

from collections.abc import Callable

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.transforms.adapters import add_adapters
from fsdp_trainer.transforms.blocks import checkpoint_blocks, compile_blocks
from fsdp_trainer.transforms.fp8 import use_fp8
from fsdp_trainer.transforms.offload import offload_block_inputs
from fsdp_trainer.transforms.quantised import quantise_base

TRANSFORMS: list[Callable[[LanguageModel, Config], None]] = [
    # Layers are replaced first, so that what wraps a block sees its final layers.
    lambda model, config: add_adapters(model, config.adapter),
    quantise_base,
    use_fp8,
    checkpoint_blocks,
    # After that, so that the compiler schedules the recomputation too.
    compile_blocks,
    # Outside compiled code, which cannot hold hooks for saved tensors.
    offload_block_inputs,
]
"""Each changes the model in place, or does nothing if the config does not ask for it."""


def transform(model: LanguageModel, config: Config) -> LanguageModel:
    for change in TRANSFORMS:
        change(model, config)
    return model
