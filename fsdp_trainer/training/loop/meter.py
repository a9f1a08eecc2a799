"""Turns steps into records. Numbers stay on the device until a record or a save needs them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TypeVar

from fsdp_trainer.contracts import (
    DTYPES,
    Accumulate,
    Batch,
    Json,
    MicroBatch,
    Output,
    StepPlan,
    Totals,
    Update,
)
from fsdp_trainer.runtime import hardware
from fsdp_trainer.training.loop import timing
from fsdp_trainer.training.loop.blocks import BlockNorms
from fsdp_trainer.training.loop.collapse import collapse
from fsdp_trainer.training.loop.health import Health
from fsdp_trainer.training.loop.run import Run

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Meter:
    def __init__(self, run: Run) -> None:
        self._run, self._first_step, log = run, run.progress.step + 1, run.config.log
        self._ceiling = hardware.matmul_ceiling(run.world.device, DTYPES[run.config.precision])
        self._norms = BlockNorms(run.backend, run.world) if log.every and log.block_norms else None
        self._latest: tuple[StepPlan, Totals, Update, Json] | None = None
        self._origin = perf_counter() - run.progress.elapsed_s
        self._laps, self._collapsed = timing.Laps(run.world), False
        self.health = Health(run)
        self.loss: float | None = None
        self.val_loss: float | None = None
        self._restart()

    def _restart(self) -> None:
        self._since, self._waited, self._tokens, self._steps = perf_counter(), 0.0, 0, 0

    def elapsed(self) -> float:
        return perf_counter() - self._origin

    def is_due(self, step: int) -> bool:
        """A run with no records is still judged now and then."""
        interval = self._run.config.log.every or self._run.config.train.max_skipped
        return step in (self._first_step, self._run.schedule.last_step) or step % interval == 0

    def waiting_for(self, items: Iterable[T]) -> Iterator[T]:
        began = perf_counter()
        for item in items:
            self._waited += perf_counter() - began
            self._laps.lap(timing.DATA)
            yield item
            self._laps.lap(timing.OTHER)
            began = perf_counter()

    def begin_step(self, plan: StepPlan) -> bool:
        """Returns whether the step's record will have each block's norms."""
        measured = False
        if self._norms is not None and (measured := self.is_due(plan.step)):
            self._norms.before_step()
        self._laps.lap(timing.OTHER)
        return measured

    def timed(self, accumulate: Accumulate) -> Accumulate:
        """Counts all that a gradient method does outside `accumulate` as the optimizer's time."""

        def timed_accumulate(work: Callable[[MicroBatch], Output]) -> Totals:
            self._laps.lap(timing.OPTIMIZER)
            totals = accumulate(work)
            self._laps.lap(timing.COMPUTE)
            return totals

        return timed_accumulate

    @contextmanager
    def paused(self, activity: str) -> Iterator[None]:
        """Evaluating and saving do not count against tok/s."""
        self._laps.lap(timing.OTHER)
        hardware.synchronize(self._run.world.device)
        began = perf_counter()
        try:
            yield
        finally:
            self._since += perf_counter() - began
            self._laps.lap(activity)

    def add(self, plan: StepPlan, batch: Batch, totals: Totals, update: Update, data: Json) -> None:
        self._laps.lap(timing.OPTIMIZER)
        self.health.add(plan, batch, totals, update)
        self._latest = (plan, totals, update, data)
        self._tokens += self._run.objective.tokens(batch)
        self._steps += 1

    def log(self) -> None:
        """Record the latest step, unless that has been done. Raises if the run has diverged."""
        try:
            self.health.check()
        finally:
            self._report()

    def _speed(self, plan: StepPlan) -> Json:
        run, world = self._run, self._run.world
        self._laps.lap(timing.OTHER)
        hardware.synchronize(world.device)
        seconds = perf_counter() - self._since
        peaks = hardware.peak_memory(world.device)
        return {
            "tok_per_s": self._tokens / seconds,
            "mfu": self._tokens / seconds * run.flops_per_token(plan) / self._ceiling / world.size,
            "peak_mem_bytes": max(world.gather(peaks.get("allocated", peaks["resident"]))),
            "data_wait": self._waited / seconds,
            "elapsed_s": self.elapsed(),
        }

    def _statistics(self, plan: StepPlan, totals: Totals) -> Json:
        stats = {key: self._run.world.sum(value.clone()) for key, value in totals.stats.items()}
        values = self._run.backend.model.summarise(stats) if stats else {}
        if not self._collapsed and (sign := collapse(values, plan.rows * plan.length)):
            self._collapsed = True
            message = "Routing has collapsed at step %d: %s. See docs/models.md for balancing."
            logger.warning(message, plan.step, sign)
        return values

    def _report(self) -> None:
        if self._latest is None:
            return
        (plan, totals, update, data), self._latest = self._latest, None
        run, world = self._run, self._run.world
        self.loss = float(world.sum(totals.loss.clone()))
        values: Json = {"loss": self.loss}
        if totals.aux is not None:
            values["aux_loss"] = float(world.sum(totals.aux.clone()))
        values |= {key: float(world.sum(value.clone())) for key, value in totals.metrics.items()}
        values |= {"grad_norm": float(update.grad_norm), "lr": plan.lr, **self._speed(plan)}
        values |= {"skipped": run.progress.skipped, "seq_len": plan.length}
        values |= self._statistics(plan, totals) | self._laps.take(self._steps)
        values |= {key: float(value) for key, value in update.metrics.items()}
        if self._norms is not None and plan.measured:
            values |= self._norms.after_step(update)
        if run.config.log.every:
            run.report("train", values | data)
        self._restart()
