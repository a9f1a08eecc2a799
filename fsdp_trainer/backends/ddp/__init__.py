"""Keeps whole weights on every rank: one process, or torch's DDP with one reduction a step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsdp_trainer.costs import Sizes, StandIn, Traffic, ring, weight_bytes
from fsdp_trainer.registry import BACKENDS, METHODS, Ability, BackendKind

if TYPE_CHECKING:
    from fsdp_trainer.backends.setup import Setup
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Backend, LanguageModel


class DDPKind(BackendKind):
    name = "ddp"
    abilities = frozenset({Ability.MATRICES, Ability.OWN_STEP, Ability.FP8, Ability.PACKED})
    automatic = can_map = True

    def make(self, model: LanguageModel, setup: Setup) -> Backend:
        from fsdp_trainer.backends.ddp.backend import DDP

        return DDP(model, setup)

    def can(self, ability: Ability, world_size: int) -> bool:
        # With no peers there is nothing to reduce, so a gradient is final as soon as it exists.
        return world_size == 1 if ability is Ability.EARLY_GRADIENTS else ability in self.abilities

    def stand_in(self, config: Config, ranks: int) -> StandIn:
        """It is traced as one process, whose gradients stay allocated as DDP's buckets do."""
        only_buckets = ranks > 1 and config.accumulation(ranks) == 1
        return StandIn(1, gradients="kept" if only_buckets else "made")

    def traffic(self, config: Config, sizes: Sizes, ranks: int) -> Traffic:
        if not METHODS[config.gradient.mode].needs_optimizer:
            return Traffic()
        return Traffic(once=2 * ring(sizes.trainable * weight_bytes(config), ranks))


BACKENDS.register(DDPKind())
