"""DeepSpeed's ZeRO-1, 2 and 3."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsdp_trainer.registry import BACKENDS, Ability, BackendKind

if TYPE_CHECKING:
    from fsdp_trainer.backends.setup import Setup
    from fsdp_trainer.contracts import Backend, LanguageModel


class ZeroKind(BackendKind):
    library = "deepspeed"

    def __init__(self, stage: int) -> None:
        self.name, self.stage = f"zero{stage}", stage
        # Stage 1 does nothing that stage 2 cannot.
        self.automatic, self.shards_weights = stage > 1, stage == 3
        self.abilities = frozenset({Ability.OFFLOAD_OPTIMIZER})
        if stage == 3:
            self.abilities |= {Ability.OFFLOAD_ALL}

    def make(self, model: LanguageModel, setup: Setup) -> Backend:
        from fsdp_trainer.backends.zero.backend import Zero

        return Zero(model, setup)


for _stage in (1, 2, 3):
    BACKENDS.register(ZeroKind(_stage))
