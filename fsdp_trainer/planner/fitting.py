"""Finds the fastest settings that fit a budget, among those that leave the training unchanged.

A prediction takes a second or two. So the search goes by estimates, and predicts only the settings
that are winning. That corrects the estimates or rules settings out, until the winner is known.
"""

from __future__ import annotations

import logging
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any

from fsdp_trainer.config.capabilities import CONTEXT, EXPERTS
from fsdp_trainer.config.schema import Config
from fsdp_trainer.costs import ACTIVATIONS, TRAINING
from fsdp_trainer.errors import UserError
from fsdp_trainer.planner.estimates import Estimator
from fsdp_trainer.planner.predicting import predict, resolved, whole_model
from fsdp_trainer.planner.timing import own_rows, reading
from fsdp_trainer.planner.usage import Memory, Plan, Target
from fsdp_trainer.registry import BACKENDS, OFFLOADS

logger = logging.getLogger(__name__)

Changes = dict[str, Any]
NAME, OFFLOAD, RESHARD = "backend.name", "backend.offload", "backend.reshard"
MICRO, RECOMPUTE, RESIDENT = "train.micro_batch", "recompute", "backend.resident_blocks"
KEYS = (MICRO, RECOMPUTE, NAME, OFFLOAD, RESIDENT, RESHARD, EXPERTS, CONTEXT)
"""The search may change only these."""
RECOMPUTES = ("none", "selective", "full", "offload")
_TIE = 0.99
"""Settings must bring the time down to this share to be worth more memory, or another trace."""
_MARGIN = 0.9
"""A plan may be wrong, so `auto` keeps within this share of the budget, and offload, whose speed
depends on an unknown host, must bring the time down to it."""
_OPTIMISM = 0.85
"""A layout is taken to need this share of its estimated time, until it has been predicted once."""


def allowed(config: Config, changes: Changes, target: Target) -> Config | None:
    """Returns the changed config, unless `train` would refuse it."""
    try:
        changed = resolved(config.changed(changes), target)
    except UserError:
        return None
    # DeepSpeed JSON may spell out the batch's shape.
    actual = {
        "train_micro_batch_size_per_gpu": changed.train.micro_batch,
        "gradient_accumulation_steps": changed.accumulation(target.world_size),
    }
    given = changed.backend.deepspeed
    return changed if all(given.get(k, v) in (v, "auto") for k, v in actual.items()) else None


def _automatic(offload: str, ranks: int) -> list[str]:
    """Another library's backend is taken only for what torch's own cannot do."""
    kinds = [kind for kind in BACKENDS.values() if kind.automatic]
    if offload != "none":
        kinds = [kind for kind in kinds if kind.can(OFFLOADS[offload], ranks)]
    elif ranks == 1:
        kinds = [kind for kind in kinds if not kind.shards_weights]
    kinds.sort(key=lambda kind: kind.shards_weights)
    return [kind.name for kind in [k for k in kinds if k.library == "torch"] or kinds[:1]]


def layouts(config: Config, target: Target, stated: Collection[str]) -> Iterator[Changes]:
    """Yields them from the largest to the smallest. A backend that the recipe names is kept."""
    backend, ranks = config.backend, target.world_size
    levels = ["none", *OFFLOADS] if target.card else ["none"]  # A CPU has nowhere to offload to.
    for offload in [backend.offload] if OFFLOAD in stated or backend.deepspeed else levels:
        for name in _automatic(offload, ranks) if backend.name == "auto" else [backend.name]:
            reshards = [backend.reshard]
            if BACKENDS[name].can_stay_gathered and RESHARD not in stated:
                reshards = [False, True] if ranks > 1 and offload == "none" else [True]
            layout = {NAME: name, OFFLOAD: offload} | ({} if RESIDENT in stated else {RESIDENT: 0})
            yield from (layout | {RESHARD: each} for each in reshards)


