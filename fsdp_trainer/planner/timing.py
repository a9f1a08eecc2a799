"""Predicts a step's time from each kernel's roofline, its launches, collectives and the bus."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DTYPES
from fsdp_trainer.costs import GPUS_A_NODE, Sizes, Traffic
from fsdp_trainer.kernels.transfer import streams_update
from fsdp_trainer.planner import rates as constants
from fsdp_trainer.planner.counter import Operation
from fsdp_trainer.planner.rates import Rates, rates_of
from fsdp_trainer.planner.usage import Speed, Target

FIRST, MIDDLE, LAST, UPDATE = "first", "middle", "last", "update"
"""A step has these parts. Its first and last micro-batch may cast, gather or reduce for all."""
_BACKWARD_SHARE = 2 / 3


@dataclass(frozen=True)
class Work:
    """Counts what one rank does in a part of a step."""

    seconds: float = 0
    """This is the time of the kernels alone."""
    launches: float = 0
    bytes: float = 0
    waits: float = 0
    sent: float = 0
    bus: float = 0
    """This many bytes are copied between host and GPU."""
    pinned: float = 0
    """Its activations take this much host memory."""

    def __add__(self, other: Work) -> Work:
        return Work(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __sub__(self, other: Work) -> Work:
        return self + -1 * other

    def __rmul__(self, factor: float) -> Work:
        return Work(*(factor * value for value in vars(self).values()))


def _roofline(operation: Operation, rates: Rates) -> float:
    seconds = operation.bytes / rates.bandwidth
    if operation.blocks:
        seconds += operation.sent / rates.link
    if operation.flops:
        rate = rates.attention if operation.is_attention else rates.products
        # A few sizes stand for all, since each may have to be timed.
        sides = [min(1024, max(32, 1 << side.bit_length() - 1)) for side in operation.sides if side]
        size = max(sides[:2]) if operation.is_attention else min(sides)
        seconds = max(seconds, operation.flops / rate(operation.dtype, size))
    return seconds


def work_by_part(operations: Iterable[Operation], rates: Rates) -> dict[str, Work]:
    rows = defaultdict(list)
    for op in operations:
        counts = (op.launches, op.bytes, op.waits, op.sent, op.bus, op.pinned)
        rows[op.part].append((_roofline(op, rates), *counts))
    return {part: Work(*map(sum, zip(*each, strict=True))) for part, each in rows.items()}


def own_rows(config: Config, target: Target) -> int:
    return -(-config.train.global_batch // config.data_ranks(target.world_size))


def micro_rows(config: Config, target: Target) -> int:
    return min(config.train.micro_batch, own_rows(config, target))


def _busy(work: Work, target: Target) -> float:
    """The host queues a GPU's kernels while it works, unless it has to wait for a result."""
    launching = work.launches * constants.LAUNCH_SECONDS
    queued = target.card is not None and not work.waits
    return max(work.seconds, launching) if queued else work.seconds + launching


def _update(config: Config, target: Target, traced: Work, traffic: Traffic) -> Work:
    moved = traced.bytes if traffic.update is None else traffic.update
    streamed = 1 - traffic.resident
    if target.card and streams_update(config):  # Its copies and its kernels take turns.
        copying = streamed * traced.bus / rates_of(target).bus
        return replace(traced, seconds=traced.seconds + copying)
    if target.card and config.backend.offload != "none":
        share = constants.HOST_MEMORY / min(target.world_size, GPUS_A_NODE)
        on_host = streamed * (moved / share + traced.launches * constants.LAUNCH_SECONDS)
        return Work(on_host + (1 - streamed) * moved / rates_of(target).bandwidth, sent=traced.sent)
    if traffic.update is None:
        return traced
    rates, dtype = rates_of(target), DTYPES[config.precision]
    products = traffic.flops / rates.products(dtype, 1024) if traffic.flops else 0
    return replace(traced, seconds=moved / rates.bandwidth + products)


def _copying(target: Target, work: Work, busy: float, traffic: Traffic, sizes: Sizes) -> float:
    """Returns the time that copies to and from the host add to a micro-batch."""
    bus, staging = rates_of(target).bus, 2 * traffic.staged / constants.HOST_MEMORY
    seconds = max(staging, (work.bus + traffic.streamed) / bus)
    # A block is fetched only while the one before it runs, so a resident one hides just its input.
    hiding = (1 - traffic.resident) * busy + traffic.resident * min(busy, work.bus / bus)
    # The thread that stages is also the one that launches.
    launching = staging + work.launches * constants.LAUNCH_SECONDS - busy if staging else 0
    ends = max(seconds * sizes.outside / sizes.total, traffic.ends / bus)
    return max(seconds - hiding, ends, launching)


def reading(config: Config, target: Target, dropped: float) -> float:
    """Returns a step's time for mapped pages that do not fit, which every pass reads anew."""
    return 2 * config.accumulation(target.world_size) * target.on_a_node * dropped / constants.DISK


def step_speed(
    config: Config, target: Target, parts: dict[str, Work], traffic: Traffic, sizes: Sizes
) -> Speed:
    """`traffic` is what the traced parts leave out."""
    count, link = config.accumulation(target.world_size), rates_of(target).link
    # The last micro-batch may be short.
    filled = own_rows(config, target) / (count * micro_rows(config, target))
    times = {FIRST: 1, MIDDLE: count - 2, LAST: 1} if count > 1 else {FIRST: 1}
    total = _update(config, target, parts.get(UPDATE, Work()), traffic) + Work(sent=traffic.after)
    seconds = _busy(total, target) + total.sent / link
    engine = Work(traffic.moved / rates_of(target).bandwidth, traffic.launches)
    for part in filter(times.get, times):
        once = traffic.once if part == (LAST if count > 1 else FIRST) else 0
        work = parts[part] + engine + Work(sent=traffic.each + once)
        busy = _busy(replace(work, seconds=filled * work.seconds), target)
        sending = work.sent / link
        if target.card:
            # Nothing hides the embedding's and the head's share: they come first and last.
            hiding = busy * (_BACKWARD_SHARE if once == work.sent else 1)
            sending = max(sending - hiding, sending * sizes.outside / sizes.total)
            own = replace(work, bus=filled * work.bus)
            sending += _copying(target, own, busy, traffic, sizes)
        total += times[part] * work
        seconds += times[part] * (busy + sending)
    if target.card:
        seconds += traffic.bus / rates_of(target).bus
        total += Work(waits=traffic.waits)
    return Speed(seconds, round(total.launches), round(total.waits), round(total.sent))
