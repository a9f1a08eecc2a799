"""Answers the questions that are asked of this package, in plain values.

They trace, so they need a process with no process group: a rank asks through worker.py.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch

from fsdp_trainer.config import capabilities
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DTYPES, Json
from fsdp_trainer.costs import KINDS, Phases, Sizes
from fsdp_trainer.errors import UserError
from fsdp_trainer.planner import advice, fitting, splitting
from fsdp_trainer.planner.predicting import (
    count_steps,
    predict,
    sizes_of,
    step_flops,
    step_tokens,
    whole_model,
    with_model,
)
from fsdp_trainer.planner.timing import micro_rows
from fsdp_trainer.planner.usage import GIB, Plan, Target, gib
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS, Card

_USUAL_CARDS = ("rtx4080", "rtx4090", "rtx5090", "h100", "h200")


def _card_of_size(size: int) -> Card:
    """Returns the usual card of that size, of which the driver keeps a little."""
    cards = [CARDS[name] for name in _USUAL_CARDS]
    matches = (card for card in cards if 0.97 * size < card.memory <= size)
    return next(matches, replace(cards[0], memory=size))


def choose_target(
    config: Config, world_size: int, size: int | None = None, card: str | None = None
) -> Target:
    """Returns the device that `train` would take, unless the question needs a card."""
    if card is not None:
        if config.device == "cpu":
            raise UserError(f"--card {card} and device=cpu disagree. Leave one of them out.")
        return Target(world_size, CARDS[card])
    if config.device != "cpu" and hardware.count_gpus():
        return Target(world_size, hardware.gpu(torch.device(0)), installed=True)
    implied = config.device == "auto" and (size is not None or config.backend.offload != "none")
    on_gpu = implied or config.device not in ("auto", "cpu")
    return Target(world_size, _card_of_size(size or 16 * GIB) if on_gpu else None)


def _memory(config: Config, target: Target, size: int | None) -> int:
    """Returns what `memory.fraction` is a share of."""
    if target.card:
        return min(target.card.memory, size or target.card.memory)
    return size or hardware.total_memory(hardware.CPU) // target.world_size


def _heading(config: Config, target: Target, sizes: Sizes) -> str:
    ranks, backend = target.world_size, config.backend.label
    trained = f" ({sizes.trainable:,} trained)" if sizes.trainable != sizes.total else ""
    place = f"{target.card.name} card" if target.card else "CPU rank"
    if ranks > 1:
        place += "s"
    rows = "pairs of" if config.objective.reads_pairs else "x"
    compiled = "compiled, " if config.compile is True else ""
    return (
        f"{sizes.total:,} parameters{trained} on {ranks} {place}: {backend}, {config.precision}, "
        f"{config.optim.name}, recompute={config.recompute}, {compiled}"
        f"micro-batches of {micro_rows(config, target)} {rows} {config.data.seq_len}"
    )


def _table(name: str, phases: Phases) -> list[str]:
    lines = [f"{name + ', GiB':<13}" + "".join(f"{kind:>12}" for kind in (*KINDS, "total"))]
    for phase, usage in phases.items():
        sizes = [*(usage[kind] for kind in KINDS), usage.total()]
        lines.append(f"  {phase:<11}" + "".join(f"{size / GIB:12.2f}" for size in sizes))
    return [*lines, ""]


def _speed(config: Config, target: Target, plan: Plan) -> tuple[Json, str]:
    speed, steps = plan.speed, count_steps(config)
    with hardware.simulate(None if target.installed else target.card):
        device = torch.device(0) if target.installed else hardware.CPU
        ceiling = hardware.matmul_ceiling(device, DTYPES[config.precision])
    rate = step_tokens(config) / speed.seconds
    mfu = step_flops(config) / speed.seconds / target.world_size / ceiling
    hours = None if steps is None else steps * speed.seconds / 3600
    text = f"Predicted speed: {rate:,.0f} tok/s ({mfu:.0%} MFU), {speed.seconds:.3g} s a step"
    text += "." if hours is None else f", {hours:,.2f} hours in all."
    if target.card:
        text += (
            f"\nIn a step each rank launches {speed.launches:,} kernels, waits for its GPU "
            f"{speed.waits:,} times and sends {gib(speed.sent)}."
        )
    counts = {"kernels_per_step": speed.launches, "syncs_per_step": speed.waits}
    rates = {"tok_per_s": rate, "mfu": mfu, "hours": hours}
    return rates | counts | {"sent_bytes_per_step": speed.sent}, text


def plan(
    config: Config, target: Target, size: int | None = None, stated: Collection[str] = ()
) -> Json:
    """Plans the run. With a `size`, it takes the settings that fit, or else the closest."""
    capabilities.warn_of_unused_settings(config)
    config, changes, remedies = with_model(config), {}, []
    memory = _memory(config, target, size)
    budget, choice = int(memory * config.memory.fraction), None
    if size is not None:
        choice = splitting.fastest(config, target, stated, budget)
        choice = choice or fitting.smallest(config, target, stated, budget)
    if choice is None:
        run = fitting.automatic(config, target, budget)
        choice = fitting.Choice(run, predict(run, target))
    else:
        changes = fitting.differences(config, choice.config, target)
    found, overrides = choice.plan, fitting.as_overrides(changes)
    fits, peak = choice.fits(target, budget), advice.peaks(found, target)
    room = f"{gib(budget)} ({config.memory.fraction:.0%} of {gib(memory)})"
    if target.host is not None:
        room += f" and a host of {gib(target.host)}"
    if size is None and target.host is not None:
        verdict = f"The run {'fits' if fits else 'does not fit'} in {room}. Predicted peak: {peak}."
        if not fits:
            remedies = advice.what_would_fit(config, target, fitting.KEYS, budget, choice)
    elif size is None:
        verdict = f"The predicted peak of {peak} {'fits' if fits else 'does not fit'} in {room}."
        if not fits:
            verdict += " --fit SIZE looks for settings that do."
    elif fits:
        settings = " ".join(overrides) or "the recipe's own"
        verdict = f"Fastest settings that fit in {room}: {settings}. Predicted peak: {peak}."
    else:
        remedies = advice.what_would_fit(config, target, stated, budget, choice)
        verdict = f"Nothing fits in {room}: the least that this run needs is {peak}."
    if remedies:
        verdict += " Each of these would fit:" + "".join(f"\n  {remedy}" for remedy in remedies)
    if size is not None and target.host is None and target.card and fitting.offloads(choice.config):
        verdict += f"\nEach rank also needs {gib(found.host_peak)} of host memory."
    if found.from_disk:
        verdict += f"\nEach rank reads {gib(found.from_disk)} of weights from disk in every pass."
    sizes, (speed, timing) = sizes_of(whole_model(config)), _speed(choice.config, target, found)
    lines = [_heading(choice.config, target, sizes), "", *_table("Device", found.device)]
    if target.card:
        lines += _table("Host", found.host)
    how = "Traced on fake tensors" if found.traced else "Activations traced, the rest by formula"
    lines += [f"{how}; for each rank, less the idle process.", timing, verdict]
    return {
        "params": sizes.total,
        "device_peak_bytes": found.device_peak,
        "host_peak_bytes": found.host_peak,
        "mapped_bytes": found.mapped,
        "from_disk_bytes": found.from_disk,
        "fits": fits,
        "overrides": overrides,
        **speed,
        "trainable_params": sizes.trainable,
        "budget_bytes": budget,
        "host_budget_bytes": target.host,
        "target": "card" if target.card else "cpu",
        "card": target.card.name if target.card else None,
        "method": "trace" if found.traced else "formula",
        "peak_phase": found.peak_phase,
        "device": {p: {kind: usage[kind] for kind in KINDS} for p, usage in found.device.items()},
        "host": {p: {kind: usage[kind] for kind in KINDS} for p, usage in found.host.items()},
        "remedies": remedies,
        "verdict": verdict,
        "text": "\n".join(lines),
    }


def backend(config: Config, target: Target) -> Json:
    """Returns what `backend.name=auto` means here."""
    budget = _memory(config, target, None) * config.memory.fraction
    return {"name": fitting.automatic(with_model(config), target, budget).backend.name}


def explain(config: Config, target: Target) -> Json:
    """Explains the memory of a run that has run out of it."""
    config = with_model(config)
    found = predict(config, target)
    parts = ", ".join(f"{k} {found.device[found.peak_phase][k] / GIB:.2f}" for k in KINDS)
    text = f"The plan for each rank is {gib(found.device_peak)} while {found.peak_phase}: {parts}"
    text += f"; and {gib(found.host_peak)} on the host." if target.card else "."
    return {"breakdown": text, "next": advice.next_setting(config, target, found.device_peak)}
