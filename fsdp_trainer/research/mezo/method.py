"""MeZO takes two forward passes along one random direction, and no backward pass.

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
    Accumulate,
    Backend,
    Interrupted,
    ParamGroup,
    StepPlan,
    Totals,
    Update,
)
from fsdp_trainer.kernels.base import Cost, operator
from fsdp_trainer.research.noise import Noise, normal_table
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.tensors import derive_seed

_DEFAULT_EPS = 1e-3
# Drawing the noise for one piece: its launches, and the bytes moved and held for each element.
_DRAW = Cost(18, 90, scratch=16)


def _pieces(
    weight: Tensor, table: Tensor, seed: int, start: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields live pieces of a flat shard, each with its part of eps * z."""
    noise, size = Noise(table), spec(weight.device).piece
    for at in range(0, len(weight), size):
        piece = weight[at : at + size]
        yield piece, noise.between(seed, start + at, start + at + len(piece), weight.device)


def _cost(weight: Tensor, passes: int) -> Cost:
    """Counts the drawing and the `passes` after it, which each move at most three fp32 tensors."""
    count, size = len(weight), spec(weight.device).piece
    launches = -(-count // size) * (_DRAW.launches + passes)
    return Cost(launches, count * (_DRAW.bytes + 12 * passes), 0, min(count, size) * _DRAW.scratch)


@operator(
    fake=lambda *_: None,
    cost=lambda weight, *rest: _cost(weight, 4 if rest[-1] else 1),
    mutates=["weight"],
)
def mezo_move(weight: Tensor, table: Tensor, seed: int, start: int, times: int, shed: bool) -> None:
    """Adds `times` eps * z. With `shed`, first drops the bits that the move would push out."""
    for piece, move in _pieces(weight, table, seed, start):
        if shed:
            outward = move.copysign(piece)
            piece.add_(outward).sub_(outward)
        piece.add_(move, alpha=times)


@operator(
    fake=lambda *_: None,
    cost=lambda weight, *rest: _cost(weight, 4 if rest[-1] is None else 6),
    mutates=["weight"],
)
def mezo_update(
    weight: Tensor,
    table: Tensor,
    seed: int,
    start: int,
    rate: float,
    slope: Tensor,
    decay: Tensor | None,
) -> None:
    """Comes back from -eps * z, and takes the step."""
    for piece, move in _pieces(weight, table, seed, start):
        piece.add_(move)
        change = move.mul_(slope)
        if decay is not None:
            change += piece * decay
        # Not sub_(alpha=...): whether that fuses depends on where in a shard an element lies.
        piece.sub_(change.mul_(rate))


def _objective(totals: Totals) -> Tensor:
    return totals.loss if totals.aux is None else totals.loss + totals.aux


def _midpoint(a: Totals, b: Totals) -> Totals:
    """Returns what the unperturbed weights would give, to second order. Counts stay whole."""
    aux = None if a.aux is None or b.aux is None else (a.aux + b.aux) / 2
    carry = None
    if a.carry is not None and b.carry is not None:
        carry = {key: (value + b.carry[key]) / 2 for key, value in a.carry.items()}
    metrics = {key: (value + b.metrics[key]) / 2 for key, value in a.metrics.items()}
    return Totals((a.loss + b.loss) / 2, aux, a.stats, carry, metrics)


class MeZO:
    def __init__(self, config: GradientConfig, groups: Sequence[ParamGroup], seed: int) -> None:
        """Takes `groups` in the order of `StepPlan.rates`."""
        self._seed = seed
        self._eps = config.eps or _DEFAULT_EPS
        # At eps = 1e-3, fp32 adds multiples of this grid exactly to any weight below 16.
        grid = 2.0 ** (math.floor(math.log2(self._eps)) - 10)
        self._noise = Noise((normal_table() * (self._eps / grid)).round() * grid)
        self._groups = groups

    def _shards(
        self, backend: Backend, plan: StepPlan, rates: Mapping[str, float]
    ) -> Iterator[tuple[str, tuple[Tensor, Tensor, int, int]]]:
        """Yields each trained shard's name, and the arguments that both operators begin with."""
        for shard in backend.weights():
            if shard.name in rates:
                seed = derive_seed(self._seed, "mezo", plan.step, shard.name)
                table = self._noise.table(shard.data.device)
                yield shard.name, (shard.data.view(-1), table, seed, shard.start)
        backend.weights_changed()

    @torch.no_grad()
    def step(
        self, backend: Backend, plan: StepPlan, accumulate: Accumulate
    ) -> tuple[Totals, Update]:
        # Groups that are frozen while others train would only add noise to c.
        rates = {
            name: rate
            for group, rate in zip(self._groups, plan.rates, strict=True)
            for name in group.names
            if rate or not any(plan.rates)
        }
        decays = {name: group.weight_decay for group in self._groups for name in group.names}

        def move(times: int, shed: bool = False) -> None:
            for _, shard in self._shards(backend, plan, rates):
                mezo_move(*shard, times, shed)

        move(1, shed=True)
        side = 1
        try:
            ahead = accumulate(backend.forward)
            move(-2)
            side = -1
            behind = accumulate(backend.forward)
        except Interrupted:
            move(-side)
            raise

        c = (_objective(ahead) - _objective(behind)) / (2 * self._eps)
        if dist.is_initialized():
            dist.all_reduce(c)
        skipped = ~c.isfinite()
        slope, taken = torch.where(skipped, 0.0, c / self._eps), (~skipped).float()
        for name, shard in self._shards(backend, plan, rates):
            # Offloaded weights are on the host, which has to wait for c in any case.
            slope, taken = slope.to(shard[0].device), taken.to(shard[0].device)
            mezo_update(*shard, rates[name], slope, taken * decays[name] if decays[name] else None)
        return _midpoint(ahead, behind), Update(c.abs(), skipped)
