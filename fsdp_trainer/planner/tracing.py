"""Takes a run through loading, a step and an evaluation, on fake tensors and fake ranks.

The model, the backend, the optimizer and the gradient method are the real ones. The tensors are
the CPU's, while `simulate` makes the code take a card's branches.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel, MicroBatch, Output, Totals
from fsdp_trainer.costs import (
    ACTIVATIONS,
    BUFFERS,
    EVALUATING,
    GPUS_A_NODE,
    GRADIENTS,
    KINDS,
    LOADING,
    OPTIMIZER,
    SAVING,
    TRAINING,
    UPDATING,
    WEIGHTS,
    Usage,
)
from fsdp_trainer.data import needs_positions
from fsdp_trainer.distributed.world import World
from fsdp_trainer.kernels.transfer import streams_update
from fsdp_trainer.objectives.base import Objective, apply
from fsdp_trainer.objectives.distill import Distillation
from fsdp_trainer.planner.allocations import MemoryTracker
from fsdp_trainer.planner.calls import Watcher, tensors_in
from fsdp_trainer.planner.counter import StepCounter
from fsdp_trainer.planner.rates import rates_of
from fsdp_trainer.planner.timing import FIRST, LAST, MIDDLE, UPDATE, Work, work_by_part
from fsdp_trainer.planner.usage import Target
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import Card
from fsdp_trainer.runtime.device_spec import simulate
from fsdp_trainer.runtime.private.torch import fake_ranks, fake_tensors
from fsdp_trainer.training.builder import assemble, build_model
from fsdp_trainer.training.builder.objective import make_objective
from fsdp_trainer.training.builder.teacher import empty_teacher
from fsdp_trainer.training.loop.inference import zero_carry

MICRO_BATCHES = {1: (FIRST,), 2: (FIRST, LAST), 3: (FIRST, MIDDLE, LAST)}
FORWARD, KEPT, BACKWARD = "forward", "kept", "backward"
"""These are the spans of a block's call. `KEPT` is the moment at which its backward pass begins."""


@dataclass(frozen=True)
class Trace:
    peaks: dict[str, Usage]
    """A key is a phase, `PHASE/PART`, or `PHASE/PART/PASS/N` for the Nth call of a block."""
    work: dict[str, Work]
    """A key is a part of the step."""


def on_device(config: Config, target: Target) -> tuple[str, ...]:
    return (ACTIVATIONS, BUFFERS) if target.card and config.backend.offload == "all" else KINDS


class _Tracer:
    """Tells the memory tracker and the counter where in the run their calls are."""

    def __init__(self, config: Config, target: Target, model: LanguageModel, growth: int) -> None:
        self._growth = growth
        self._config, self._model, self._compiled = config, model, config.compile is True
        self.memory = MemoryTracker(on_cpu=not target.card, compiled=self._compiled)
        self.counter, self._isolates = StepCounter(), needs_positions(config.data)
        self.begin(LOADING)
        for block in model.blocks():
            block.register_forward_pre_hook(self._before, prepend=True)
            block.register_forward_hook(self._after, prepend=True)

    def begin(self, phase: str, part: str = "") -> None:
        self._where, self._calls = f"{phase}/{part}" if part else phase, count()
        self.counter.part = part
        self.memory.kind = ACTIVATIONS if phase in (TRAINING, EVALUATING) else BUFFERS
        self._enter(self._where, False)

    def _enter(self, span: str, in_block: bool) -> None:
        self.memory.mark(span)
        self.counter.fuse(in_block and self._compiled)

    def _before(self, *_: Any) -> None:
        self._call = next(self._calls)
        self._enter(f"{self._where}/{FORWARD}/{self._call}", True)

    def _after(self, block: nn.Module, args: Any, output: Any) -> None:
        self.counter.fuse(False)
        stream = next(tensors_in([output]), None)
        if stream is not None and stream.requires_grad:
            stream.register_hook(partial(self._backward, self._where, self._call))

    def _backward(self, where: str, call: int, _: Tensor) -> None:
        self.memory.mark(f"{where}/{KEPT}/{call}")
        self._enter(f"{where}/{BACKWARD}/{call}", True)

    def run(
        self,
        objective: Objective,
        world: World,
        work: Callable[[MicroBatch], Output],
        last: bool = True,
        times: int = 1,
    ) -> None:
        """Runs the costliest micro-batch, with that many times the rows."""
        rows, length = times * self._config.train.micro_batch, self._config.data.seq_len
        examples = objective.largest(rows, length, self._isolates)
        micro = MicroBatch(examples.batch, zero_carry(self._model, rows, world), last=last)
        apply(objective, examples, partial(work, micro))

    def accumulate(
        self,
        objective: Objective,
        world: World,
        card: Card | None,
        work: Callable[[MicroBatch], Output],
    ) -> Totals:
        parts = MICRO_BATCHES[self._config.accumulation(world.size)]
        for part in parts:
            self.begin(TRAINING, part)
            times = self._growth if part == LAST else 1
            with simulate(card, self._config.kernels):
                self.run(objective, world, work, part == parts[-1] and times == 1, times)
            self.memory.label((param.grad for param in self._model.parameters()), GRADIENTS)
        self.begin(UPDATING, UPDATE)
        return Totals(torch.zeros(()), None, {}, None)

    def drop_gradient(self, param: Tensor) -> None:
        self.memory.label([param.grad], GRADIENTS)
        param.grad = None


