"""Estimates all the settings of a search by scaling a few small traces of one process."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

from fsdp_trainer.config.schema import Config
from fsdp_trainer.costs import (
    ACTIVATIONS,
    BUFFERS,
    GRADIENTS,
    LOADING,
    OPTIMIZER,
    SAVING,
    TRAINING,
    UPDATING,
    WEIGHTS,
    Traffic,
    Usage,
    weight_bytes,
)
from fsdp_trainer.planner.depth import blend, combine, count_blocks, trace_once
from fsdp_trainer.planner.predicting import memory, sizes_of, tracing, whole_model, with_batch_shape
from fsdp_trainer.planner.timing import (
    FIRST,
    LAST,
    MIDDLE,
    UPDATE,
    Work,
    micro_rows,
    step_speed,
)
from fsdp_trainer.planner.tracing import BACKWARD, KEPT, Trace
from fsdp_trainer.planner.usage import Memory, Target
from fsdp_trainer.registry import BACKENDS

_MANY_ROWS = 16
"""This second size of micro-batch shows what each row costs."""


@dataclass(frozen=True)
class _Profile:
    """Holds the whole model's work in one process, with the fewest rows."""

    first: Work
    middle: Work
    row: Work
    """One more row adds this to a micro-batch."""
    row_bytes: float
    """One more row adds at least this to the peak."""


def _added(trace: Trace, name: str) -> list[int]:
    """Returns what the larger micro-batch adds to that span of each block's call, in order."""
    prefix = f"{TRAINING}/{LAST}/{name}/"
    calls = sorted(int(span.removeprefix(prefix)) for span in trace.peaks if prefix in span)
    return [
        trace.peaks[f"{prefix}{call}"].total()
        - trace.peaks[f"{TRAINING}/{MIDDLE}/{name}/{call}"].total()
        for call in calls
    ]


