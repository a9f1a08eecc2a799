"""What the loop is given, what it keeps, and what it gives back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import (
    Backend,
    Batch,
    Carry,
    DataSource,
    GradientMethod,
    Json,
    Record,
    Shard,
    Sink,
    StepPlan,
    TensorSource,
    Tokenizer,
)
from fsdp_trainer.distributed.shutdown import StopRequest
from fsdp_trainer.distributed.world import World
from fsdp_trainer.objectives import Objective
from fsdp_trainer.optim.schedule import Schedule
from fsdp_trainer.training.loop.steering import Steering
from fsdp_trainer.training.loop.trend import Trend


class Validation(Protocol):
    def batches(self, rows: int, length: int, max_tokens: int | None) -> Iterator[Batch]: ...


Validations = Mapping[str, Validation]
"""By the name of their source in a mixture, and otherwise under the empty name."""


class TaskScores(Protocol):
    def score(
        self,
        config: Config,
        backend: Backend,
        tokenizer: Tokenizer | None,
        stopping: Callable[[], bool],
    ) -> dict[str, float]: ...


class CheckpointWriter(Protocol):
    def save(self, progress: Json, sections: Mapping[str, Sequence[Shard]], keep: int) -> None:
        """Saves a checkpoint, and then prunes."""

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` and the best, unless `keep` is 0."""

    def poll(self) -> None: ...

    def wait(self) -> None: ...

    def close(self) -> None: ...


class Checkpoints(Protocol):
    """The run's own checkpoints. Every rank makes the same calls."""

    def steps(self) -> list[int]:
        """Returns the checkpoints' steps, oldest first."""

    def best(self) -> tuple[str, float] | None:
        """Returns the checkpoint with the lowest validation loss, and that loss."""

    def restore(self, steps: Sequence[int]) -> None:
        """Load the first of these that is intact into the run, and set later ones aside."""


@dataclass
class Progress:
    """The run's progress as of the last whole step.

    Random state needs no place here: it is derived from the step.
    """

    cursor: Json
    step: int = 0
    tokens: int = 0
    skipped: int = 0
    elapsed_s: float = 0.0
    trend: Trend = field(default_factory=Trend)
    rollbacks: list[Json] = field(default_factory=list)
    validation_changes: list[int] = field(default_factory=list)
    """The steps after which the validation data changed. Losses compare only between them."""

    @classmethod
    def stored(cls, values: Json) -> Progress:
        return replace(cls(**values), trend=Trend(**values.get("trend", {})))


@dataclass
class Run:
    config: Config
    """With nothing left to `auto`."""
    world: World
    backend: Backend
    objective: Objective
    method: GradientMethod
    schedule: Schedule
    data: DataSource
    validation: Validations
    tokenizer: Tokenizer | None
    saver: CheckpointWriter
    progress: Progress
    carry: Carry | None
    """For this rank's rows."""
    flops_per_token: Callable[[StepPlan], float]
    sinks: list[Sink] = field(default_factory=list)
    final_save: bool = True
    checkpoints: Checkpoints | None = None
    reading: AbstractContextManager = field(default_factory=threading.Lock)
    """Held while `data` is in use: a slow read may outlast the steps that it was meant for."""
    stop: StopRequest = field(default_factory=StopRequest)
    steering: Steering | None = None
    """Also among the sinks."""
    prepare: Callable[[Run], None] = field(default=lambda run: None)
    """Does what the objective needs ahead of the steps, at the start and after a rollback."""
    restored_weights: Callable[[], TensorSource] | None = None
    """Opens those of the checkpoint that the run was last restored from."""
    tasks: TaskScores | None = None
    wants_save: bool = False
    """Whether a checkpoint is due, whatever the config says."""

    def report(self, kind: str, values: Json, step: int | None = None) -> None:
        record = Record(
            kind, step or self.progress.step, {"tokens": self.progress.tokens, **values}
        )
        for sink in self.sinks:
            sink.write(record)


@dataclass(frozen=True)
class Result:
    """How a call of `train` ended."""

    out: Path | str
    """The run folder. One in object storage is its URL, as a string."""
    step: int
    """The last whole step."""
    loss: float | None
    """That step's training loss, if this call took it."""
    val_loss: float | None
    """The latest validation loss of this call."""
