"""Under FSDP2, each rank keeps some rows of every weight, and gathers one block at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsdp_trainer import costs
from fsdp_trainer.costs import Phases, Sizes, Traffic, ring, weight_bytes
from fsdp_trainer.registry import BACKENDS, Ability, BackendKind

if TYPE_CHECKING:
    from fsdp_trainer.backends.setup import Setup
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Backend, Json, LanguageModel


def _shards(config: Config, ranks: int) -> int:
    size = config.backend.shard_size
    return min(ranks, costs.GPUS_A_NODE) if size == "node" else size or ranks


class FSDP2Kind(BackendKind):
    name = "fsdp2"
    abilities = frozenset(Ability) - {Ability.OFFLOAD_OPTIMIZER}
    automatic = shards_weights = can_stay_gathered = True

    def make(self, model: LanguageModel, setup: Setup) -> Backend:
        from fsdp_trainer.backends.fsdp2.backend import FSDP2
        from fsdp_trainer.backends.fsdp2.streaming import StreamedFSDP2

        return (StreamedFSDP2 if setup.config.backend.offload == "all" else FSDP2)(model, setup)

    def can(self, ability: Ability, world_size: int) -> bool:
        if ability is not Ability.PACKED:
            return ability in self.abilities
        import torch

        # Older torch asks a parameter of bytes for a gradient: pytorch/pytorch#177844.
        return torch.__version__ >= "2.13"

    def layouts(self, world_size: int) -> dict[str, Json]:
        group = max(size for size in range(1, max(2, world_size)) if world_size % size == 0)
        return super().layouts(world_size) | {
            "fsdp2, shard_grad_op": {"name": "fsdp2", "reshard": False},
            "fsdp2, hybrid_shard": {"name": "fsdp2", "shard_size": group},
        }

    def memory(
        self, config: Config, model: LanguageModel, ranks: int, on_gpu: bool, traced: Phases
    ) -> tuple[Phases, Phases]:
        from fsdp_trainer.backends.fsdp2.streaming import separate_heads
        from fsdp_trainer.kernels.transfer import streams_update

        device, host = super().memory(config, model, ranks, on_gpu, traced)
        if config.backend.offload == "none" or not on_gpu:
            return device, host
        state = (costs.WEIGHTS, costs.GRADIENTS, costs.OPTIMIZER)
        for phase, usage in device.items():
            works_on_host = phase == costs.UPDATING and not streams_update(config)
            for kind in (*state, costs.BUFFERS) if works_on_host else state:
                host[phase][kind] += usage.pop(kind, 0)
        # The next block arrives, and the stream that reduces keeps its memory to itself.
        sizes = Sizes.of(model)
        head = sum(p.numel() for each in separate_heads(model) for p in each.parameters())
        passing = float(sizes.block + max(sizes.block, head, sizes.outside - head))
        if config.optim.in_backward:  # That stream also updates a weight, with its state.
            held = host[costs.TRAINING]
            passing += sizes.largest_trained * (1 + held[costs.OPTIMIZER] / held[costs.WEIGHTS])
        share = weight_bytes(config) / _shards(config, ranks)
        device[costs.TRAINING][costs.BUFFERS] += int(share * passing)
        return device, host

    def traffic(self, config: Config, sizes: Sizes, ranks: int) -> Traffic:
        backend, count, stored = config.backend, config.accumulation(ranks), weight_bytes(config)
        shards = _shards(config, ranks)
        # With `reshard`, every micro-batch gathers the blocks twice and the rest once.
        each, once = (2 * sizes.total - sizes.outside, 0) if backend.reshard else (0, sizes.total)
        width, gradient = 4 if config.precision == "fp32" else 2, stored * sizes.trainable
        offloads = backend.offload != "none"
        # A frozen weight has no master. Gradients leave, and later micro-batches fetch their sums.
        fetched = (count * each + once) * (width + (stored - width) * sizes.trainable / sizes.total)
        trips = 0 if config.optim.in_backward else 2 * count - 1 if shards == ranks else 1
        return Traffic(
            each=ring(width * each + gradient, shards),
            once=ring(width * once, shards) + 2 * ring(gradient / shards, ranks // shards),
            streamed=(fetched + trips * gradient) / shards / count if offloads else 0.0,
            waits=1 if offloads else 0,
        )


BACKENDS.register(FSDP2Kind())
