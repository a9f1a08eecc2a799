"""Registers DeepSpeed's ZeRO-1, 2 and 3."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsdp_trainer.costs import Phases, Sizes, StandIn, Traffic
from fsdp_trainer.registry import BACKENDS, Ability, BackendKind

if TYPE_CHECKING:
    from fsdp_trainer.backends.setup import Setup
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Backend, LanguageModel


class ZeroKind(BackendKind):
    library = "deepspeed"

    def __init__(self, stage: int) -> None:
        self.name, self.stage = f"zero{stage}", stage
        # Stage 1 does nothing that stage 2 cannot.
        self.automatic, self.shards_weights = stage > 1, stage == 3
        self.abilities = frozenset({Ability.MATRICES, Ability.OFFLOAD_OPTIMIZER})
        if stage == 3:
            self.abilities |= {Ability.OFFLOAD_ALL}

    def make(self, model: LanguageModel, setup: Setup) -> Backend:
        from fsdp_trainer.backends.zero.backend import Zero

        if not setup.groups and not self.shards_weights:
            # Stages 1 and 2 partition only what training needs.
            return BACKENDS["ddp"].make(model, setup)
        return Zero(model, setup)

    def stand_in(self, config: Config, ranks: int) -> StandIn:
        """It is traced as DDP on 16-bit weights, without autocast. costs.py adds ZeRO's state."""
        narrow = "fp8_pure" if config.precision == "fp8" else "bf16_pure"
        changes = {
            "backend": {"name": "ddp"},
            "precision": "fp32" if config.precision == "fp32" else narrow,
            "optim": {"name": "sgd", "momentum": 0, "grokfast": 0},
        }
        return StandIn(1, changes, "made" if self.stage == 1 else "dropped")

    def memory(
        self, config: Config, model: LanguageModel, ranks: int, on_gpu: bool, traced: Phases
    ) -> tuple[Phases, Phases]:
        from fsdp_trainer.backends.zero.costs import memory

        return memory(config, model, ranks, on_gpu, traced)

    def traffic(self, config: Config, sizes: Sizes, ranks: int) -> Traffic:
        from fsdp_trainer.backends.zero.costs import traffic

        return traffic(config, sizes, ranks, self.stage)


for _stage in (1, 2, 3):
    BACKENDS.register(ZeroKind(_stage))
