"""Suggests what to try when nothing fits, or when a run has run out of memory."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace

from fsdp_trainer.config.schema import Config
from fsdp_trainer.planner import fitting, splitting
from fsdp_trainer.planner.depth import count_blocks
from fsdp_trainer.planner.fitting import (
    MICRO,
    NAME,
    OFFLOAD,
    RECOMPUTES,
    Changes,
    Choice,
    as_overrides,
)
from fsdp_trainer.planner.predicting import predict, resolved, whole_model
from fsdp_trainer.planner.timing import micro_rows
from fsdp_trainer.planner.usage import GIB, Plan, Target, gib
from fsdp_trainer.registry import BACKENDS

logger = logging.getLogger(__name__)

_MORE_CARDS = (2, 4, 8)
_WORTHWHILE = 0.95
"""A setting is suggested if it brings the peak down to this share."""


def _other_training(config: Config, target: Target) -> Iterator[Changes]:
    """Yields changes that save memory but alter the run, the mildest first."""
    pure: Changes = {}
    if not config.precision.endswith("_pure") and (not target.card or target.card.has_bf16):
        yield (pure := {"precision": "bf16_pure"})
    if target.host is not None and config.optim.clip:
        yield pure | {"optim.clip": 0, "optim.in_backward": True}
    if config.optim.name not in ("adamw8bit", "adafactor"):
        yield pure | {"optim.name": "adamw8bit"}
    if config.optim.name != "adafactor":
        yield pure | {"optim.name": "adafactor"}
    if config.adapter.kind == "none" and whole_model(config).third_party:
        yield pure | {"adapter.kind": "lora"}
    if config.adapter.base == "full" and whole_model(config).third_party:
        yield pure | {"adapter.kind": "lora", "adapter.base": "nf4"}
    if config.data.seq_len >= 256:
        yield {"data.seq_len": config.data.seq_len // 4}


def peaks(plan: Plan, target: Target) -> str:
    """Formats the device's peak, and the host's if that has a limit and is another figure."""
    if target.host is None or not (target.card or target.world_size > 1):
        return gib(plan.device_peak)
    return f"{gib(plan.device_peak)}, and {gib(target.host_needed(plan))} of the host"


def _as_option(size: float) -> str:
    return f"{-(-size * 100 // GIB) / 100:g}GB"


def _remedy(name: str, config: Config, choice: Choice, target: Target) -> str:
    settings = as_overrides(fitting.differences(config, choice.config, target))
    chosen = f", with {' '.join(settings)}" if settings else ""
    return f"{name} ({peaks(choice.plan, target)}{chosen})"


def what_would_fit(
    config: Config, target: Target, stated: Collection[str], budget: float, closest: Choice
) -> list[str]:
    """Returns remedies, each with the settings that `--fit` would then choose.

    `closest` came nearest to fitting.
    """
    remedies = []

    def consider(name: str, changes: Changes, target: Target, stated: Collection[str]) -> bool:
        logger.info("Trying %s.", name)
        changed = config.changed(changes)
        if choice := splitting.fastest(changed, target, stated, budget):
            remedies.append(_remedy(name, changed, choice, target))
        return choice is not None

    if kept := [key for key in fitting.KEYS if key in stated]:
        named = "the settings" if len(kept) == len(fitting.KEYS) else ", ".join(kept)
        consider(f"leaving {named} to --fit", {}, target, ())
    if config.backend.name != "auto":
        consider("backend.name=auto", {"backend": {}}, target, stated)
    for ranks in (target.world_size * times for times in _MORE_CARDS if target.card):
        if consider(f"{ranks} cards", {}, replace(target, world_size=ranks), stated):
            break
    for changes in _other_training(config, target):
        consider(" ".join(as_overrides(changes)), changes, target, stated)
    larger, plan = [], closest.plan
    if plan.device_peak > budget:
        larger.append(f"a card of {_as_option(plan.device_peak / config.memory.fraction)}")
    if not target.host_holds(plan):
        larger.append(f"a host of {_as_option(target.host_needed(plan))}")
    return [*remedies, _remedy(" and ".join(larger), config, closest, target)]


def _smaller(config: Config, target: Target) -> Iterator[Changes]:
    """Yields single steps towards less memory, the cheapest first."""
    if (rows := micro_rows(config, target)) > 1:
        yield {MICRO: -(-rows // 2)}
    if config.backend.offload == "all" and config.backend.resident_blocks:
        yield {fitting.RESIDENT: min(config.backend.resident_blocks, count_blocks(config)) // 2}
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
