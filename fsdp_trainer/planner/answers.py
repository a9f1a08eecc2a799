"""The three questions that are asked of this package, answered in plain values.

They trace, so they need a process with no process group: a rank asks through apart.py.
"""

from __future__ import annotations

from collections.abc import Collection

from fsdp_trainer import capabilities, hardware
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json
from fsdp_trainer.planner import advice, fitting
from fsdp_trainer.planner.predicting import device_of, predict, settle, with_model
from fsdp_trainer.planner.usage import GIB, KINDS, Plan, Target, Usage, gib

USUAL_CARD = 16 * GIB


def _heading(config: Config, target: Target, plan: Plan) -> str:
    ranks, offload = target.world_size, config.backend.offload
    trained = f" ({plan.trainable:,} trained)" if plan.trainable != plan.params else ""
    place = ("card" if target.card else "CPU rank") + "s" * (ranks > 1)
    backend = config.backend.name + f" (offload {offload})" * (offload != "none")
    return (
        f"{plan.params:,} parameters{trained} on {ranks} {place}: {backend}, {config.precision}, "
        f"{config.optim.name}, recompute={config.recompute}, micro-batches of "
        f"{min(config.train.micro_batch, fitting.own_rows(config, target))} x {config.data.seq_len}"
    )


def _table(name: str, phases: dict[str, Usage]) -> list[str]:
    lines = [f"{name + ', GiB':<13}" + "".join(f"{kind:>12}" for kind in (*KINDS, "total"))]
    for phase, usage in phases.items():
        sizes = [*(usage[kind] for kind in KINDS), usage.total()]
        lines.append(f"  {phase:<11}" + "".join(f"{size / GIB:12.2f}" for size in sizes))
    return lines


def _size_here(config: Config, target: Target) -> int:
    """What a plan is held against when no size is given."""
    device = device_of(target)
    if config.device == "cpu":
        return hardware.total_memory(hardware.CPU) // target.world_size
    return hardware.total_memory(device) if target.card and device else USUAL_CARD


def plan(
    config: Config, target: Target, size: int | None = None, stated: Collection[str] = ()
) -> Json:
    """With a `size`, for the settings that fit it; if none do, for those that come closest."""
    capabilities.warn_of_unused_settings(config)
    config, changes, remedies = with_model(config), {}, []
    budget = int((size or _size_here(config, target)) * config.memory.fraction)
    choice = None
    if size is not None:
        choice = fitting.fastest(config, target, stated, budget)
        choice = choice or fitting.smallest(config, target, stated)
    if choice is None:
        choice = fitting.Choice(settle(config, target), predict(config, target))
    else:
        changes = fitting.differences(config, choice.config, target)
    found, overrides = choice.plan, fitting.as_overrides(changes)
    fits, peak = found.device_peak <= budget, gib(found.device_peak)
    room = f"{gib(budget)} ({config.memory.fraction:.0%} of {gib(budget / config.memory.fraction)})"
    if size is None:
        verdict = f"The predicted peak of {peak} {'fits' if fits else 'does not fit'} in {room}."
        verdict += "" if fits else " --fit SIZE looks for settings that do."
    elif fits:
        settings = " ".join(overrides) or "the recipe's own"
        verdict = f"Fastest settings that fit in {room}: {settings}. Predicted peak: {peak}."
    else:
        remedies = advice.what_would_fit(config, target, stated, budget, found.device_peak)
        verdict = (
            f"Nothing fits in {room}: the least that this run needs is {peak}. "
            "Each of these would fit:" + "".join(f"\n  {remedy}" for remedy in remedies)
        )
    if size is not None and choice.config.backend.offload != "none" and target.card:
        verdict += f"\nEach rank also needs {gib(found.host_peak)} of host memory."
    lines = [_heading(choice.config, target, found), "", *_table("Device", found.device)]
    if target.card:
        lines += ["", *_table("Host", found.host)]
    how = "Traced on fake tensors" if found.traced else "Activations traced, the rest by formula"
    lines += ["", f"{how}; for each rank, less the idle process.", verdict]
    return {
        "params": found.params,
        "device_peak_bytes": found.device_peak,
        "host_peak_bytes": found.host_peak,
        "fits": fits,
        "overrides": overrides,
        "trainable_params": found.trainable,
        "budget_bytes": budget,
        "target": "card" if target.card else "cpu",
        "method": "trace" if found.traced else "formula",
        "peak_phase": found.peak_phase,
        "device": {p: {kind: usage[kind] for kind in KINDS} for p, usage in found.device.items()},
        "host": {p: {kind: usage[kind] for kind in KINDS} for p, usage in found.host.items()},
        "remedies": remedies,
        "verdict": verdict,
        "text": "\n".join(lines),
    }


def explain(config: Config, target: Target) -> Json:
    """For a run that has run out of memory."""
    config = with_model(config)
    found = predict(config, target)
    parts = ", ".join(f"{k} {found.device[found.peak_phase][k] / GIB:.2f}" for k in KINDS)
    text = f"The plan for each rank is {gib(found.device_peak)} while {found.peak_phase}: {parts}"
    text += f"; and {gib(found.host_peak)} on the host." if target.card else "."
    return {"breakdown": text, "next": advice.next_setting(config, target, found.device_peak)}