def trace(config: Config, target: Target, gradients: str = "made", growth: int = 1) -> Trace:
    """Traces a resolved config of at most three micro-batches. `gradients` is as in `StandIn`.

    With a `growth`, the last micro-batch is a middle one of that many times the rows.
    """
    uncompiled, ranks = config.changed({"compile": False}), target.world_size
    with simulate(target.card, config.kernels):
        model = build_model(uncompiled)
        teacher = empty_teacher(uncompiled) if config.objective.kind == "distill" else None
    objective = make_objective(config, model)
    model.train(objective.regularised)
    tracer = _Tracer(config, target, model, growth)
    memory, world = tracer.memory, World(hardware.CPU, 0, ranks, min(ranks, GPUS_A_NODE))
    world = replace(world, context_size=config.backend.context_parallel)
    watcher = Watcher(memory, tracer.counter)
    with simulate(target.card, config.kernels), fake_ranks(ranks), fake_tensors(), watcher:
        if isinstance(objective, Distillation) and teacher:
            objective.teacher = teacher(world)
            memory.label((shard.data for shard in objective.teacher.weights()), WEIGHTS)
        parts = assemble(uncompiled, model, world, 1, objective.regularised)
        backend = parts.backend
        memory.label((shard.data for shard in backend.weights()), WEIGHTS)
        memory.label((shard.data for shard in backend.optimizer_state()), OPTIMIZER)
        for param in model.parameters():
            if param.requires_grad and gradients == "dropped":
                param.register_post_accumulate_grad_hook(tracer.drop_gradient)
            elif param.requires_grad and gradients == "kept":
                param.grad = torch.zeros_like(param)
        plan = parts.schedule.plan(1)
        plan = replace(plan, rates=(1.0,) * len(plan.rates))  # With no group frozen.
        tracer.begin(UPDATING, UPDATE)
        on_host = config.backend.offload != "none" and not streams_update(config)
        with simulate(None, config.kernels) if on_host else nullcontext():
            parts.method.step(
                backend, plan, partial(tracer.accumulate, objective, world, target.card)
            )
        tracer.begin(SAVING)
        if config.eval.every:
            tracer.begin(EVALUATING)
            model.eval()
            tracer.run(objective.for_validation(), world, backend.forward)
        # Loading ends with all weights in place, wherever that is.
        peaks = memory.peaks(on_device(config, target)) | {LOADING: memory.peaks(KINDS)[LOADING]}
    return Trace(peaks, work_by_part(tracer.counter.operations, rates_of(target)))
