"""Whole weights on every rank: one process, or torch's DDP with one reduction a step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsdp_trainer.registry import BACKENDS, Ability, BackendKind

if TYPE_CHECKING:
    from fsdp_trainer.backends.setup import Setup
    from fsdp_trainer.contracts import Backend, LanguageModel


class DDPKind(BackendKind):
    name = "ddp"
    abilities = frozenset({Ability.MATRICES, Ability.OWN_STEP})
    automatic = True

    def make(self, model: LanguageModel, setup: Setup) -> Backend:
        from fsdp_trainer.backends.ddp.backend import DDP

        return DDP(model, setup)

    def can(self, ability: Ability, world_size: int) -> bool:
        # With no peers there is nothing to reduce, so a gradient is final as soon as it exists.
        return world_size == 1 if ability is Ability.EARLY_GRADIENTS else ability in self.abilities


BACKENDS.register(DDPKind())
