"""Judges a run whenever the host waits for the device anyway: to log, evaluate, save or end.

Every input is equal on all ranks, and so is every verdict. A step's loss says nothing about that
step's update, nor whether the weights or the data are at fault. For both, the weights are tried
on a batch that they handled well before.
"""

from __future__ import annotations

import logging
import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_trainer.contracts import Batch, StepPlan, Totals, Update
from fsdp_trainer.distributed.mesh import DATA
from fsdp_trainer.errors import UserError
from fsdp_trainer.training.loop.batches import Accumulator, own_rows
from fsdp_trainer.training.loop.inference import evaluating, zero_carry
from fsdp_trainer.training.loop.run import Run
from fsdp_trainer.training.loop.trend import Finding, Symptom

logger = logging.getLogger(__name__)

_CHUNK = 256
"""Steps whose losses share one tensor until they are read."""
_ZEROED = 1e-5
"""A loss this close to that of guessing comes from logits that are all zero."""


class Diverged(UserError):
    """Raised on all ranks together."""

    def __init__(self, finding: Finding, cause: str, can_roll_back: bool) -> None:
        super().__init__(f"The run diverged at step {finding.onset}: {finding.text}.\n{cause}")
        self.finding, self.can_roll_back = finding, can_roll_back


class _Seen(NamedTuple):
    plan: StepPlan
    batch: Batch
    loss: float = math.nan


