"""The fastest settings that fit a budget, among those that leave the training itself unchanged.

Speed is ranked by a rough model of a GPU, not measured. A prediction takes seconds, so the search
tries only what could beat the best so far, and skips whatever a failure has already ruled out.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError
from fsdp_trainer.planner.predicting import predict, settle
from fsdp_trainer.planner.usage import ACTIVATIONS, TRAINING, Plan, Target

Changes = dict[str, Any]
NAME, OFFLOAD, RESHARD = "backend.name", "backend.offload", "backend.reshard"
MICRO, RECOMPUTE = "train.micro_batch", "recompute"
KEYS = (MICRO, RECOMPUTE, NAME, OFFLOAD, RESHARD)
"""All that may be changed."""
RECOMPUTE_COSTS = {"none": 1.0, "selective": 1.08, "full": 1.33}
# Fixed costs of a micro-batch, as the tokens that could be trained in that time.
_LAUNCH_TOKENS, _GATHER_TOKENS, _HOST_TOKENS = 256, 512, 4096
_HOST_UPDATE_TOKENS = 16384
_TIE = 0.01
"""A gain in time below this share is not worth more memory, or another trace."""
# Without a backend named, ZeRO is taken only for what it alone can do.
_LAYOUTS = (("ddp", "none"), ("fsdp2", "none"), ("zero2", "optimizer"), ("fsdp2", "all"))


def own_rows(config: Config, target: Target) -> int:
    return -(-config.train.global_batch // target.world_size)


def cost(config: Config, target: Target) -> float:
    """A step's time, relative to that of its arithmetic."""
    backend, length = config.backend, config.data.seq_len
    fixed = float(_LAUNCH_TOKENS)
    if backend.name not in ("ddp", "zero1"):
        gathers = (
            2 if backend.name == "zero3" or (backend.name == "fsdp2" and backend.reshard) else 0
        )
        fixed += _GATHER_TOKENS * (1 + gathers) / 3
    fixed += _HOST_TOKENS * {"none": 0, "optimizer": 1 / 3, "all": 1}[backend.offload]
    fixed *= config.accumulation(target.world_size)
    fixed += _HOST_UPDATE_TOKENS * (backend.offload != "none")
    return RECOMPUTE_COSTS[config.recompute] + fixed / (own_rows(config, target) * length)


def allowed(config: Config, changes: Changes, target: Target) -> Config | None:
    """The changed config, unless `train` would refuse it."""
    try:
        changed = settle(config.changed(changes), target)
        for key, value in changed.backend.deepspeed.items():
            # DeepSpeed JSON may spell out the batch's shape.
            actual = {
                "train_micro_batch_size_per_gpu": changed.train.micro_batch,
                "gradient_accumulation_steps": changed.accumulation(target.world_size),
            }
            if value != "auto" and actual.get(key, value) != value:
                return None
    except UserError:
        return None
    return changed


def layouts(config: Config, target: Target, stated: Collection[str]) -> Iterator[Changes]:
    """Roughly from the fastest to the smallest. A backend that the recipe names is kept."""
    backend = config.backend
    offloads = ["none", "optimizer", "all"]
    if OFFLOAD in stated or backend.deepspeed:
        offloads = [backend.offload]
    elif not target.card:
        offloads = ["none"]  # A CPU has nowhere to offload to.
    pairs = _LAYOUTS if backend.name == "auto" else product([backend.name], offloads)
    for name, offload in pairs:
        alone = target.world_size == 1 and offload == "none"
        if offload not in offloads or (alone and name == "fsdp2" and backend.name == "auto"):
            continue
        free = name == "fsdp2" and RESHARD not in stated
        for reshard in (
            ([True] if alone or offload == "all" else [False, True]) if free else [backend.reshard]
        ):
            yield {NAME: name, OFFLOAD: offload, RESHARD: reshard}


def _micro_batches(config: Config, target: Target, stated: Collection[str]) -> list[int]:
    """From the smallest: those that divide a rank's rows, and those that halve them."""
    if MICRO in stated:
        return [config.train.micro_batch]
    rows = own_rows(config, target)
    divisors = {size for size in range(1, rows + 1) if rows % size == 0}
    return sorted(divisors | {-(-rows // 2**times) for times in range(rows.bit_length() + 1)})


def families(config: Config, target: Target, stated: Collection[str]) -> list[list[Config]]:
    """For each layout and recomputation, the runs that differ in their micro-batch alone."""
    recomputes = [config.recompute] if RECOMPUTE in stated else list(RECOMPUTE_COSTS)
    sizes, found = _micro_batches(config, target, stated), []
    for layout, recompute in product(layouts(config, target, stated), recomputes):
        runs = (allowed(config, layout | {RECOMPUTE: recompute, MICRO: n}, target) for n in sizes)
        if family := [run for run in runs if run is not None]:
            found.append(family)
    return found


@dataclass(frozen=True)
class Choice:
    config: Config
    """Settled."""
    plan: Plan


def _rules_out(failed: Choice, run: Config, budget: float) -> bool:
    if failed.config.backend != run.backend:
        return False
    # The other phases gain nothing from recomputation, and little from a smaller micro-batch.
    phases = failed.plan.device.items()
    if any(u.total() - u[ACTIVATIONS] > budget for phase, u in phases if phase != TRAINING):
        return True
    fewer = RECOMPUTE_COSTS[run.recompute] <= RECOMPUTE_COSTS[failed.config.recompute]
    return fewer and run.train.micro_batch >= failed.config.train.micro_batch


def smallest(config: Config, target: Target, stated: Collection[str]) -> Choice | None:
    """The settings that need least, or None if `train` would refuse them all."""
    runs = [family[0] for family in families(config, target, stated)]
    return Choice(runs[-1], predict(runs[-1], target)) if runs else None


def _next_guess(fitting: Choice, left: list[Config], budget: float) -> int:
    """The largest micro-batch that fits if activations grow in proportion, or else the next."""
    plan = fitting.plan
    growth = 1 + (budget - plan.device_peak) / max(1, plan.device[TRAINING][ACTIVATIONS])
    rows = growth * fitting.config.train.micro_batch
    return max(0, sum(run.train.micro_batch <= rows for run in left) - 1)


def fastest(
    config: Config, target: Target, stated: Collection[str], budget: float
) -> Choice | None:
    best: Choice | None = None
    failures: list[Choice] = []
    price = partial(cost, target=target)
    for left in sorted(families(config, target, stated), key=lambda family: price(family[0])):
        at = 0  # The smallest first, since most families end there.
        while left := [run for run in left if not best or price(run) < price(best.config) - _TIE]:
            run = left[at := min(at, len(left) - 1)]
            if any(_rules_out(failed, run, budget) for failed in failures):
                left, at = left[:at], at // 2
            elif (tried := Choice(run, predict(run, target))).plan.device_peak > budget:
                failures.append(tried)
                left, at = left[:at], at // 2
            else:
                best, left = tried, left[at + 1 :]
                at = _next_guess(tried, left, budget)
    return best


def differences(config: Config, chosen: Config, target: Target) -> Changes:
    """What to change in `config` to get `chosen` on any machine."""
    changes = {key: chosen.at(key) for key in KEYS if chosen.at(key) != config.at(key)}
    if target.world_size == 1 and changes.get(NAME) == "ddp":
        del changes[NAME]  # What `auto` means for one process, wherever it is.
    return changes


def as_overrides(changes: Changes) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in changes.items()]
