"""A case on the real training loop, watched from outside."""

from __future__ import annotations

from typing import Any

from fsdp_trainer import build, loop
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.timeline import Timeline
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import MicroBatch, Output, Record, Stage


class _StepSink:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    def write(self, record: Record) -> None:
        if record.kind == "train":
            kept = ("grad_norm", "data_wait", "skipped")
            self._timeline.step(record.values["loss"], **{key: record.values[key] for key in kept})

    def close(self) -> None:
        pass


def train(case: Case, config: Config, timeline: Timeline) -> Config:
    with build.training(config) as run:
        backend: Any = run.backend
        backward = backend.backward

        def timed_backward(micro: MicroBatch, stage: Stage) -> Output:
            output: Output = backward(micro, stage)
            timeline.micro_batch()
            return output

        if case.rate_for:
            backend.backward = timed_backward
        run.sinks.append(_StepSink(timeline))
        run.final_save = case.save
        timeline.built()
        loop.train(run)
        return run.config