class _SingleProcess:
    """Traces the whole model in one process, once for each kind of recomputation."""

    def __init__(self, config: Config, rows: int, target: Target) -> None:
        self._config, self._rows, self._target = config, rows, target
        self._growth, self.profile = max(2, _MANY_ROWS // rows), cache(self._make_profile)
        parts = blend(with_batch_shape(config, 1, rows, 3), 1)
        self.whole = combine([(factor, self._trace(part)) for factor, part in parts])
        self._shallow = parts[-1][1]

    def _trace(self, run: Config) -> Trace:
        with tracing(run):
            return trace_once(run, replace(self._target, world_size=1), growth=self._growth)

    def _make_profile(self, recompute: str) -> _Profile:
        """Recomputation changes the blocks alone, so one shallow model shows by how much."""
        before = after = self._trace(self._shallow)
        if recompute != self._shallow.recompute:
            # With the plainest update, so that the searches for other optimizers share the trace.
            plain = {"name": "sgd", "in_backward": False}
            after = self._trace(self._shallow.changed({"recompute": recompute, "optim": plain}))
        depth, few = (max(1, count_blocks(run)) for run in (self._config, self._shallow))
        first, middle, larger = (
            self.whole.work[part] + depth / few * (after.work[part] - before.work[part])
            for part in (FIRST, MIDDLE, LAST)
        )
        # Each block that was left out keeps as much as the least of these.
        each = min((late - early for early, late in pairwise(_added(after, KEPT))), default=0)
        added = max(_added(after, BACKWARD)[-1:], default=0) + (depth - few) * max(0, each)
        share = 1 / ((self._growth - 1) * self._rows)
        # A middle micro-batch reuses the first one's pinned buffers, and a larger one cannot.
        row = replace(share * (larger - middle), pinned=larger.pinned / (self._growth * self._rows))
        return _Profile(first, middle, row, share * added)


class Estimator:
    """Estimates time and least memory, for runs that differ in the keys that `--fit` may change."""

    def __init__(self, first: Config, backend: str, target: Target) -> None:
        """`first` has the fewest rows, and `backend` is one that needs no other process."""
        alone = {"backend": {"name": backend}, "optim.in_backward": False, "eval.every": 0}
        self._first, self._target = first.changed(alone), target
        self._rows, self._sizes = micro_rows(first, target), sizes_of(whole_model(first))
        self._single_process = cache(self._in_precision)
        self._whole = self._single_process(first.precision).whole
        self._states: dict[str, Memory] = {}

    def _in_precision(self, precision: str) -> _SingleProcess:
        return _SingleProcess(
            self._first.changed({"precision": precision}), self._rows, self._target
        )

    def _profile(self, run: Config) -> _Profile:
        precision: str = run.precision
        if run.backend.name != self._first.backend.name and precision != "fp32":
            # These compute on 16-bit weights, where autocast would keep the stream in fp32.
            precision = "fp8_pure" if precision.startswith("fp8") else "bf16_pure"
        return self._single_process(precision).profile(run.recompute)

    def _micro_batches(self, run: Config) -> tuple[Work, Work]:
        """Returns the work of the first micro-batch, and of a later one."""
        profile, share = self._profile(run), 1 / run.backend.context_parallel
        extra = (micro_rows(run, self._target) - self._rows) * profile.row
        return share * (profile.first + extra), share * (profile.middle + extra)

    def _traffic(self, run: Config) -> Traffic:
        backend, sizes = BACKENDS[run.backend.name], self._sizes
        traffic = backend.traffic(run, sizes, self._target.world_size)
        if traffic.moved or not backend.shards_weights:
            return traffic
        # Its own trace would show these: each gathering and each reduction reads and writes a copy.
        gathered = sizes.held.gathered(2) * (2 if run.backend.reshard else 0)
        return replace(traffic, moved=2 * (gathered + weight_bytes(run) * sizes.trainable))

    def seconds(self, run: Config) -> float:
        """Returns the time of a step."""
        shards = self._target.world_size if BACKENDS[run.backend.name].shards_weights else 1
        update = 1 / shards * self._whole.work[UPDATE]
        first, middle = self._micro_batches(run)
        parts = {FIRST: first, MIDDLE: middle, LAST: middle, UPDATE: update}
        return step_speed(run, self._target, parts, self._traffic(run), self._sizes).seconds

    def state(self, run: Config) -> Memory:
        """Returns a lower bound for the weights, their gradients and the optimizer's state."""
        accumulates = run.accumulation(self._target.world_size) > 1
        key = f"{run.model_dump_json(include={'backend', 'optim'})} {accumulates}"
        if key not in self._states:
            self._states[key] = self._state(run, accumulates)
        return self._states[key]

    def _state(self, run: Config, accumulates: bool) -> Memory:
        stand_in = BACKENDS[run.backend.name].stand_in(run, self._target.world_size)
        held = self._whole.peaks[f"{UPDATING}/{UPDATE}"]
        resting = Usage({kind: held[kind] // stand_in.ranks for kind in (WEIGHTS, OPTIMIZER)})
        # A stand-in with other settings has gradients of its own kind.
        keeps = not stand_in.changes and not run.optim.in_backward
        gradients = held[GRADIENTS] // stand_in.ranks if keeps else 0
        updating = resting + Usage({GRADIENTS: gradients})
        training = updating if accumulates or stand_in.gradients == "kept" else resting
        if BACKENDS[run.backend.name].shards_weights:
            # A block is gathered, and so is the embedding: half of the rest, if the head is untied.
            is_whole = not self._sizes.packed and run.backend.expert_parallel == 1
            gathered = (self._sizes.block if is_whole else 0) + self._sizes.outside // 2
            training = training + Usage({BUFFERS: 2 * gathered})
        phases = {LOADING: resting, TRAINING: training, UPDATING: updating, SAVING: resting}
        copies = {phase: usage.copy() for phase, usage in phases.items()}
        return memory(run, self._target, copies, 0)

    def floor(self, run: Config) -> Memory:
        """Returns a lower bound for the state and the activations that a micro-batch keeps."""
        state, rows = self.state(run), micro_rows(run, self._target) / run.backend.context_parallel
        kept = rows * self._profile(run).row_bytes, self._micro_batches(run)[0].pinned
        device, host = (
            phases | {TRAINING: phases[TRAINING] + Usage({ACTIVATIONS: int(size)})}
            for phases, size in zip((state.device, state.host), kept, strict=True)
        )
        return replace(state, device=device, host=host)
