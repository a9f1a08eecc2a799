"""What happens between steps: logging, evaluating, saving and profiling, each when it is due."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from time import monotonic

import torch

from fsdp_trainer.contracts import Shard
from fsdp_trainer.loop.batches import own_rows
from fsdp_trainer.loop.inference import evaluate
from fsdp_trainer.loop.meter import Meter, Skips
from fsdp_trainer.loop.run import Run
from fsdp_trainer.loop.sampling import sample

logger = logging.getLogger(__name__)

EVAL_TOKENS = 131_072


def carry_shards(run: Run) -> list[Shard]:
    rows = run.config.train.global_batch
    first = own_rows(rows, run.world).start
    return [
        Shard(key, (rows, *value.shape[1:]), first * value.shape[1:].numel(), value)
        for key, value in (run.carry or {}).items()
    ]


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


class Duties:
    def __init__(self, run: Run, stopping: Callable[[], bool]) -> None:
        self._run, self._stopping = run, stopping
        self.meter, self.skips = Meter(run), Skips(run)
        self.val_loss: float | None = None
        self._first_step = self._saved_step = self._evaluated_step = run.progress.step
        self._saved_at = monotonic()
        self._save_is_due = False

    def after_step(self, tokens_before: int) -> None:
        config, step = self._run.config, self._run.progress.step
        self._run.saver.poll()
        if step == self._first_step + 1 or _every(
            config.log.every or config.train.max_skipped, step
        ):
            self.log()
        if _every(config.eval.every, step) and step < self._run.schedule.total_steps:
            self.evaluate()
        self._save_is_due |= self._is_time_to_save(tokens_before)
        # Saves in a streak of skipped steps would push the last good checkpoint out.
        if self._save_is_due and self.skips.check():
            self.save()

    def _is_time_to_save(self, tokens_before: int) -> bool:
        config, progress = self._run.config.checkpoint, self._run.progress
        every, seconds = config.every_tokens, config.every_minutes * 60
        by_tokens = every > 0 and progress.tokens // every > tokens_before // every
        by_time = seconds > 0 and self._run.world.any(monotonic() > self._saved_at + seconds)
        return _every(config.every, progress.step) or by_tokens or by_time

    def log(self) -> None:
        try:
            self.skips.check()
        finally:
            self.meter.log()

    def evaluate(self, again: bool = False) -> None:
        run, config = self._run, self._run.config
        if not config.eval.every or (self._evaluated_step == run.progress.step and not again):
            return
        self._evaluated_step = run.progress.step
        with self.meter.paused():
            if run.validation is not None:
                limit = config.eval.tokens or EVAL_TOKENS
                batches = run.validation.batches(
                    config.train.global_batch, config.data.seq_len, limit
                )
                self.val_loss, _ = evaluate(
                    run.backend, run.world, batches, config.train.micro_batch, self._stopping
                )
                run.report("eval", {"val_loss": self.val_loss, "elapsed_s": self.meter.elapsed()})
            if config.eval.prompt is not None and run.tokenizer is not None:
                text = sample(
                    run.backend,
                    run.world,
                    run.tokenizer,
                    config.eval.prompt,
                    tokens=config.eval.sample_tokens,
                    window=config.data.seq_len,
                    seed=config.seed,
                    stopping=self._stopping,
                )
                run.report("sample", {"prompt": config.eval.prompt, "text": text})

    def finish(self) -> None:
        self.log()
        if self._run.final_save:
            self.save()
        self._run.saver.wait()

    def save(self) -> None:
        run = self._run
        if run.progress.step == self._saved_step:
            return
        healthy = self.skips.check()
        with self.meter.paused():
            run.progress.elapsed_s = self.meter.elapsed()
            sections = {
                "weights": run.backend.weights(),
                "optimizer": run.backend.optimizer_state(),
                "carry": carry_shards(run),
            }
            run.saver.save(asdict(run.progress), sections, prune=healthy)
        self._saved_step, self._saved_at, self._save_is_due = run.progress.step, monotonic(), False


@contextmanager
def profiling(run: Run) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step."""
    if not run.config.log.profile_steps:
        yield lambda: None
        return

    def write(profiler: torch.profiler.profile) -> None:
        path = Path(run.config.out or "", f"trace-rank{run.world.rank}.json")
        profiler.export_chrome_trace(str(path))
        logger.info("Wrote a profiler trace to %s.", path)

    steps = torch.profiler.schedule(wait=1, warmup=1, active=run.config.log.profile_steps, repeat=1)
    with torch.profiler.profile(schedule=steps, on_trace_ready=write) as profiler:
        yield profiler.step