class Health:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._guessing = run.objective.guessing_loss(run.backend.model.vocab_size)
        self._unread: list[Tensor] = []
        self._count = 0
        self._latest: _Seen | None = None
        self._reference: _Seen | None = None
        self._first: _Seen | None = None
        self._trial: tuple[tuple[int, int], float] = ((-1, 0), math.nan)
        self._bad_validation = False

    def add(self, plan: StepPlan, batch: Batch, totals: Totals, update: Update) -> None:
        if self._count % _CHUNK == 0:
            self._unread.append(torch.zeros(_CHUNK, 2, device=self._run.world.device))
        loss, skipped = self._unread[-1][self._count % _CHUNK]
        loss.copy_(totals.loss)
        skipped.copy_(update.skipped, non_blocking=True)
        self._count += 1
        if self._latest is None and self._run.progress.trend.onset is not None:
            self._first = _Seen(plan, batch)
        self._latest = _Seen(plan, batch)

    def check(self) -> bool:
        """Returns whether the latest step was good. Raises `Diverged`."""
        run, progress, trend = self._run, self._run.progress, self._run.progress.trend
        if not self._count:
            return trend.onset is None
        assert self._latest is not None
        steps = run.world.sum(torch.cat(self._unread)[: self._count]).tolist()
        self._unread, self._count = [], 0
        if skips := sum(bool(skipped) for _, skipped in steps):
            progress.skipped += skips
            message = "Skipped %d step(s) with a non-finite loss or gradient, by step %d."
            logger.warning(message, skips, progress.step)
        # Weights that were saved among bad steps had passed their trial, so they set the standard.
        if self._first and not self._reference and math.isfinite(steps[0][0]):
            self._reference = self._first._replace(loss=steps[0][0])
        self._first = None
        for step, (loss, skipped) in enumerate(steps, progress.step - len(steps) + 1):
            if finding := trend.add(run.config, step, loss, bool(skipped)):
                self._judge(finding)
        self._latest = self._latest._replace(loss=steps[-1][0])
        # An overflow of the loss scale says nothing against the batch.
        if trend.onset is None or (0 < trend.overflows == trend.skips and not trend.high):
            self._reference = self._latest
        return trend.onset is None

    def _judge(self, finding: Finding) -> None:
        # Half, because harder data also costs the weights some of what they knew.
        tolerated = self._run.config.train.spike_size / 2
        if finding.symptom is not Symptom.SPIKE or self._loss_rise() > tolerated:
            raise self._diverged(finding)
        logger.warning(
            "From step %d, %s. The weights still do well on earlier data, so the data has "
            "become harder, and the run goes on.",
            *(finding.onset, finding.text),
        )
        self._run.progress.trend.start_over()

    def _tried(self) -> float:
        """Returns the present weights' loss on the reference batch, or on the latest if there is
        none.

        After a good step only a blow-up is looked for, which one micro-batch on each rank shows.
        A few rows may be hard by chance, so what looks like one is tried on all of them.
        """
        run, seen = self._run, self._reference or self._latest
        assert seen is not None
        plan, is_good = seen.plan, run.progress.trend.onset is None
        rows = (
            min(plan.rows, plan.micro_rows * run.world.mesh.size(*DATA)) if is_good else plan.rows
        )
        if self._trial[0] != (run.progress.step, rows):
            loss = self._loss_on(seen, rows)
            above = loss - self._guessing
            if rows < plan.rows and (abs(above) < _ZEROED or above >= run.config.train.spike_size):
                loss = self._loss_on(seen, plan.rows)
            self._trial = (run.progress.step, rows), loss
        return self._trial[1]

    def _loss_on(self, seen: _Seen, rows: int) -> float:
        run, model, world = self._run, self._run.backend.model, self._run.world
        batch = seen.batch.map(lambda tensor: tensor[:rows])
        carry = zero_carry(model, len(own_rows(rows, world)), world)
        accumulate = Accumulator(
            world, batch, seen.plan.micro_rows, carry, 0, objective=run.objective
        )
        # A save must not wait for the compiler.
        eager = torch.compiler.set_stance if run.config.compile is True else nullcontext
        with evaluating(model), eager("eager_on_recompile"):
            return float(world.sum(accumulate(run.backend.forward).loss))

    def _loss_rise(self) -> float:
        """Returns how much that loss has risen, which is infinite if the forward pass overflows."""
        before = self._reference.loss if self._reference else self._run.progress.trend.best
        loss, guessing = self._tried(), self._guessing
        if before is None:
            return 0.0 if math.isfinite(loss) else math.inf
        # A norm turns squares that overflow into zeros, and so every logit too.
        flat = math.log(self._run.backend.model.vocab_size)  # DPO's ln 2 is no such sign.
        zeroed = abs(loss - flat) < _ZEROED and abs(before - flat) > 5e-3
        if zeroed or not math.isfinite(loss):
            return math.inf
        # A loss far above that of guessing varies in proportion, with dropout for one.
        return (loss - before) / max(1.0, before / guessing)

    def _damage(self) -> Finding | None:
        run, trend = self._run, self._run.progress.trend
        limit, rise = run.config.train.spike_size or math.inf, self._loss_rise()
        guessing = self._guessing
        # A good step is believed unless they blew up, since a model may differ in eval mode.
        believed = trend.onset is None and rise < math.inf and self._tried() < guessing + limit
        if rise < limit or believed:
            return None
        text = f"the weights after step {run.progress.step} give a loss of {self._tried():.4g}"
        if self._reference:
            text += f" on data that had {self._reference.loss:.4g}"
        return Finding(Symptom.WEIGHTS, trend.onset or run.progress.step, text)

    def _diverged(self, finding: Finding, can_roll_back: bool = True) -> Diverged:
        run, config = self._run, self._run.config
        wider = "precision=bf16 or fp32" if config.precision == "fp16" else "precision=fp32"
        precision = "" if config.precision == "fp32" else f", or try {wider}"
        skips = finding.symptom is Symptom.SKIPS and self._latest is not None
        if run.progress.trend.best is None and finding.onset == 1:
            cause = f"No step was ever applied. Check the first weights and the data{precision}."
        elif skips and self._loss_rise() < (config.train.spike_size or 1):
            cause = (
                "The weights still give a normal loss, so the likely cause is the data from that "
                f"step on, or an overflow. Look at that data{precision}."
            )
        else:
            rate = run.schedule.lr(max(1, finding.onset - 1))
            clip = "" if config.optim.clip or config.optim.in_backward else ", set optim.clip"
            cause = (
                f"The likely cause is too high a learning rate, which was {rate:.3g}, or else bad "
                f"data there. Lower optim.lr{clip} or lengthen optim.warmup{precision}."
            )
        return Diverged(finding, cause, can_roll_back)

    def has_tried(self) -> bool:
        return self._trial[0][0] == self._run.progress.step

    def may_save(self) -> bool:
        """Returns whether to save now a checkpoint that could wait for a better step."""
        if not self.check():
            return False
        if damage := self._damage():
            logger.warning("The checkpoint has to wait, because %s.", damage.text)
        return damage is None

    def validated(self, loss: float) -> None:
        self._bad_validation = not math.isfinite(loss)
        if self._bad_validation and self._latest and self._loss_rise() == math.inf:
            step = self._run.progress.step
            text = f"the validation loss at step {step} is not finite"
            onset = self._run.progress.trend.onset or step
            raise self._diverged(Finding(Symptom.WEIGHTS, onset, text))

    def require_sound(self, complete: bool, hurried: bool) -> None:
        """Raises if the last state has diverged.

        `hurried` trusts a good step, since a launcher may not wait long.
        """
        good, step, trend = self.check(), self._run.progress.step, self._run.progress.trend
        if complete and 2 * trend.deficit > step:
            raise self._diverged(trend.mostly_skipped(step))
        if self._latest is None:
            return
        if complete and trend.best is None and trend.overflows == step:
            logger.warning("No step was applied: fp16's loss scale had not yet come down enough.")
        if not (good and hurried) and (damage := self._damage()):
            # A run that had not been paused here might have recovered.
            raise self._diverged(damage, can_roll_back=complete)

    def require_validation(self) -> None:
        if self._bad_validation:
            raise UserError(
                f"The validation loss at step {self._run.progress.step} is not finite, although "
                "training did not diverge. Look at the validation data, and then run `eval`."
            )
