"""Traces a few blocks, and extrapolates to all.

Work is linear in the depth. The peak of memory is not, because it moves: from the end of the
backward pass to its start, say. The peak within the first block's call, the second's or the last's
is linear, and the blocks between them lie on a line, so the highest of those is the run's.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.costs import KINDS, Sizes, Usage
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import plain_model
from fsdp_trainer.planner.timing import Work
from fsdp_trainer.planner.tracing import Trace, trace
from fsdp_trainer.planner.usage import Target
from fsdp_trainer.registry import BACKENDS, MODELS


@cache
def _plain(recipe: str) -> LanguageModel:
    return plain_model(Config.model_validate_json(recipe))


def _model_of(config: Config) -> LanguageModel:
    return _plain(config.model_dump_json(include={"version", "model"}))


def _blend(config: Config, few: int) -> list[tuple[int, Config]]:
    """Shallow models that sum to the whole one under these factors, or else itself."""
    model = _model_of(config)
    depth, sizes = len(model.blocks()), Sizes.of(model)
    if depth <= 2 * few + 1 or depth * sizes.block + sizes.outside != sizes.total:
        return [(1, config)]
    sections = MODELS[config.model.kind].shallow(config.model, depth, few)
    if any(section == config.model for _, section in sections):
        return [(1, config)]
    blend = [(factor, config.changed({"model": section})) for factor, section in sections]
    try:
        # A model's depth may go by another name than its kind expects.
        total = sum(factor * Sizes.of(_model_of(part)).total for factor, part in blend)
    except UserError:
        total = 0
    return blend if total == sizes.total else [(1, config)]


def _from_the_ends(peaks: dict[str, Usage], reach: int) -> dict[str, Usage]:
    """With calls counted from the nearer end, so that models of any depth have the same spans."""
    ends, passes = {}, defaultdict(list)
    for span, usage in peaks.items():
        name, _, call = span.rpartition("/")
        if call.isdecimal():
            passes[name].append(usage)
        else:
            ends[span] = usage
    for name, calls in passes.items():
        ends |= {f"{name}/{at}": calls[at] for at in range(-reach, reach) if len(calls) >= reach}
    return ends


def _extrapolate(config: Config, target: Target, gradients: str) -> Trace:
    # A sharded block between two others holds most: one is prefetched, and one being reduced.
    reach = 2 if BACKENDS[config.backend.name].shards_weights else 1
    blend = [(factor, trace(part, target, gradients)) for factor, part in _blend(config, reach + 1)]
    if len(blend) == 1:
        return blend[0][1]
    ends = [(factor, _from_the_ends(each.peaks, reach)) for factor, each in blend]
    return Trace(
        {
            span: Usage({kind: sum(f * each[span][kind] for f, each in ends) for kind in KINDS})
            for span in ends[0][1]
        },
        {part: sum((f * t.work[part] for f, t in blend), Work()) for part in blend[0][1].work},
    )


_traces: dict[tuple[str, Target, str], Trace] = {}


def extrapolate(config: Config, target: Target, gradients: str) -> Trace:
    """Like `trace`, in a time that does not grow with the model's depth."""
    key = (config.model_dump_json(), target, gradients)
    if key not in _traces:
        _traces[key] = _extrapolate(config, target, gradients)
    return _traces[key]
