"""Has a DPO run's first weights score all its pairs, on its own backend, before it trains."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

import torch
from torch import Tensor

from fsdp_trainer.contracts import Batch, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.objectives import DPO, Examples, Logits, Objective
from fsdp_trainer.training.builder.base_model import sampled_digest
from fsdp_trainer.training.loop.batches import (
    Accumulator,
    fetch,
    own_rows,
    reading_ahead,
)
from fsdp_trainer.training.loop.callbacks import EVAL_TOKENS
from fsdp_trainer.training.loop.inference import evaluating
from fsdp_trainer.training.loop.rollback import skipped_batches
from fsdp_trainer.training.loop.run import Run

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 30
_WORTH_SAVING_SECONDS = 300


class _Scorer(Objective):
    """Lays pairs out as training will, so that the first step's rewards are 0."""

    def __init__(self, dpo: DPO) -> None:
        self._dpo, self.scores = dpo, list[Tensor]()

    def examples(self, rows: Batch) -> Examples:
        return self._dpo.laid_out(rows, torch.zeros(2 * len(rows.inputs)))

    def loss(self, logits: Logits, examples: Examples) -> tuple[Tensor, dict[str, Tensor]]:
        self.scores.append(self._dpo.scores(logits, examples))
        return self.scores[-1].sum(), {}


def score_ahead(dpo: DPO, first_weights: Callable[[], TensorSource], run: Run) -> None:
    """Scores the pairs that the run will read and has no scores for.

    A checkpoint holds the scores. So a resumed run needs the first weights again only for new
    pairs, which a longer schedule, a rollback or other validation data bring.
    """
    began = monotonic()
    reference = _Reference(run, dpo, first_weights)
    reference.score_steps()
    reference.score_validation()
    if reference.is_loaded and run.restored_weights:
        run.backend.load_weights(run.restored_weights())
    run.wants_save = run.world.any(monotonic() > began + _WORTH_SAVING_SECONDS)


@dataclass
class _Reference:
    run: Run
    dpo: DPO
    first_weights: Callable[[], TensorSource]
    is_loaded: bool = False

    def score_steps(self) -> None:
        run, reference, reported = self.run, self.dpo.reference, monotonic()
        total, skips = run.schedule.total_steps, skipped_batches(run.progress.rollbacks)
        if reference.batches >= total + skips.total():
            return
        plans = map(run.schedule.plan, range(run.progress.step + 1, total + 1))
        source = fetch(run.data, plans, skips, run.reading)
        with reading_ahead(source, run.world, run.stop.is_made) as steps:
            for plan, batch, *_ in steps:
                self._score(batch)
                if plan.step == total:
                    reference.batches = total + skips.total()
                if monotonic() > reported + _REPORT_SECONDS:
                    reported = monotonic()
                    logger.info("Scored the pairs of step %d of %d.", plan.step, total)
        with run.reading:
            run.data.seek(run.progress.cursor)

    def score_validation(self) -> None:
        run, config = self.run, self.run.config
        shape = config.train.global_batch, config.data.seq_len, config.eval.tokens or EVAL_TOKENS
        for source in run.validation.values():
            with reading_ahead(source.batches(*shape), run.world, run.stop.is_made) as batches:
                for batch in batches:
                    self._score(batch)

    def _load(self) -> None:
        reference, self.is_loaded = self.dpo.reference, True
        logger.info("Scoring the run's pairs with the weights that it starts from.")
        try:
            weights = self.first_weights()
            digest = bytes.fromhex(sampled_digest(weights, weights.shapes))
            if reference.digest not in (b"", digest):
                raise UserError("Their place now holds other weights.")
        except UserError as error:
            raise UserError(
                "objective.kind=dpo: the run has new pairs to score, so it needs the weights that "
                f"it started from. {error}\nRestore them, or the run's length and validation data."
            ) from error
        reference.digest = digest
        if self.run.restored_weights:
            self.run.backend.load_weights(weights)

    def _score(self, batch: Batch) -> None:
        run, keys, known = self.run, self.dpo.keys(batch), self.dpo.reference.scores
        if all(key in known for key in keys):
            return
        if not self.is_loaded:
            self._load()
        scorer, rows = _Scorer(self.dpo), run.config.train.micro_batch
        accumulate = Accumulator(run.world, batch, rows, None, 0, run.stop.is_made, scorer)
        with evaluating(run.backend.model):
            accumulate(run.backend.forward)
        own = own_rows(len(batch.inputs), run.world)
        # The rows that a rank repeats, to keep in step, come after its own.
        values = torch.cat(scorer.scores).tolist()
        mine = dict(zip(keys[2 * own.start : 2 * own.stop], values, strict=False))
        for scores in run.world.gather(mine):
            for key, score in scores.items():
                known.setdefault(key, score)
