"""Tells divergence from spikes and skipped steps, given each step's loss.

It looks at one step at a time, so what it finds does not depend on how often losses are read.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

from fsdp_trainer.config.schema import Config

SMOOTHING = 0.05
"""A step's weight in the running mean of the loss."""
SCALE_SEARCH = 64
"""Overflows in a row that fp16 may need to find its loss scale: 2**32 halved every other step."""
SKIP_WINDOWS = 4
"""Skipped steps may outnumber the others by this many times `train.max_skipped`."""


class Symptom(Enum):
    SKIPS = "skipped steps"
    SPIKE = "high loss"
    WEIGHTS = "damaged weights"


@dataclass(frozen=True)
class Finding:
    symptom: Symptom
    onset: int
    """The first step that showed it."""
    text: str


@dataclass
class Trend:
    """A checkpoint stores these fields."""

    mean: float | None = None
    """The running mean of the good steps' losses."""
    best: float | None = None
    """Its lowest value so far."""
    onset: int | None = None
    """The first step after the last good one, if there is any."""
    high: int = 0
    """Steps since then whose loss was far above `best`."""
    skips: int = 0
    """Steps in a row that were skipped."""
    overflows: int = 0
    """Those of them that only lowered fp16's loss scale."""
    deficit: int = 0
    """By how many the skipped steps outnumber the others since `deficit_onset`."""
    deficit_onset: int = 0

    def add(self, config: Config, step: int, loss: float, skipped: bool) -> Finding | None:
        train, finite = config.train, math.isfinite(loss)
        ceiling = math.inf if self.best is None else self.best + (train.spike_size or math.inf)
        high = finite and loss > ceiling
        searching = config.precision == "fp16" and finite and self.overflows < SCALE_SEARCH
        self.overflows = self.overflows + searching if skipped else 0
        self.skips = self.skips + 1 if skipped else 0
        if not self.deficit:
            self.deficit_onset = step
        self.deficit = self.deficit + (not searching) if skipped else max(0, self.deficit - 1)
        if finite and not (skipped or high):
            self.mean = loss if self.mean is None else self.mean + SMOOTHING * (loss - self.mean)
            self.best = self.mean if self.best is None else min(self.best, self.mean)
            self.onset, self.high = None, 0
            return None
        self.onset, self.high = self.onset or step, self.high + high
        if skipped and config.optim.in_backward:
            text = "a gradient was not finite, and optim.in_backward had already applied it"
            return Finding(Symptom.WEIGHTS, self.onset, text)
        if self.skips - self.overflows >= train.max_skipped:
            text = f"{self.skips} steps in a row had a non-finite loss or gradient"
            return Finding(Symptom.SKIPS, self.onset, f"{text} (train.max_skipped)")
        if self.deficit >= SKIP_WINDOWS * train.max_skipped:
            return self.mostly_skipped(step)
        if self.high >= train.spike_steps:
            text = (
                f"the loss went from {self.best:.4g} to {loss:.4g}, and was over "
                f"train.spike_size={train.spike_size:g} too high for {self.high} steps"
            )
            return Finding(Symptom.SPIKE, self.onset, text)
        return None

    def mostly_skipped(self, step: int) -> Finding:
        steps = step - self.deficit_onset + 1
        text = f"{(steps + self.deficit) // 2} of {steps} steps had a non-finite loss or gradient"
        return Finding(Symptom.SKIPS, self.deficit_onset, text)

    def start_over(self) -> None:
        """Take the next loss as the normal one."""
        self.mean, self.best, self.onset, self.high = None, None, None, 0
