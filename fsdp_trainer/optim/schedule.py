"""From a step's number to its learning rates and the shape of its batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import ParamGroup, StepPlan

GROWTH = ((20, 8), (45, 4), (70, 2), (100, 1))
"""Until this percentage of the run, sequences are this many times shorter."""


@dataclass(frozen=True)
class Schedule:
    config: Config
    total_steps: int
    groups: Sequence[ParamGroup] = ()
    blocks: int = 0

    @property
    def warmup_steps(self) -> int:
        warmup = self.config.optim.warmup
        return math.ceil(round(warmup * self.total_steps, 6)) if warmup < 1 else round(warmup)

    @property
    def last_step(self) -> int:
        return min(self.total_steps, self.config.train.stop_after or self.total_steps)

    def lr(self, step: int) -> float:
        optim, warmup = self.config.optim, self.warmup_steps
        if step <= warmup:
            return optim.lr * step / warmup
        start = warmup
        if optim.schedule == "wsd":
            start = max(warmup, self.total_steps - round(optim.decay_share * self.total_steps))
        if optim.schedule == "constant" or step <= start:
            return optim.lr
        done = (step - 1 - start) / (self.total_steps - start)
        left = (1 + math.cos(math.pi * done)) / 2 if optim.schedule == "cosine" else 1 - done
        return optim.lr * (optim.final_lr_ratio + (1 - optim.final_lr_ratio) * left)

    def _is_frozen(self, group: ParamGroup, step: int) -> bool:
        """Each stage unfreezes an equal share of the blocks, and the last the embeddings too."""
        stages = self.config.optim.unfreeze_stages
        stage = (step - 1) * stages // self.total_steps + 1
        return stage < stages and group.depth >= max(1, math.ceil(self.blocks * stage / stages))

    def plan(self, step: int) -> StepPlan:
        train, lr, split = self.config.train, self.lr(step), 1
        if train.length_growth:
            split = next(n for until, n in GROWTH if (step - 1) * 100 < until * self.total_steps)
        return StepPlan(
            step=step,
            progress=(step - 1) / self.total_steps,
            lr=lr,
            rates=tuple(0.0 if self._is_frozen(g, step) else lr * g.lr_scale for g in self.groups),
            rows=train.global_batch * split,
            length=self.config.data.seq_len // split,
            micro_rows=train.micro_batch * split,
        )
