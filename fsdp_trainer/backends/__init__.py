"""The engines behind `contracts.Backend`. Each takes a meta model and gives it empty storage."""

from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.contracts import Backend, LanguageModel
from fsdp_trainer.transforms.blocks import tune_blocks

__all__ = ["Setup", "make_backend"]


def make_backend(model: LanguageModel, setup: Setup) -> Backend:
    tune_blocks(model, setup.config)
    # Imported on demand: DeepSpeed alone takes seconds.
    if setup.config.backend.name == "ddp":
        from fsdp_trainer.backends.ddp import DDP

        return DDP(model, setup)
    if setup.config.backend.name == "fsdp2":
        from fsdp_trainer.backends.fsdp2 import FSDP2

        return FSDP2(model, setup)
    from fsdp_trainer.backends.zero.engine import Zero

    return Zero(model, setup)
