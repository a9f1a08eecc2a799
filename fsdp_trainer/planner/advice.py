"""What to try when nothing fits, or when a run has run out of memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from fsdp_trainer.config.schema import Config
from fsdp_trainer.planner import fitting
from fsdp_trainer.planner.fitting import MICRO, NAME, OFFLOAD, RECOMPUTES, Changes, as_overrides
from fsdp_trainer.planner.predicting import predict, resolved, whole_model
from fsdp_trainer.planner.timing import micro_rows
from fsdp_trainer.planner.usage import GIB, Plan, Target, gib
from fsdp_trainer.registry import BACKENDS

_MORE_CARDS = (2, 4, 8)
_WORTHWHILE = 0.95
"""A setting is suggested if it brings the peak down to this share."""


def _other_training(config: Config, target: Target) -> Iterator[Changes]:
    """Changes that save memory but alter the run, the mildest first."""
    pure: Changes = {}
    if not config.precision.endswith("_pure") and (not target.card or target.card.has_bf16):
        yield (pure := {"precision": "bf16_pure"})
    if target.host is not None and config.optim.clip:
        yield pure | {"optim.clip": 0, "optim.in_backward": True}
    if config.optim.name not in ("adamw8bit", "adafactor"):
        yield pure | {"optim.name": "adamw8bit"}
    if config.optim.name != "adafactor":
        yield pure | {"optim.name": "adafactor"}
    if config.adapter.kind == "none" and whole_model(config).foreign:
        yield pure | {"adapter.kind": "lora"}
    if config.adapter.base == "full" and whole_model(config).foreign:
        yield pure | {"adapter.kind": "lora", "adapter.base": "nf4"}
    if config.data.seq_len >= 256:
        yield {"data.seq_len": config.data.seq_len // 4}


def peaks(plan: Plan, target: Target) -> str:
    """The host's is named if it has a limit, and is more than the same memory again."""
    if target.host is None or not (target.card or target.world_size > 1):
        return gib(plan.device_peak)
    return f"{gib(plan.device_peak)}, and {gib(target.host_needed(plan))} of the host"


def _as_option(size: float) -> str:
    return f"{-(-size * 100 // GIB) / 100:g}GB"


def what_would_fit(
    config: Config, target: Target, stated: Collection[str], budget: float, closest: Plan
) -> list[str]:
    """`closest` is the nearest that the search came to fitting."""

    def peak(changes: Changes, target: Target, stated: Collection[str]) -> str | None:
        choice = fitting.smallest(config.changed(changes), target, stated, budget)
        return peaks(choice.plan, target) if choice and choice.fits(target, budget) else None

    remedies = []
    if (kept := [key for key in fitting.KEYS if key in stated]) and (size := peak({}, target, ())):
        named = "the settings" if len(kept) == len(fitting.KEYS) else ", ".join(kept)
        remedies.append(f"leaving {named} to --fit ({size})")
    if config.backend.name != "auto" and (size := peak({"backend": {}}, target, stated)):
        remedies.append(f"backend.name=auto ({size})")
    for ranks in (target.world_size * times for times in _MORE_CARDS if target.card):
        if size := peak({}, replace(target, world_size=ranks), stated):
            remedies.append(f"{ranks} cards ({size})")
            break
    for changes in _other_training(config, target):
        if size := peak(changes, target, stated):
            remedies.append(f"{' '.join(as_overrides(changes))} ({size})")
    larger = []
    if closest.device_peak > budget:
        larger.append(f"a card of {_as_option(closest.device_peak / config.memory.fraction)}")
    if not target.host_holds(closest):
        larger.append(f"a host of {_as_option(target.host_needed(closest))}")
    return [*remedies, f"{' and '.join(larger)} ({peaks(closest, target)})"]


def _smaller(config: Config, target: Target) -> Iterator[Changes]:
    """Single steps towards less memory, the cheapest first."""
    if (rows := micro_rows(config, target)) > 1:
        yield {MICRO: -(-rows // 2)}
    for mode in RECOMPUTES[RECOMPUTES.index(config.recompute) + 1 : RECOMPUTES.index("offload")]:
        yield {fitting.RECOMPUTE: mode}
    if not config.backend.reshard:
        yield {fitting.RESHARD: True}
    backend = BACKENDS[config.backend.name]
    for other in BACKENDS.values():
        if other.shards_weights and other.library == backend.library:
            if target.world_size > 1 and not backend.shards_weights:
                yield {NAME: other.name}
            if target.card and config.backend.offload != "all":
                yield {NAME: other.name, OFFLOAD: "all"}
    if target.card and config.recompute != "offload":
        yield {fitting.RECOMPUTE: "offload"}
    yield from _other_training(config, target)


def next_setting(config: Config, target: Target, peak: int) -> str | None:
    config = resolved(config, target)
    for changes in _smaller(config, target):
        run = fitting.allowed(config, changes, target)
        if run and (lower := predict(run, target).device_peak) <= _WORTHWHILE * peak:
            return f"{' '.join(as_overrides(changes))} (predicted peak {gib(lower)})"
    return None
