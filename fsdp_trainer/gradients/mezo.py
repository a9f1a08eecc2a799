"""MeZO: two forward passes along one random direction, and no backward pass.

The weights are moved in place, and the direction is drawn again each time it is needed. Plain
floating-point moves would not come back to where they began, so a step that is interrupted and
taken again would differ from one that is not. Here the moves lie on a grid, and each weight first
sheds the last bits that its move would push out; every later sum is then exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_trainer.config.gradient import GradientConfig
from fsdp_trainer.contracts import (
    Backend,
    Interrupted,
    LanguageModel,
    ParamGroup,
    Stage,
    Sweep,
    Totals,
    Update,
)
from fsdp_trainer.gradients.noise import Noise, normal_table
from fsdp_trainer.tensors import derive_seed

# Pieces stay in a CPU's cache; a GPU prefers fewer launches.
_PIECE_ELEMENTS = {"cpu": 1 << 17}


def _objective(totals: Totals) -> Tensor:
    return totals.loss if totals.aux is None else totals.loss + totals.aux


def _midpoint(a: Totals, b: Totals) -> Totals:
    """What the unperturbed weights would give, to second order. Counts stay whole."""
    aux = None if a.aux is None or b.aux is None else (a.aux + b.aux) / 2
    carry = None
    if a.carry is not None and b.carry is not None:
        carry = {key: (value + b.carry[key]) / 2 for key, value in a.carry.items()}
    return Totals((a.loss + b.loss) / 2, aux, a.stats, carry)


class MeZO:
    def __init__(
        self, config: GradientConfig, model: LanguageModel, groups: Sequence[ParamGroup], seed: int
    ) -> None:
        """`groups` are in the order of `Stage.rates`."""
        self._model = model
        self._seed = seed
        self._eps = config.effective_eps
        # At eps = 1e-3, fp32 adds multiples of this grid exactly to any weight below 16.
        grid = 2.0 ** (math.floor(math.log2(self._eps)) - 10)
        self._noise = Noise((normal_table() * (self._eps / grid)).round() * grid)
        self._groups = groups

    def _moves(
        self, backend: Backend, stage: Stage, rates: Mapping[str, float]
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Live pieces of this rank's weights, each with its name and its part of eps * z."""
        for shard in backend.weights():
            if shard.name not in rates:
                continue
            seed = derive_seed(self._seed, "mezo", stage.step, shard.name)
            flat = shard.data.view(-1)
            size = _PIECE_ELEMENTS.get(flat.device.type, 1 << 23)
            for at in range(0, len(flat), size):
                piece, start = flat[at : at + size], shard.start + at
                move = self._noise.between(seed, start, start + len(piece), flat.device)
                yield shard.name, piece, move
        self._model.weights_changed()

    @torch.no_grad()
    def step(self, backend: Backend, stage: Stage, sweep: Sweep) -> tuple[Totals, Update]:
        # Groups that are frozen while others train would only add noise to c.
        rates = {
            name: rate
            for group, rate in zip(self._groups, stage.rates, strict=True)
            for name in group.names
            if rate or not any(stage.rates)
        }
        decays = {name: group.weight_decay for group in self._groups for name in group.names}

        for _, weight, move in self._moves(backend, stage, rates):
            outward = move.copysign(weight)
            weight.add_(outward).sub_(outward).add_(move)
        side = 1
        try:
            ahead = sweep(backend.forward)
            for _, weight, move in self._moves(backend, stage, rates):
                weight.sub_(move, alpha=2)
            side = -1
            behind = sweep(backend.forward)
        except Interrupted:
            for _, weight, move in self._moves(backend, stage, rates):
                weight.sub_(move, alpha=side)
            raise

        c = (_objective(ahead) - _objective(behind)) / (2 * self._eps)
        if dist.is_initialized():
            dist.all_reduce(c)
        skipped = ~c.isfinite()
        slope, taken = torch.where(skipped, 0.0, c / self._eps), (~skipped).float()
        for name, weight, move in self._moves(backend, stage, rates):
            # Offloaded weights are on the host, which has to wait for c in any case.
            slope, taken = slope.to(weight.device), taken.to(weight.device)
            weight.add_(move)
            change = move.mul_(slope)
            if decays[name]:
                change += weight * (taken * decays[name])
            # Not sub_(alpha=...): whether that fuses depends on where in a shard an element lies.
            weight.sub_(change.mul_(rates[name]))
        return _midpoint(ahead, behind), Update(c.abs(), skipped)
