"""FSDP2: each rank keeps some rows of every weight, and gathers one block at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsdp_trainer import costs
from fsdp_trainer.costs import Phases, Sizes, Traffic, ring, weight_bytes
from fsdp_trainer.registry import BACKENDS, Ability, BackendKind

if TYPE_CHECKING:
    from fsdp_trainer.backends.setup import Setup
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Backend, Json, LanguageModel


class FSDP2Kind(BackendKind):
    name = "fsdp2"
    abilities = frozenset(Ability) - {Ability.OFFLOAD_OPTIMIZER}
    automatic = shards_weights = can_stay_gathered = True

    def make(self, model: LanguageModel, setup: Setup) -> Backend:
        from fsdp_trainer.backends.fsdp2.backend import FSDP2

        return FSDP2(model, setup)

    def layouts(self, world_size: int) -> dict[str, Json]:
        group = max(size for size in range(1, max(2, world_size)) if world_size % size == 0)
        return super().layouts(world_size) | {
            "fsdp2, shard_grad_op": {"name": "fsdp2", "reshard": False},
            "fsdp2, hybrid_shard": {"name": "fsdp2", "shard_size": group},
        }

    def memory(
        self, config: Config, model: LanguageModel, ranks: int, on_gpu: bool, traced: Phases
    ) -> tuple[Phases, Phases]:
        device, host = super().memory(config, model, ranks, on_gpu, traced)
        if config.backend.offload == "none":
            return device, host
        # With offload, the shards, their gradients and the update live in host memory.
        state = (costs.WEIGHTS, costs.GRADIENTS, costs.OPTIMIZER)
        for phase, usage in device.items():
            for kind in (*state, costs.BUFFERS) if phase == costs.UPDATING else state:
                host[phase][kind] += usage.pop(kind, 0)
        host[costs.TRAINING][costs.GRADIENTS] = max(u[costs.GRADIENTS] for u in host.values())
        # A unit's shard passes through the GPU on its way in, and its gradient on the way out.
        sizes = Sizes.of(model)
        device[costs.TRAINING][costs.BUFFERS] += 4 * (sizes.outside + sizes.block) // ranks
        return device, host

    def traffic(self, config: Config, sizes: Sizes, ranks: int) -> Traffic:
        backend, count, stored = config.backend, config.accumulation(ranks), weight_bytes(config)
        size = backend.shard_size
        shards = min(ranks, costs.GPUS_A_NODE) if size == "node" else size or ranks
        # With `reshard`, every micro-batch gathers the blocks twice and the rest once.
        each, once = (2 * sizes.total - sizes.outside, 0) if backend.reshard else (0, sizes.total)
        width, gradient = 4 if config.precision == "fp32" else 2, stored * sizes.trainable
        offloads = backend.offload != "none"
        return Traffic(
            each=ring(width * each + gradient, shards),
            once=ring(width * once, shards) + 2 * ring(gradient / shards, ranks // shards),
            bus=offloads * (stored * (count * each + once) + count * gradient) / shards,
            # A gradient that is to be added on the host is copied there synchronously.
            waits=offloads * (count - 1) * sizes.trained_tensors,
        )


BACKENDS.register(FSDP2Kind())
