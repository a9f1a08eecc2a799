"""FSDP2: each rank keeps some rows of every weight, and gathers one block at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsdp_trainer.registry import BACKENDS, Ability, BackendKind

if TYPE_CHECKING:
    from fsdp_trainer.backends.setup import Setup
    from fsdp_trainer.contracts import Backend, Json, LanguageModel


class FSDP2Kind(BackendKind):
    name = "fsdp2"
    abilities = frozenset(Ability) - {Ability.OFFLOAD_OPTIMIZER}
    automatic = shards_weights = True

    def make(self, model: LanguageModel, setup: Setup) -> Backend:
        from fsdp_trainer.backends.fsdp2.backend import FSDP2

        return FSDP2(model, setup)

    def layouts(self, world_size: int) -> dict[str, Json]:
        group = max(size for size in range(1, max(2, world_size)) if world_size % size == 0)
        return super().layouts(world_size) | {
            "fsdp2, shard_grad_op": {"name": "fsdp2", "reshard": False},
            "fsdp2, hybrid_shard": {"name": "fsdp2", "shard_size": group},
        }


BACKENDS.register(FSDP2Kind())
