"""Under FSDP2, each rank keeps some rows of every weight, and gathers one block at a time."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from fsdp_trainer import costs
from fsdp_trainer.costs import Held, Phases, Sizes, Traffic, ring, weight_bytes
from fsdp_trainer.registry import BACKENDS, Ability, BackendKind

if TYPE_CHECKING:
    from fsdp_trainer.backends.setup import Setup
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Backend, Json, LanguageModel


def _shards(config: Config, ranks: int) -> int:
    size = config.backend.shard_size
    return min(ranks, costs.GPUS_A_NODE) if size == "node" else size or ranks


@lru_cache(maxsize=1)  # A search asks hundreds of times.
def _sizes_and_head(model: LanguageModel) -> tuple[Sizes, Held]:
    from fsdp_trainer.backends.fsdp2.streaming import separate_heads

    return Sizes.of(model), Held.of(separate_heads(model))


class FSDP2Kind(BackendKind):
    name = "fsdp2"
    abilities = frozenset(Ability) - {Ability.OFFLOAD_OPTIMIZER}
    automatic = shards_weights = can_stay_gathered = can_keep_blocks = can_map = True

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

    def mapped_bytes(self, config: Config, sizes: Sizes, ranks: int, on_gpu: bool) -> int:
        return super().mapped_bytes(config, sizes, ranks, on_gpu) // _shards(config, ranks)

    def memory(
        self, config: Config, model: LanguageModel, ranks: int, on_gpu: bool, traced: Phases
    ) -> tuple[Phases, Phases]:
        """The trace has no resident blocks, so that one serves for any number of them."""
        from fsdp_trainer.kernels.transfer import streams_update

        device, host = super().memory(config, model, ranks, on_gpu, traced)
        if config.backend.offload == "none" or not on_gpu:
            return device, host
        (sizes, head), shards = _sizes_and_head(model), _shards(config, ranks)
        blocks, training = sizes.held_by_block or (Held(),), device[costs.TRAINING]
        # The next block arrives, and the stream that reduces keeps its memory to itself. A frozen
        # head or embedding has no gradient, but arrives beside the memory that it is gathered in.
        ends = (part.stored_bytes(config) for part in (head, sizes.held_outside - head))
        gradient = weight_bytes(config) * max(block.trained for block in blocks)
        passing = float(max(block.stored_bytes(config) for block in blocks) + max(gradient, *ends))
        if config.optim.in_backward:  # That stream also updates a weight, with its state.
            state = training[costs.OPTIMIZER] / training[costs.WEIGHTS]
            passing += weight_bytes(config) * sizes.largest_trained * (1 + state)
        training[costs.BUFFERS] += int(passing / shards)

        streamed = sizes.streamed(config)
        resident = (sizes.held - streamed).stored_bytes(config) / shards
        shares = dict.fromkeys(
            (costs.GRADIENTS, costs.OPTIMIZER), streamed.trained / sizes.trainable
        )
        shares[costs.WEIGHTS] = max(0, 1 - resident / training[costs.WEIGHTS])
        staged = max(
            (b.frozen_bytes(config) for b in self._staged(config, sizes, ranks)), default=0
        )
        for phase, usage in device.items():
            works_on_host = phase == costs.UPDATING and not streams_update(config)
            for kind, share in (shares | {costs.BUFFERS: works_on_host}).items():
                host[phase][kind] += (leaving := round(share * usage[kind]))
                usage[kind] -= leaving
            host[phase][costs.BUFFERS] += costs.STAGING_BUFFERS * staged
        return device, host

    def _staged(self, config: Config, sizes: Sizes, ranks: int) -> tuple[Held, ...]:
        """Returns the blocks that pass through pinned buffers of ours, rather than the driver's."""
        stages = _shards(config, ranks) == 1 and self.mapped_bytes(config, sizes, ranks, True)
        return sizes.held_by_block[config.backend.resident_blocks :] if stages else ()

    def traffic(self, config: Config, sizes: Sizes, ranks: int) -> Traffic:
        backend, count, stored = config.backend, config.accumulation(ranks), weight_bytes(config)
        shards, width = _shards(config, ranks), costs.compute_bytes(config)

        def gatherings(part: Held) -> tuple[Held, Held]:
            """With `reshard`, every micro-batch gathers the blocks twice and the rest once."""
            return (part + part - sizes.held_outside, Held()) if backend.reshard else (Held(), part)

        gradient = stored * sizes.trainable
        each, once = (part.gathered(width) for part in gatherings(sizes.held))
        sent = Traffic(
            each=ring(each + gradient, shards),
            once=ring(once, shards) + 2 * ring(gradient / shards, ranks // shards),
        )
        if backend.offload == "none":
            return sent
        often, seldom = gatherings(streamed := sizes.streamed(config))
        fetched = often.stored_bytes(config) + seldom.stored_bytes(config) / count
        frozen = often.frozen_bytes(config) + seldom.frozen_bytes(config) / count
        # Gradients leave, and later micro-batches fetch their sums.
        trips = 0 if config.optim.in_backward else 2 * count - 1 if shards == ranks else 1
        fetches = 2 * count if backend.reshard else 1
        return replace(
            sent,
            streamed=(fetched + trips * stored * streamed.trained / count) / shards,
            staged=frozen / shards if self.mapped_bytes(config, sizes, ranks, True) else 0,
            ends=sizes.held_outside.stored_bytes(config)
            / shards
            / (1 if backend.reshard else count),
            resident=1 - streamed.stored_bytes(config) / sizes.held.stored_bytes(config),
            waits=1 + fetches * len(self._staged(config, sizes, ranks)),
        )


BACKENDS.register(FSDP2Kind())
