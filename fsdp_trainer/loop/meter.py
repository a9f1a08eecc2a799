"""Turns steps into records. Numbers stay on the device until a record or a save needs them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TypeVar

import torch

from fsdp_trainer import hardware
from fsdp_trainer.contracts import DTYPES, Json, Stage, Totals, Update
from fsdp_trainer.errors import UserError
from fsdp_trainer.loop.collapse import collapse
from fsdp_trainer.loop.run import Run

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Skips:
    """Counts the steps that were skipped for non-finite values."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._counts = torch.zeros(3, dtype=torch.int64, device=run.world.device)
        self._counts[0] = run.progress.skipped

    def add(self, update: Update) -> None:
        skipped = update.skipped.to(self._counts.device, non_blocking=True)
        total, in_a_row, longest = self._counts
        in_a_row = (in_a_row + 1) * skipped
        self._counts = torch.stack((total + skipped, in_a_row, longest.maximum(in_a_row)))

    def check(self) -> bool:
        """Whether the latest step was applied. Raises if the run cannot go on."""
        config, progress = self._run.config, self._run.progress
        total, in_a_row, longest = self._counts.tolist()
        newly_skipped, progress.skipped = total - progress.skipped, total
        if longest and config.optim.in_backward:
            raise UserError(
                f"A gradient was not finite by step {progress.step}, and optim.in_backward had "
                "already applied it. Nothing was saved; lower optim.lr, and use --resume."
            )
        if longest >= config.train.max_skipped:
            raise UserError(
                f"{longest} steps in a row had a non-finite loss or gradient by step "
                f"{progress.step}, which is train.max_skipped or more. The last good checkpoint "
                "is kept; lower optim.lr or change the precision, and use --resume."
            )
        if newly_skipped:
            message = "Skipped %d step(s) with a non-finite loss or gradient, by step %d."
            logger.warning(message, newly_skipped, progress.step)
        return not in_a_row


class Meter:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._ceiling = hardware.matmul_ceiling(run.world.device, DTYPES[run.config.precision])
        self._latest: tuple[Stage, Totals, Update, Json] | None = None
        self._origin = perf_counter() - run.progress.elapsed_s
        self.skips, self._collapsed = Skips(run), False
        self.loss: float | None = None
        self.val_loss: float | None = None
        self._restart()

    def _restart(self) -> None:
        self._since, self._waited, self._tokens = perf_counter(), 0.0, 0

    def elapsed(self) -> float:
        return perf_counter() - self._origin

    def waiting_for(self, items: Iterable[T]) -> Iterator[T]:
        began = perf_counter()
        for item in items:
            self._waited += perf_counter() - began
            yield item
            began = perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluating and saving do not count against tok/s."""
        hardware.synchronize(self._run.world.device)
        began = perf_counter()
        try:
            yield
        finally:
            self._since += perf_counter() - began

    def add(self, stage: Stage, totals: Totals, update: Update, data: Json) -> None:
        self.skips.add(update)
        self._latest = (stage, totals, update, data)
        self._tokens += stage.rows * stage.length

    def log(self) -> None:
        """Record the latest step, unless that has been done. Raises if the run cannot go on."""
        try:
            self.skips.check()
        finally:
            self._report()

    def _report(self) -> None:
        if self._latest is None:
            return
        (stage, totals, update, data), self._latest = self._latest, None
        run, world = self._run, self._run.world
        self.loss = float(world.sum(totals.loss.clone()))
        values: Json = {"loss": self.loss}
        if totals.aux is not None:
            values["aux_loss"] = float(world.sum(totals.aux.clone()))
        values |= {"grad_norm": float(update.grad_norm), "lr": stage.lr}
        hardware.synchronize(world.device)
        seconds = perf_counter() - self._since
        peaks = hardware.peak_memory(world.device)
        values |= {
            "tok_per_s": self._tokens / seconds,
            "mfu": self._tokens / seconds * run.flops_per_token(stage) / self._ceiling / world.size,
            "peak_mem_bytes": max(world.gather(peaks.get("allocated", peaks["resident"]))),
            "data_wait": self._waited / seconds,
            "elapsed_s": self.elapsed(),
            "skipped": run.progress.skipped,
            "seq_len": stage.length,
        }
        stats = {key: world.sum(value.clone()) for key, value in totals.stats.items()}
        values |= run.backend.model.summarise(stats) if stats else {}
        if not self._collapsed and (sign := collapse(values, stage.rows * stage.length)):
            self._collapsed = True
            message = "Routing has collapsed at step %d: %s. See docs/moe.md for balancing."
            logger.warning(message, stage.step, sign)
        values |= {key: float(value) for key, value in update.metrics.items()}
        if run.config.log.every:
            run.report("train", values | data)
        self._restart()
