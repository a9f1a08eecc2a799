"""Traces a few blocks, and extrapolates to all.

The peak of a run is not linear in its depth, because it moves: from the end of the backward pass
to its start, say. The peak within the first block's call, the second's or the last's is linear,
and the blocks between them lie on a line, so the highest of those is the run's.
"""

from __future__ import annotations

from collections import defaultdict

from fsdp_trainer.build import build_model
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.errors import UserError
from fsdp_trainer.planner.tracing import trace
from fsdp_trainer.planner.usage import KINDS, Target, Usage

Blend = list[tuple[int, Config]]
"""Shallow models, whose memory sums to the whole model's under these factors."""


def _count(model: LanguageModel) -> int:
    return sum(param.numel() for param in model.parameters())


def _at_depth(config: Config, depth: int) -> Config:
    if config.model.kind == "hf":
        return config.changed({"model.config": config.model.config | {"num_hidden_layers": depth}})
    if config.model.kind == "ternary":
        return config.changed({"model.n_layers": depth, "model.outer_layers": 0})
    return config.changed({"model.n_layers": depth})


def _blend(config: Config, model: LanguageModel) -> Blend:
    # Under FSDP2 a block between two others holds most: one is prefetched, and one being reduced.
    few, depth = 3 if config.backend.name == "fsdp2" else 2, len(model.blocks())
    whole, section = [(1, config)], config.model
    if depth <= 2 * few + 1:
        return whole
    if section.kind == "ternary" and max(section.loops) > 1 and section.looped.start:

        def shape(outer: int, middle: int) -> Config:
            layers = 2 * outer + middle
            return config.changed({"model.n_layers": layers, "model.outer_layers": outer})

        outer, middle = section.looped.start - 1, len(section.looped) - 1
        return [(1 - outer - middle, shape(1, 1)), (outer, shape(2, 1)), (middle, shape(1, 2))]
    blend = [(few + 1 - depth, _at_depth(config, few)), (depth - few, _at_depth(config, few + 1))]
    if section.kind != "hf":
        return blend
    # Its blocks may differ from one another, or its depth may go by another name.
    if len({_count(block) for block in model.blocks()}) > 1:  # type: ignore[arg-type]
        return whole
    try:
        blended = sum(factor * _count(build_model(part)) for factor, part in blend)
    except UserError:
        return whole
    return blend if blended == _count(model) else whole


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


_traces: dict[tuple[str, Target, bool], dict[str, Usage]] = {}


def extrapolate(
    config: Config, model: LanguageModel, target: Target, drop_gradients: bool = False
) -> dict[str, Usage]:
    """Like `trace`, for the model that the config describes."""
    key = (config.model_dump_json(), target, drop_gradients)
    if key not in _traces:
        blend = _blend(config, model)
        traces = [trace(part, target, drop_gradients=drop_gradients) for _, part in blend]
        if len(traces) > 1:
            reach = 2 if config.backend.name == "fsdp2" else 1
            traces = [_from_the_ends(each, reach) for each in traces]
        pairs = [(factor, each) for (factor, _), each in zip(blend, traces, strict=True)]
        _traces[key] = {
            span: Usage({k: sum(factor * each[span][k] for factor, each in pairs) for k in KINDS})
            for span in traces[0]
        }
    return _traces[key]
