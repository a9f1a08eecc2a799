"""Traces a few blocks, and extrapolates to all.

Work is linear in the depth. The peak of memory is not, because it moves: from the end of the
backward pass to its start, say. The peak within the first block's call, the second's or the last's
is linear, and the blocks between them lie on a line, so the highest of those is the run's. Where
blocks differ, the same holds for each round of their pattern.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from fsdp_trainer.config.schema import Config
from fsdp_trainer.costs import KINDS, Usage
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import plain_model
from fsdp_trainer.planner.timing import Work
from fsdp_trainer.planner.tracing import Trace, trace
from fsdp_trainer.planner.usage import Target
from fsdp_trainer.registry import BACKENDS, MODELS, HasDepth


@dataclass(frozen=True)
class _Shape:
    total: int
    blocks: list[int]
    """Both count weights."""


@cache
def _measure(recipe: str) -> _Shape:
    model = plain_model(Config.model_validate_json(recipe))
    blocks = [sum(p.numel() for p in block.parameters()) for block in model.blocks()]
    return _Shape(sum(p.numel() for p in model.parameters()), blocks)


def _shape(config: Config) -> _Shape:
    return _measure(config.model_dump_json(include={"version", "model"}))


def count_blocks(config: Config) -> int:
    return len(_shape(config).blocks)


def _pattern(blocks: list[int]) -> tuple[int, int]:
    """Returns how many blocks lead, and how many are then repeated: the fewest in all."""
    for count in range(1, len(blocks)):
        for period in range(1, count + 1):
            if blocks[count:] == blocks[count - period : -period]:
                return count - period, period
    return 0, max(1, len(blocks))


def blend(config: Config, few: int) -> list[tuple[int, Config]]:
    """Returns weighted models of about `few` repeats that sum to the whole one, or that one."""
    shape, kind = _shape(config), MODELS[config.model.kind]
    depth, (lead, period) = len(shape.blocks), _pattern(shape.blocks)
    least = lead + few * period + (depth - lead) % period
    if depth <= 2 * least + period or not isinstance(kind, HasDepth) or config.adapter.names_blocks:
        return [(1, config)]
    if period == 1:
        sections = kind.shallow(config.model, depth, least)
    else:
        small, larger = (kind.at_depth(config.model, n) for n in (least, least + period))
        rounds = (depth - least) // period
        sections = [(1 - rounds, small), (rounds, larger)]
    if any(section == config.model for _, section in sections):
        return [(1, config)]
    parts = [(factor, config.changed({"model": section})) for factor, section in sections]
    try:
        # A model's depth may go by another name than its kind expects.
        total = sum(factor * _shape(part).total for factor, part in parts)
    except UserError:
        total = 0
    return parts if total == shape.total else [(1, config)]


_traces: dict[tuple[str, Target, str, int], Trace] = {}


def trace_once(config: Config, target: Target, gradients: str = "made", growth: int = 1) -> Trace:
    key = (config.model_dump_json(), target, gradients, growth)
    if key not in _traces:
        _traces[key] = trace(config, target, gradients, growth)
    return _traces[key]


def _from_the_ends(peaks: dict[str, Usage], front: int, back: int) -> dict[str, Usage]:
    """Numbers calls from the nearer end, so that models of any depth have the same spans."""
    ends, passes = {}, defaultdict[str, dict[int, Usage]](dict)
    for span, usage in peaks.items():
        name, _, call = span.rpartition("/")
        if call.isdecimal():
            passes[name][int(call)] = usage
        else:
            ends[span] = usage
    for name, numbered in passes.items():
        calls = [numbered[call] for call in sorted(numbered)]
        ends |= {f"{name}/{at}": calls[at] for at in range(-back, front) if len(calls) >= front}
    return ends


def combine(traces: list[tuple[int, Trace]], front: int = 1, back: int = 1) -> Trace:
    """Returns their weighted sum, with the spans of the first and the last calls."""
    ends = [(factor, _from_the_ends(each.peaks, front, back)) for factor, each in traces]
    return Trace(
        {
            span: Usage({kind: sum(f * each[span][kind] for f, each in ends) for kind in KINDS})
            for span in ends[0][1]
        },
        {part: sum((f * t.work[part] for f, t in traces), Work()) for part in traces[0][1].work},
    )


def extrapolate(config: Config, target: Target, gradients: str) -> Trace:
    """Works like `trace`, in a time that does not grow with the model's depth."""
    # A sharded block between two others holds most: one is prefetched, and one being reduced.
    edge = 2 if BACKENDS[config.backend.name].shards_weights else 1
    traces = [(f, trace_once(part, target, gradients)) for f, part in blend(config, edge + 1)]
    if len(traces) == 1:
        return traces[0][1]
    lead, period = _pattern(_shape(config).blocks)
    return combine(traces, lead + edge * period, edge * period)
