"""What happens between steps: logging, evaluating, saving and profiling, each when it is due."""

from __future__ import annotations

import logging
from dataclasses import asdict
from time import monotonic

import torch

from fsdp_trainer.contracts import Shard, StepPlan
from fsdp_trainer.distributed import hangs
from fsdp_trainer.storage import remote
from fsdp_trainer.training.loop import timing
from fsdp_trainer.training.loop.batches import own_rows
from fsdp_trainer.training.loop.inference import validate
from fsdp_trainer.training.loop.meter import Meter
from fsdp_trainer.training.loop.run import Run
from fsdp_trainer.training.loop.sampling import sample
from fsdp_trainer.training.loop.steering import SAVE, STOP
from fsdp_trainer.training.loop.tasks import TasksFailed

logger = logging.getLogger(__name__)

EVAL_TOKENS = 131_072


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


class Callback:
    """Every rank makes the same calls, so a callback may communicate."""

    def __init__(self, run: Run, meter: Meter) -> None:
        self.run, self.meter = run, meter
        self.first_step = run.progress.step

    def after_step(self, plan: StepPlan) -> None:
        pass

    def after_training(self) -> None:
        """No more steps follow, and the last is whole. It may be called twice."""

    def after_completion(self) -> None:
        """Follows `after_training` if the run reached its end or its data's, and was not just
        paused.
        """

    def close(self) -> None:
        """Is called last, even after an error."""


class Logging(Callback):
    def after_step(self, plan: StepPlan) -> None:
        if self.meter.is_due(plan.step):
            self.meter.log()


class Evaluation(Callback):
    _evaluated_step: int | None = None

    def after_step(self, plan: StepPlan) -> None:
        last = plan.step == self.run.schedule.total_steps
        if _every(self.run.config.eval.every, plan.step) and not last:
            self._evaluate()

    def after_completion(self) -> None:
        is_wanted = self.run.config.eval.every or self.run.tasks
        if is_wanted and self._evaluated_step != self.run.progress.step:
            self._evaluate()

    def _evaluate(self) -> None:
        run, config = self.run, self.run.config
        self._evaluated_step = run.progress.step
        with self.meter.paused(timing.EVALUATION):
            self.meter.health.check()
            values: dict[str, float] = {}
            if run.validation:
                limit = config.eval.tokens or EVAL_TOKENS
                parts = run.backend, run.objective, run.world, run.validation
                values, _ = validate(*parts, config, limit, run.stop.is_made, run.tokenizer)
                self.meter.val_loss = values["val_loss"]
                if changes := run.progress.validation_changes:  # A report reads no checkpoint.
                    values["validation_since"] = changes[-1]
            try:
                if run.tasks:
                    values |= run.tasks.score(config, run.backend, run.tokenizer, run.stop.is_made)
            except TasksFailed as error:  # A poor model's perplexity may overflow, for one.
                logger.warning("Step %d has no task scores. %s", run.progress.step, error)
            finally:  # A stop among the tasks keeps the validation loss.
                if values:
                    run.report("eval", {**values, "elapsed_s": self.meter.elapsed()})
            if run.validation:
                self.meter.health.validated(values["val_loss"])
            if config.eval.prompt is not None and run.tokenizer is not None:
                text = sample(
                    run.backend,
                    run.world,
                    run.tokenizer,
                    config.eval.prompt,
                    tokens=config.eval.sample_tokens,
                    window=config.data.seq_len,
                    seed=config.seed,
                    bos=config.data.bos,
                    stopping=run.stop.is_made,
                )
                run.report("sample", {"prompt": config.eval.prompt, "text": text})


def carry_shards(run: Run) -> list[Shard]:
    rows = run.config.train.global_batch
    first = own_rows(rows, run.world).start
    return [
        Shard(key, (rows, *value.shape[1:]), first * value.shape[1:].numel(), value)
        for key, value in (run.carry or {}).items()
    ]


class Saving(Callback):
    def __init__(self, run: Run, meter: Meter) -> None:
        super().__init__(run, meter)
        self._saved_step, self._saved_at = self.first_step, monotonic()
        self._keep, self._tokens = 0, run.progress.tokens
        # A rollback needs somewhere to go back to, and then a checkpoint that knows of it.
        restored = [rollback["restored"] for rollback in run.progress.rollbacks[-1:]]
        self._due = run.config.train.rollbacks > 0 and self.first_step in (0, *restored)

    def after_step(self, plan: StepPlan) -> None:
        self.run.saver.poll()
        config, tokens = self.run.config.checkpoint, self.run.progress.tokens
        every, seconds = config.every_tokens, config.every_minutes * 60
        by_tokens = every > 0 and tokens // every > self._tokens // every
        self._tokens = tokens
        by_time = seconds > 0 and self.run.world.any(monotonic() > self._saved_at + seconds)
        self._due |= _every(config.every, plan.step) or by_tokens or by_time
        requests = self.run.steering.requests() if self.run.steering else set()
        self._due |= SAVE in requests or self.run.wants_save
        self.run.wants_save = False
        if STOP in requests and plan.step < self.run.schedule.last_step:
            self.run.stop.made = True
        if self._due:
            with self.meter.paused(timing.SAVING):
                good = self.meter.health.may_save()
            if good:
                self._save()

    def after_training(self) -> None:
        if self.run.final_save and self.run.progress.step != self._saved_step:
            self._save()
        with hangs.patient():
            self.run.saver.wait()

    @hangs.patient()
    def after_completion(self) -> None:
        if self.run.validation:  # The last evaluation may have made an older checkpoint surplus.
            self.run.saver.prune(self._keep)

    @hangs.patient()
    def _save(self) -> None:
        run, health = self.run, self.meter.health
        keep = run.config.checkpoint.keep if health.check() else 0
        if keep == 1 and not health.has_tried():
            keep = 2  # The last update may have ruined the weights.
        with self.meter.paused(timing.SAVING):
            run.progress.elapsed_s = self.meter.elapsed()
            sections = {
                "weights": run.backend.weights(),
                "optimizer": run.backend.optimizer_state(),
                "carry": carry_shards(run),
                "objective": run.objective.state(),
            }
            run.saver.save(asdict(run.progress), sections, keep)
        self._keep = keep
        self._saved_step, self._saved_at, self._due = run.progress.step, monotonic(), False


class Profiling(Callback):
    def __init__(self, run: Run, meter: Meter) -> None:
        super().__init__(run, meter)
        self._profiler = None
        if active := run.config.log.profile_steps:
            steps = torch.profiler.schedule(wait=1, warmup=1, active=active, repeat=1)
            self._profiler = torch.profiler.profile(schedule=steps, on_trace_ready=self._write)
            self._profiler.start()

    def after_step(self, plan: StepPlan) -> None:
        if self._profiler is not None:
            self._profiler.step()

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()

    def _write(self, profiler: torch.profiler.profile) -> None:
        folder = remote.working_folder(remote.place(self.run.config.out or ""))
        path = folder / f"trace-rank{self.run.world.rank}.json"
        profiler.export_chrome_trace(str(path))
        logger.info("Wrote a profiler trace to %s.", path)


CALLBACKS: list[type[Callback]] = [Logging, Evaluation, Saving, Profiling]
"""In the order in which they are called."""
