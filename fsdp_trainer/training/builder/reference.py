"""Has a DPO run's first weights score all its pairs, on its own backend, before it trains."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic

import torch
from torch import Tensor

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Backend, Batch, TensorSource
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.objectives import DPO, Examples, Logits, Objective
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.folder import write_file, writing
from fsdp_trainer.training.builder.base_model import json_digest, sampled_digest
from fsdp_trainer.training.loop.batches import (
    Accumulator,
    fetch,
    own_rows,
    reading_ahead,
)
from fsdp_trainer.training.loop.callbacks import EVAL_TOKENS
from fsdp_trainer.training.loop.inference import evaluating
from fsdp_trainer.training.loop.rollback import skipped_batches
from fsdp_trainer.training.loop.run import Run, Validations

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


@dataclass
class Reference:
    """Adds to `dpo.reference`. It opens the first weights only if a pair has no score yet."""

    dpo: DPO
    backend: Backend
    world: World
    config: Config
    first_weights: Callable[[], TensorSource]
    load: Callable[[TensorSource], None]
    """Puts those in the backend."""
    stopping: Callable[[], bool] = lambda: False
    is_loaded: bool = False

    def score_validation(self, sources: Validations, limit: int | None) -> None:
        shape = self.config.train.global_batch, self.config.data.seq_len, limit
        for source in sources.values():
            with reading_ahead(source.batches(*shape), self.world, self.stopping) as batches:
                for batch in batches:
                    self.score(batch)

    def open(self) -> None:
        reference, self.is_loaded = self.dpo.reference, True
        logger.info("Scoring the pairs with the run's first weights.")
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
        self.load(weights)

    def score(self, batch: Batch) -> None:
        keys, known = self.dpo.keys(batch), self.dpo.reference.scores
        if all(key in known for key in keys):
            return
        if not self.is_loaded:
            self.open()
        scorer, rows = _Scorer(self.dpo), self.config.train.micro_batch
        accumulate = Accumulator(self.world, batch, rows, None, 0, self.stopping, scorer)
        with evaluating(self.backend.model):
            accumulate(self.backend.forward)
        own = own_rows(len(batch.inputs), self.world)
        # The rows that a rank repeats, to keep in step, come after its own.
        values = torch.cat(scorer.scores).tolist()
        mine = dict(zip(keys[2 * own.start : 2 * own.stop], values, strict=False))
        for scores in self.world.gather(mine):
            for key, score in scores.items():
                known.setdefault(key, score)


def _progress_file(reference: Reference, run: Run) -> Path:
    """Names it by all that decides a score, since no checkpoint yet holds the run to that."""
    reference.open()
    settings = run.config.model_dump(mode="json", include={"model", "adapter", "precision"})
    key = json_digest([reference.dpo.reference.digest.hex(), settings])[:16]
    return remote.working_folder(remote.place(run.config.out or "")) / f"reference-{key}.json"


def _read_progress(path: Path) -> dict[int, float]:
    with suppress(OSError, ValueError, TypeError):  # They can be scored again.
        return dict(json.loads(path.read_bytes()))
    return {}


def _score_steps(reference: Reference, run: Run) -> None:
    scores, reported = reference.dpo.reference, monotonic()
    total, skips = run.schedule.total_steps, skipped_batches(run.progress.rollbacks)
    if scores.batches >= total + skips.total():
        return
    # Or a job that is shorter than the scoring would begin it again and again.
    progress = None if run.restored_weights else _progress_file(reference, run)
    if progress:
        scores.scores.update(run.world.first(partial(_read_progress, progress)))
    plans = map(run.schedule.plan, range(run.progress.step + 1, total + 1))
    source = fetch(run.data, plans, skips, run.reading)
    with reading_ahead(source, run.world, run.stop.is_made) as steps:
        for plan, batch, *_ in steps:
            reference.score(batch)
            if plan.step == total:
                scores.batches = total + skips.total()
            if monotonic() > reported + _REPORT_SECONDS:
                reported = monotonic()
                logger.info("Scored the pairs of step %d of %d.", plan.step, total)
                if progress and run.world.rank == 0:
                    with writing(progress):
                        write_file(progress, json.dumps(list(scores.scores.items())))
    with run.reading:
        run.data.seek(run.progress.cursor)


def score_ahead(dpo: DPO, first_weights: Callable[[], TensorSource], run: Run) -> None:
    """Scores the pairs that the run will read and has no scores for.

    A checkpoint holds the scores. So a resumed run needs the first weights again only for new
    pairs, which a longer schedule, a rollback or other validation data bring.
    """

    def load(weights: TensorSource) -> None:
        if run.restored_weights:  # A new run holds them already.
            run.backend.load_weights(weights)

    began, parts = monotonic(), (run.backend, run.world, run.config)
    reference = Reference(dpo, *parts, first_weights, load, run.stop.is_made)
    _score_steps(reference, run)
    reference.score_validation(run.validation, run.config.eval.tokens or EVAL_TOKENS)
    if reference.is_loaded and run.restored_weights:
        run.backend.load_weights(run.restored_weights())
    run.wants_save = run.world.any(monotonic() > began + _WORTH_SAVING_SECONDS)
