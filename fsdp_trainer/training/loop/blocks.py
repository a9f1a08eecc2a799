"""Computes the norms of each block's gradient and update from the ranks' shards."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import count

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import Backend, LanguageModel, Shard, Update
from fsdp_trainer.distributed.world import World
from fsdp_trainer.runtime.private.torch import foreach_norm
from fsdp_trainer.tensors import named_parameters

SAMPLE = 8192
"""Elements of each weight that are kept across a step. All of them would double the weights."""


def _labels(model: LanguageModel) -> dict[str, str]:
    """Returns the part of the model that each trainable weight belongs to."""
    labels = {m.weight: "embedding" for m in model.modules() if isinstance(m, nn.Embedding)}
    for index, block in reversed(list(enumerate(model.blocks()))):
        labels |= dict.fromkeys(block.parameters(), f"block_{index}")
    params = named_parameters(model).items()
    return {name: labels.get(param, "other") for name, param in params if param.requires_grad}


@cache
def _stride(size: int) -> int:
    """Returns a stride with no factor in common with the shape, so that the sample favours no row
    or column.
    """
    return next(n for n in count(max(1, -(-size // SAMPLE))) if math.gcd(n, size) == 1)


def _sample(shard: Shard) -> Tensor:
    """Returns a view of the shard's part of a sample that depends on the whole shape alone."""
    stride = _stride(math.prod(shard.shape))
    return shard.data.view(-1)[-shard.start % stride :: stride]


def _read(norms: Mapping[str, Tensor]) -> dict[str, float]:
    """Waits once for each device: resident blocks and streamed ones lie apart."""
    values: dict[str, float] = {}
    for device in dict.fromkeys(norm.device for norm in norms.values()):
        there = {name: norm for name, norm in norms.items() if norm.device == device}
        values |= zip(there, torch.stack(list(there.values())).tolist(), strict=True)
    return values


class BlockNorms:
    def __init__(self, backend: Backend, world: World) -> None:
        self._backend, self._world, self._labels = backend, world, _labels(backend.model)
        held = [(shard.name, shard.start, shard.stop) for shard in self._shards()]
        holders = Counter(one for each in world.gather(held) for one in each)
        self._replicas = {one[0]: holders[one] for one in held}
        self._before: dict[str, Tensor] = {}

    def _shards(self) -> list[Shard]:
        return [s for s in self._backend.weights() if s.name in self._labels and s.data.numel()]

    def before_step(self) -> None:
        samples = ((shard.name, _sample(shard)) for shard in self._shards())
        self._before = {name: sample.clone() for name, sample in samples if len(sample)}

    def _moves(self) -> dict[str, float]:
        """Returns each shard's estimated norm of change since `before_step`."""
        before, self._before = self._before, {}
        shards = {shard.name: shard for shard in self._shards() if shard.name in before}
        moves = [before[name].sub_(_sample(shard)) for name, shard in shards.items()]
        norms = foreach_norm(moves, 2, torch.float32) if moves else []
        found = _read(dict(zip(shards, norms, strict=True)))
        sizes = {name: math.prod(shard.shape) for name, shard in shards.items()}
        return {
            n: found[n] * math.sqrt(size / -(-size // _stride(size))) for n, size in sizes.items()
        }

    def _by_block(self, norms: Mapping[str, float]) -> dict[str, float]:
        """Computes whole blocks' norms from those of each rank's shards."""
        mine: dict[str, float] = defaultdict(float)
        for name, norm in norms.items():
            mine[self._labels[name]] += norm * norm / self._replicas.get(name, 1)
        ranks = self._world.gather(mine)
        labels = [k for k in dict.fromkeys(self._labels.values()) if any(k in r for r in ranks)]
        return {label: math.sqrt(sum(rank[label] for rank in ranks)) for label in labels}

    def after_step(self, update: Update) -> dict[str, float]:
        """Returns the values for the record of the step that followed `before_step`."""
        moves, norm = self._moves(), float(update.grad_norm)
        if not math.isfinite(norm):
            return {}
        grads = self._by_block(_read(update.grad_norms))
        # A backend may have measured the gradient with its loss scale, or after clipping.
        scale = norm / (math.hypot(*grads.values()) or 1)
        return {f"grad_norm/{label}": value * scale for label, value in grads.items()} | {
            f"update_norm/{label}": value for label, value in self._by_block(moves).items()
        }
