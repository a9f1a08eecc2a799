"""Balances a mixture of experts over the step's global batch, around any gradient method."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fsdp_trainer.contracts import (
    Accumulate,
    Backend,
    GradientMethod,
    LoadBalancer,
    MicroBatch,
    Output,
    StepPlan,
    Totals,
    Update,
)
from fsdp_trainer.distributed.world import World


@dataclass(frozen=True)
class Balanced:
    method: GradientMethod
    balancer: LoadBalancer
    world: World

    def step(
        self, backend: Backend, plan: StepPlan, accumulate: Accumulate
    ) -> tuple[Totals, Update]:
        if self.balancer.has_loss:
            accumulate = partial(self._with_global_counts, backend, plan.rows, accumulate)
        totals, update = self.method.step(backend, plan, accumulate)
        if self.balancer.has_bias and totals.stats and plan.lr:
            stats = {key: self.world.sum(value.clone()) for key, value in totals.stats.items()}
            self.balancer.update(stats, update.skipped)
        return totals, update

    def _with_global_counts(
        self,
        backend: Backend,
        rows: int,
        accumulate: Accumulate,
        work: Callable[[MicroBatch], Output],
    ) -> Totals:
        """Runs `work` with the whole step's counts.

        A lone micro-batch sums its counts as it runs. Several are counted in a pass before.
        """
        counted: list[Tensor] = []

        def first_pass(micro: MicroBatch) -> Output:
            real = int(micro.aux_weight > 0)  # A rank that runs short repeats a row.

            def note(counts: Tensor) -> Tensor:
                counted.append(counts * real)
                return counts

            if micro.last and not counted:
                with self.balancer.in_step(rows, lambda counts: self.world.sum(counts * real)):
                    return work(micro)
            with self.balancer.in_step(rows, note, only_counting=True):
                return backend.forward(micro)

        totals = accumulate(first_pass)
        if not counted:
            return totals
        counts = self.world.sum(torch.stack(counted).sum(0))
        with self.balancer.in_step(rows, lambda _: counts):
            return accumulate(work)
