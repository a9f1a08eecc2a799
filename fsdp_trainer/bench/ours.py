"""Runs a case on the real training loop, watched from outside."""

from __future__ import annotations

from torch import Tensor

from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.timeline import Timeline
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import IGNORE, Backend, MicroBatch, Output, Record, StepPlan
from fsdp_trainer.training import builder, loop


class _Watcher:
    """Times the steps as a sink, and the micro-batches by wrapping the backend."""

    def __init__(self, case: Case, backend: Backend, timeline: Timeline) -> None:
        self._chat, self._backward, self._timeline = case.data == "chat", backend.backward, timeline
        self._trained: list[Tensor] = []

    def backward(self, micro: MicroBatch, plan: StepPlan) -> Output:
        if self._chat and micro.batch.targets is not None:
            self._trained.append((micro.batch.targets != IGNORE).sum())
        output = self._backward(micro, plan)
        self._timeline.micro_batch()
        return output

    def write(self, record: Record) -> None:
        if record.kind == "train":
            values = {key: record.values[key] for key in ("grad_norm", "data_wait", "skipped")}
            if self._chat:
                values["trained"], self._trained = int(sum(self._trained)), []
            self._timeline.step(record.values["loss"], **values)

    def close(self) -> None:
        pass


def train(case: Case, config: Config, timeline: Timeline) -> Config:
    # A case logs every step, where a run would measure only a few.
    config = config.changed({"log.block_norms": False})
    with builder.training(config) as run:
        watcher = _Watcher(case, run.backend, timeline)
        run.backend.backward = watcher.backward  # type: ignore[method-assign]
        run.sinks.append(watcher)
        run.final_save = case.save
        timeline.built()
        loop.train(run)
        return run.config