def _micro_batches(config: Config, target: Target, stated: Collection[str]) -> list[int]:
    """Returns the sizes that divide a rank's rows and those that halve them, smallest first."""
    if MICRO in stated:
        return [config.train.micro_batch]
    rows = own_rows(config, target)
    divisors = {size for size in range(1, rows + 1) if rows % size == 0}
    return sorted(divisors | {-(-rows // 2**times) for times in range(rows.bit_length() + 1)})


def families(config: Config, target: Target, stated: Collection[str]) -> list[list[Config]]:
    """Groups by layout and recomputation the runs that differ in their micro-batch alone."""
    modes = [mode for mode in RECOMPUTES if target.card or mode != "offload"]
    recomputes = [config.recompute] if RECOMPUTE in stated else modes
    sizes = _micro_batches(config, target, stated)
    found: list[list[Config]] = []
    for layout, recompute in product(layouts(config, target, stated), recomputes):
        runs = (allowed(config, layout | {RECOMPUTE: recompute, MICRO: n}, target) for n in sizes)
        # `optim.in_backward=auto` comes on with the largest, which may so need less memory.
        found += [list(group) for _, group in groupby(filter(None, runs), lambda run: run.optim)]
    return found


@dataclass(frozen=True)
class Choice:
    config: Config
    """It is resolved."""
    plan: Plan

    def fits(self, target: Target, budget: float) -> bool:
        return target.holds(self.plan, budget)


def _fills(run: Config, target: Target, stated: Collection[str]) -> bool:
    """Tells whether the search chooses how many of this run's blocks stay on the GPU."""
    streams = run.backend.offload == "all" and BACKENDS[run.backend.name].can_keep_blocks
    return streams and target.card is not None and RESIDENT not in stated


def _filled(run: Config, memory: Callable[[Config], Memory], budget: float) -> Config:
    """Keeps as many blocks on the GPU as fit. All those runs share one trace."""
    counts = range(1, len(whole_model(run).blocks()) + 1)
    most = bisect_right(
        counts, budget, key=lambda n: memory(run.changed({RESIDENT: n})).device_peak
    )
    return run.changed({RESIDENT: most})


def _try(run: Config, target: Target, room: float | None = None) -> Choice:
    """With a `room`, blocks stay on the GPU until they fill it."""
    shown = {key: run.at(key) for key in (MICRO, RECOMPUTE, NAME)}
    if run.backend.offload != "none":
        shown[OFFLOAD] = run.backend.offload
    if not run.backend.reshard:
        shown[RESHARD] = False
    shown |= {key: run.at(key) for key in (EXPERTS, CONTEXT) if run.at(key) > 1}
    logger.info("  tracing %s", " ".join(as_overrides(shown)))
    if room is not None:
        run = _filled(run, lambda each: predict(each, target), room)
    return Choice(run, predict(run, target))


def offloads(run: Config) -> bool:
    return run.backend.offload != "none" or run.recompute == "offload"


def _rules_out(
    failed: Choice, run: Config, target: Target, budget: float, fills: bool = False
) -> bool:
    """Returns whether `run` needs too much, given that `failed` does."""
    if (failed.config.backend, failed.config.optim) != (run.backend, run.optim):
        return False
    no_fewer_rows = run.train.micro_batch >= failed.config.train.micro_batch
    keeps_more = RECOMPUTES.index(run.recompute) <= RECOMPUTES.index(failed.config.recompute)
    # Only the blocks' inputs come and go on the host.
    pins_less = failed.config.recompute == "offload" != run.recompute
    pins_less |= failed.config.recompute == run.recompute == "offload" and not no_fewer_rows
    if target.card and not target.host_holds(failed.plan) and not pins_less:
        # Fewer activations would leave room for blocks that the host now holds.
        return not fills or (keeps_more and no_fewer_rows)
    if target.card and failed.plan.device_peak <= budget:
        return False
    # The other phases gain nothing from recomputation, and little from a smaller micro-batch.
    phases = failed.plan.device.items()
    if any(u.total() - u[ACTIVATIONS] > budget for phase, u in phases if phase != TRAINING):
        return True
    return keeps_more and no_fewer_rows


def smallest(
    config: Config, target: Target, stated: Collection[str], budget: float
) -> Choice | None:
    """Returns the settings that need least of the device, or None if `train` would refuse them all.

    If the host cannot hold those, others that fit both, or else those that ask least of the host.
    """
    runs = [family[0] for family in reversed(families(config, target, stated))]
    if RECOMPUTE not in stated:
        runs = [run for run in runs if run.recompute in ("full", "offload")]
    close: list[Choice] = []
    for _, layout in groupby(runs, lambda run: run.backend):
        ordered = sorted(layout, key=lambda run: (run.recompute == "full", run.train.micro_batch))
        for run in ordered:
            tried = _try(run, target)
            too_large = tried.plan.device_peak > budget
            if tried.fits(target, budget) or (too_large and not close):
                return tried
            if too_large:
                break
            close.append(tried)
    return min(close, key=lambda choice: choice.plan.host_peak, default=None)


@dataclass(eq=False)
class _Candidate:
    run: Config
    estimate: float
    reading: float
    """It waits at least this long for the disk, besides."""
    tried: Choice | None = None

    def seconds(self, corrections: dict[str, float]) -> float:
        if self.tried:
            return self.tried.plan.speed.seconds
        return self.estimate * corrections.get(self.run.backend.name, _OPTIMISM) + self.reading


def _winner(candidates: list[_Candidate], corrections: dict[str, float]) -> _Candidate:
    """Each has to beat the best of those before it by a margin."""
    if not corrections:  # The fastest is the likeliest to end the search.
        return min(candidates, key=lambda each: each.estimate + each.reading)
    best = candidates[0]
    for each in candidates:
        margin = _MARGIN if offloads(each.run) and not offloads(best.run) else _TIE
        if each.seconds(corrections) < margin * best.seconds(corrections):
            best = each
    return best


def fastest(
    config: Config, target: Target, stated: Collection[str], budget: float
) -> Choice | None:
    if not (found := families(config, target, stated)):
        return None
    estimate = Estimator(found[0][0], _automatic("none", 1)[0], target)

    def at_best(run: Config, bound: Callable[[Config], Memory]) -> Config:
        return _filled(run, bound, budget) if _fills(run, target, stated) else run

    def may_fit(run: Config, bound: Callable[[Config], Memory]) -> bool:
        return target.holds(bound(at_best(run, bound)), budget)

    def candidate(run: Config) -> _Candidate:
        dropped = target.dropped(estimate.floor(filled := at_best(run, estimate.floor)))
        return _Candidate(run, estimate.seconds(filled), reading(run, target, dropped))

    found = [family for family in found if may_fit(family[0], estimate.state)]
    found.sort(key=lambda family: estimate.seconds(family[0]))
    runs = [run for family in found for run in family if may_fit(run, estimate.floor)]
    left = [candidate(run) for run in runs]
    corrections: dict[str, float] = {}
    while left:
        best = _winner(left, corrections)
        if best.tried:
            return best.tried
        fills = _fills(best.run, target, stated)
        best.tried = tried = _try(best.run, target, budget if fills else None)
        working = tried.plan.speed.seconds - reading(best.run, target, tried.plan.from_disk)
        corrections[best.run.backend.name] = working / best.estimate
        if not tried.fits(target, budget):
            failed = Choice(best.run, tried.plan)
            left = [c for c in left if not _rules_out(failed, c.run, target, budget, fills)]
    return None


def automatic(config: Config, target: Target, budget: float) -> Config:
    """Resolves it. On several GPUs `auto` is the safest backend, or a faster one that fits."""
    safest = resolved(config, target)
    if config.backend.name != "auto" or not target.card or target.world_size == 1:
        return safest
    names = _automatic(config.backend.offload, target.world_size)
    runs = [allowed(config, {NAME: name}, target) for name in names if name != safest.backend.name]
    plans = [(run, predict(run, target)) for run in runs if run]
    roomy = [(run, plan) for run, plan in plans if plan.device_peak <= _MARGIN * budget]
    if not roomy:
        return safest
    return min([(safest, predict(safest, target)), *roomy], key=lambda p: p[1].speed.seconds)[0]


def differences(config: Config, chosen: Config, target: Target) -> Changes:
    """Returns what to change in `config` to get `chosen` on any machine."""
    changes = {key: chosen.at(key) for key in KEYS if chosen.at(key) != config.at(key)}
    if target.world_size == 1 and changes.get(NAME) == _automatic("none", 1)[0]:
        del changes[NAME]  # What `auto` means for one process, wherever it is.
    return changes


def as_overrides(changes: Changes) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in changes.items()]
