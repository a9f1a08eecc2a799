"""The training loop."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path

from fsdp_trainer.contracts import Interrupted
from fsdp_trainer.distributed.shutdown import StopRequest
from fsdp_trainer.loop.batches import BadData, Pass, fetch, reading_ahead
from fsdp_trainer.loop.callbacks import Duties, profiling
from fsdp_trainer.loop.run import Result, Run
from fsdp_trainer.tensors import derive_seed

logger = logging.getLogger(__name__)


def _take_steps(run: Run, duties: Duties, stopping: Callable[[], bool]) -> None:
    progress, schedule = run.progress, run.schedule
    stages = map(schedule.stage, range(progress.step + 1, schedule.last_step + 1))
    source = fetch(run.data, stages, run.world.device)
    with reading_ahead(source, run.world, stopping) as batches, profiling(run) as step_taken:
        for stage, batch, cursor in duties.meter.waiting_for(batches):
            run.backend.model.begin_step(stage)
            seed = derive_seed(run.config.seed, "step", stage.step)
            sweep = Pass(run.world, batch, stage.micro_rows, run.carry, seed, stopping)
            totals, update = run.method.step(run.backend, stage, sweep)

            tokens_before = progress.tokens
            progress.tokens += stage.rows * stage.length
            progress.step, progress.cursor, run.carry = stage.step, cursor, totals.carry
            duties.meter.add(stage, totals, update)
            duties.skips.add(update)
            duties.after_step(tokens_before)
            step_taken()


def train(run: Run) -> Result:
    progress, schedule, first_step = run.progress, run.schedule, run.progress.step
    run.backend.model.train()
    run.backend.model.begin_step(schedule.stage(min(max(1, first_step), schedule.total_steps)))
    with StopRequest() as stop:
        duties = Duties(run, lambda: stop.made)
        try:
            _take_steps(run, duties, lambda: stop.made)
            duties.finish()  # Before the last evaluation, whose failure must not cost the run.
            if progress.step < schedule.last_step:
                ending = f"The data ran out after step {progress.step} of {schedule.total_steps}."
            elif progress.step < schedule.total_steps:
                ending = f"Stopped after step {progress.step}, as train.stop_after says."
            else:
                ending = f"Finished all {schedule.total_steps} steps."
            if not schedule.last_step <= progress.step < schedule.total_steps:
                duties.evaluate(again=progress.step == first_step)
        except Interrupted:
            duties.finish()
            ending = f"Stopped on request after step {progress.step}; --resume carries on."
        except BadData:
            run.world.any(True)  # Ranks that did read the batch take this as a request to stop.
            duties.finish()
            raise
    logger.info("%s The run is in %s.", ending, run.config.out)
    return Result(Path(run.config.out or ""), progress.step, duties.meter.loss, duties.val_loss)
