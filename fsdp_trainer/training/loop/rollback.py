"""Takes a diverged run back to a good checkpoint and past the data, or ends it."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from fsdp_trainer.contracts import Json
from fsdp_trainer.distributed import hangs
from fsdp_trainer.errors import UserError
from fsdp_trainer.training.loop.health import Diverged
from fsdp_trainer.training.loop.run import Run
from fsdp_trainer.training.loop.trend import Finding, Symptom

logger = logging.getLogger(__name__)


def skipped_batches(rollbacks: Sequence[Json]) -> Counter[int]:
    """Returns, by step, how many batches are dropped before that step's own."""
    skips: Counter[int] = Counter()
    for rollback in rollbacks:
        at, batches = rollback["skip_at"], rollback["batches"]
        earlier, skips = skips, Counter({at: batches})
        for step, count in earlier.items():
            # Data that lies further on now comes that many steps sooner.
            skips[step if step < at else max(at, step - batches)] += count
    return skips


def _skip_margin(run: Run, finding: Finding) -> int:
    """Returns the steps to skip on each side of the onset.

    It doubles if the last stretch was too short.
    """
    train, done = run.config.train, run.progress.rollbacks
    if done and finding.onset < done[-1]["skip_at"] + done[-1]["batches"]:
        return int(2 * done[-1]["reach"])
    wanted = train.max_skipped if finding.symptom is Symptom.SKIPS else train.spike_steps
    return min(wanted, run.schedule.total_steps)


def _roll_back(run: Run, finding: Finding, good: Sequence[int]) -> None:
    lookback, before = _skip_margin(run, finding), run.progress
    assert run.checkpoints is not None
    early = [step for step in good if step < finding.onset - lookback]
    # The cause may precede the symptom, so the later checkpoints are the last resort.
    run.checkpoints.restore([*reversed(early), *good[len(early) :]])
    step = run.progress.step
    at = max(step + 1, finding.onset - lookback)
    rollback = {"onset": finding.onset, "found_at": before.step, "restored": step}
    rollback |= {"skip_at": at, "batches": finding.onset + lookback - at, "reach": lookback}
    run.progress.rollbacks = [*before.rollbacks, rollback]
    run.progress.elapsed_s = before.elapsed_s
    # Under the next step, so that a resume keeps it only from a checkpoint that knows of it.
    run.report("rollback", {**rollback, "reason": finding.text}, step + 1)
    logger.warning(
        "The run diverged at step %d: %s. Rollback %d of %d: back to step %d, and skipping the "
        "batches of steps %d to %d.",
        *(finding.onset, finding.text, len(run.progress.rollbacks), run.config.train.rollbacks),
        *(step, at, finding.onset + lookback - 1),
    )


def _what_is_kept(run: Run, saved: Sequence[int], good: Sequence[int]) -> str:
    if not saved:
        return "No checkpoint had been written."
    if not good:
        return f"The oldest checkpoint, of step {saved[0]}, is not from before that."
    path = f"{run.config.out}/checkpoints/step-{good[-1]:08d}"
    resume = "--resume" if good[-1] == saved[-1] else "--resume with that path"
    return f"The last good checkpoint is {path}; {resume} goes on from there."


@hangs.patient()
def recover(run: Run, error: Diverged) -> None:
    """Returns once the run is ready for another attempt, and otherwise raises."""
    finding, allowed, done = error.finding, run.config.train.rollbacks, len(run.progress.rollbacks)
    run.saver.wait()
    saved = run.checkpoints.steps() if run.checkpoints else []
    good = [step for step in saved if step < finding.onset]
    if good and error.can_roll_back and done < allowed:
        _roll_back(run, finding, good)
        return
    with suppress(UserError):  # A full disk must not hide the divergence.
        run.report("diverged", {"onset": finding.onset, "reason": finding.text})
    lines = [str(error), _what_is_kept(run, saved, good)]
    if good and done >= allowed:
        lines.append(
            f"It has been rolled back {done} time(s), and train.rollbacks={allowed}."
            if done
            else "With train.rollbacks=N, a run goes back by itself and skips that data."
        )
    raise UserError("\n".join(lines)) from None
