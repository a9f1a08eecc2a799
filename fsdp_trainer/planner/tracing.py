"""Takes a run through loading, a step and an evaluation, on fake tensors and fake ranks.

The model, the backend and the gradient method are the real ones. Loops over thousands of equal
pieces are cut short or left to formulas.py, and for a card the code takes its GPU branches.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from fsdp_trainer import hardware
from fsdp_trainer.build import Parts, assemble, build_model
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Batch, LanguageModel, MicroBatch, Output, Totals
from fsdp_trainer.distributed.world import World
from fsdp_trainer.loop.inference import zero_carry
from fsdp_trainer.models.fractus import experts
from fsdp_trainer.planner import formulas
from fsdp_trainer.planner.ledger import Ledger
from fsdp_trainer.planner.usage import (
    ACTIVATIONS,
    BUFFERS,
    EVALUATING,
    GRADIENTS,
    KINDS,
    LOADING,
    OPTIMIZER,
    SAVING,
    TRAINING,
    UPDATING,
    WEIGHTS,
    Target,
    Usage,
)

_ASSUMED_CARDS_A_NODE = 8


@contextmanager
def _fake_world(size: int) -> Iterator[World]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if torch.__version__ < "2.13":
        import_module("torch.distributed._tools.fake_collectives")  # Registers their fake forms.
    if dist.is_initialized():
        raise RuntimeError("A trace needs a process with no process group: see memory/apart.py.")
    hook = sys.excepthook
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield World(hardware.CPU, 0, size, min(size, _ASSUMED_CARDS_A_NODE))
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


@contextmanager
def _shortcuts(config: Config, card: bool, ledger: Ledger) -> Iterator[None]:
    changes: list[tuple[Any, str, Any]] = []
    if card:
        changes += [
            (experts, "_TOKENS_TO_REPAY_A_CAST", 0),
            (hardware, "fuses_grouped_attention", lambda _: "bf16" in config.precision),
        ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield


class _Spans:
    """Gives each call of a block its own span, forward and backward."""

    def __init__(self, model: LanguageModel, ledger: Ledger) -> None:
        self._ledger = ledger
        self.begin(LOADING)
        for block in model.blocks():
            block.register_forward_pre_hook(self._before, prepend=True)
            block.register_forward_hook(self._after, prepend=True)

    def begin(self, phase: str) -> None:
        self._phase, self._calls = phase, count()
        self._ledger.mark(phase)

    def _before(self, *_: Any) -> None:
        self._call = next(self._calls)
        self._ledger.mark(f"{self._phase}/forward/{self._call}")

    def _after(self, block: nn.Module, args: Any, output: Any) -> None:
        stream = output[0] if isinstance(output, list | tuple) else output
        if isinstance(stream, Tensor) and stream.requires_grad:
            span = f"{self._phase}/backward/{self._call}"
            stream.register_hook(lambda _: self._ledger.mark(span))


def _micro_batch(config: Config, model: LanguageModel, world: World, last: bool) -> MicroBatch:
    rows = config.train.micro_batch
    ids = partial(torch.zeros, rows, config.data.seq_len, dtype=torch.int64)
    batch = Batch(ids(), ids(), ids() if config.data.isolate_documents else None)
    return MicroBatch(batch, zero_carry(model, rows, world), last=last)


def _step(config: Config, parts: Parts, world: World, ledger: Ledger, spans: _Spans) -> None:
    """One micro-batch, which finds the gradients of earlier ones in place."""
    backend, model = parts.backend, parts.backend.model
    accumulates = config.accumulation(world.size) > 1
    trained = [p for p in model.parameters() if p.requires_grad]

    def sweep(work: Callable[[MicroBatch], Output]) -> Totals:
        if accumulates:
            for param in trained:
                param.grad = torch.zeros_like(param)
        # Hybrid sharding would hold a partial sum beside the gradients that stand in for it.
        last = not accumulates or config.backend.shard_size is not None
        work(_micro_batch(config, model, world, last))
        ledger.label((param.grad for param in trained), GRADIENTS)
        if not last and config.backend.name == "fsdp2":
            for unit in (model, *model.blocks()):
                getattr(unit, "reshard", lambda: None)()
        spans.begin(UPDATING)
        return Totals(torch.zeros(()), None, {}, None)

    stage = parts.schedule.stage(1)
    spans.begin(TRAINING)
    if config.gradient.mode == "mezo":
        backend.forward(_micro_batch(config, model, world, True))
        spans.begin(UPDATING)
        ledger.scratch(formulas.mezo_scratch(backend.weights(), not ledger.on_cpu))
    else:
        parts.method.step(backend, stage, sweep)


def on_device(config: Config, target: Target) -> tuple[str, ...]:
    return (ACTIVATIONS, BUFFERS) if target.card and config.backend.offload == "all" else KINDS


def trace(config: Config, target: Target, *, drop_gradients: bool = False) -> dict[str, Usage]:
    """The peak of each span, for a settled config on `ddp` in one process or on `fsdp2`.

    `drop_gradients` frees each gradient as soon as it is whole, as ZeRO-2 and 3 do.
    """
    ledger = Ledger(on_cpu=not target.card, compiled=config.compile is True)
    config = config.changed({"compile": False})
    model = build_model(config)
    spans = _Spans(model, ledger)

    def finished(param: Tensor) -> None:
        ledger.label([param.grad], GRADIENTS)
        param.grad = None

    with (
        _fake_world(target.world_size) as world,
        _shortcuts(config, target.card, ledger),
        FakeTensorMode(allow_non_fake_inputs=True),
        ledger.recording(),
    ):
        parts = assemble(config, model, world, 1)
        backend = parts.backend
        ledger.label((shard.data for shard in backend.weights()), WEIGHTS)
        ledger.label((shard.data for shard in backend.optimizer_state()), OPTIMIZER)
        for param in model.parameters():
            if drop_gradients and param.requires_grad:
                param.register_post_accumulate_grad_hook(finished)
        _step(config, parts, world, ledger, spans)
        spans.begin(SAVING)
        if config.eval.every:
            spans.begin(EVALUATING)
            model.eval()
            backend.forward(_micro_batch(config, model, world, True))
        return ledger.peaks(on_device(config, target))
