"""The training loop."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from fsdp_trainer.contracts import Interrupted
from fsdp_trainer.data import left_out
from fsdp_trainer.storage.remote import is_url
from fsdp_trainer.tensors import derive_seed
from fsdp_trainer.training.loop import timing
from fsdp_trainer.training.loop.batches import Accumulator, BadData, fetch, reading_ahead
from fsdp_trainer.training.loop.callbacks import CALLBACKS, Callback
from fsdp_trainer.training.loop.health import Diverged
from fsdp_trainer.training.loop.meter import Meter
from fsdp_trainer.training.loop.rollback import recover, skipped_batches
from fsdp_trainer.training.loop.run import Result, Run

logger = logging.getLogger(__name__)


def _take_steps(run: Run, meter: Meter, callbacks: list[Callback]) -> None:
    progress, schedule = run.progress, run.schedule
    plans = map(schedule.plan, range(progress.step + 1, schedule.last_step + 1))
    source = fetch(run.data, plans, skipped_batches(progress.rollbacks), run.reading)
    with reading_ahead(source, run.world, run.stop.is_made) as batches:
        for plan, batch, cursor, data_metrics in meter.waiting_for(batches):
            run.backend.model.begin_step(plan)
            seed = derive_seed(run.config.seed, "step", plan.step)
            accumulate = Accumulator(
                run.world, batch, plan.micro_rows, run.carry, seed, run.stop.is_made, run.objective
            )
            plan = replace(plan, measured=meter.begin_step(plan))
            totals, update = run.method.step(run.backend, plan, meter.timed(accumulate))

            progress.tokens += run.objective.tokens(batch)
            progress.step, progress.cursor, run.carry = plan.step, cursor, totals.carry
            meter.add(plan, batch, totals, update, data_metrics)
            for callback in callbacks:
                callback.after_step(plan)


def _stop(
    run: Run, meter: Meter, callbacks: list[Callback], complete: bool = False, hurried: bool = True
) -> None:
    meter.log()
    meter.health.require_sound(complete, hurried or not run.final_save)
    for callback in callbacks:
        callback.after_training()


def _ending(run: Run) -> str:
    step, schedule = run.progress.step, run.schedule
    if step < schedule.last_step:
        return f"The data ran out after step {step} of {schedule.total_steps}."
    if step < schedule.total_steps:
        return f"Stopped after step {step}, as train.stop_after says."
    skipped, rollbacks = run.progress.skipped, len(run.progress.rollbacks)
    message = f"Finished all {schedule.total_steps} steps"
    if skipped:
        message += f", {skipped} of them skipped"
    if rollbacks:
        message += f", after {rollbacks} rollback(s)"
    return f"{message}."


def _attempt(run: Run, meter: Meter) -> str:
    """Train from the present state, and say how that ended."""
    progress, schedule = run.progress, run.schedule
    run.backend.model.begin_step(schedule.plan(min(max(1, progress.step), schedule.total_steps)))
    callbacks = [make(run, meter) for make in CALLBACKS]
    try:
        with meter.paused(timing.EVALUATION):
            run.prepare(run)
        _take_steps(run, meter, callbacks)
        complete = not schedule.last_step <= progress.step < schedule.total_steps
        # Saves first: a failure in the last evaluation must not cost the run.
        _stop(run, meter, callbacks, complete, hurried=False)
        if complete:
            for callback in callbacks:
                callback.after_completion()
            meter.health.require_validation()
        return _ending(run)
    except Interrupted:
        _stop(run, meter, callbacks, hurried=not (run.steering and run.steering.stopped))
        return f"Stopped on request after step {progress.step}; --resume carries on."
    except BadData:
        run.world.any(True)  # Ranks that did read the batch take this as a request to stop.
        _stop(run, meter, callbacks)
        raise
    finally:
        for callback in callbacks:
            callback.close()


def _summarise(run: Run, ending: str) -> None:
    for line in left_out(run.progress.cursor):
        logger.warning("%s", line)
    if run.checkpoints and (best := run.checkpoints.best()):
        logger.info("The best checkpoint is %s, with a validation loss of %.4f.", *best)
    logger.info("%s The run is in %s.", ending, run.config.out)


def train(run: Run) -> Result:
    run.backend.model.train(run.objective.regularised)
    with run.stop:
        while True:
            meter = Meter(run)
            try:
                ending = _attempt(run, meter)
                break
            except Diverged as error:
                run.progress.elapsed_s = meter.elapsed()
                recover(run, error)
    _summarise(run, ending)
    out = run.config.out or ""
    return Result(out if is_url(out) else Path(out), run.progress.step, meter.loss, meter.val_loss)
