"""Defines the planner's inputs and results: a size, a target and a plan."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from fsdp_trainer.costs import GPUS_A_NODE, Phases
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.cards import Card

MIB, GIB = 1 << 20, 1 << 30
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([mgt])i?b?", re.IGNORECASE)


def parse_size(text: str, flag: str = "--fit") -> int:
    """Cards are sold in binary units, whatever the box says: a 16GB card holds 16 GiB."""
    match = _SIZE.fullmatch(text.strip())
    if match is None or not float(match[1]):
        raise UserError(f"{flag} {text}: expected a size with its unit, such as 16GB.")
    return int(float(match[1]) * MIB * 1024 ** "mgt".index(match[2].lower()))


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


@dataclass(frozen=True)
class Target:
    """Describes the hardware that a run is planned for."""

    world_size: int
    card: Card | None = None
    """It is None for a CPU, whose one memory all counts as the device's."""
    installed: bool = False
    """Says whether the card is this machine's."""
    # No trace depends on these two, so they are no part of a cache's key.
    host: int | None = field(default=None, compare=False)
    """A node's ranks may use this much host memory together. None sets no limit."""
    node_size: int = field(default=GPUS_A_NODE, compare=False)
    """A node has at most this many ranks."""

    @property
    def on_a_node(self) -> int:
        return min(self.world_size, self.node_size)

    def host_needed(self, plan: Memory) -> int:
        return self.on_a_node * (plan.host_peak if self.card else plan.device_peak)

    def dropped(self, plan: Memory, host: int | None = None) -> int:
        """Returns the mapped bytes of a rank for which the host, or a smaller one, has no room."""
        room = min(filter(None, (self.host, host)), default=None)
        excess = 0 if room is None else -((room - self.host_needed(plan)) // self.on_a_node)
        return max(0, min(plan.mapped, excess))

    def host_holds(self, plan: Memory) -> bool:
        least = self.host_needed(plan) - self.on_a_node * plan.mapped
        return self.host is None or least <= self.host

    def holds(self, plan: Memory, budget: float) -> bool:
        """`budget` is the device's."""
        return plan.device_peak <= budget and self.host_holds(plan)


@dataclass(frozen=True)
class Speed:
    """Describes one rank's optimizer step."""

    seconds: float
    launches: int
    waits: int
    sent: int


@dataclass(frozen=True)
class Memory:
    """Holds the fullest rank's usage at the peak of each phase."""

    device: Phases
    host: Phases
    mapped: int = field(default=0, kw_only=True)
    """This much of the weights in host memory is files' pages, which the system may drop."""

    @property
    def peak_phase(self) -> str:
        return max(self.device, key=lambda phase: self.device[phase].total())

    @property
    def device_peak(self) -> int:
        return self.device[self.peak_phase].total()

    @property
    def host_peak(self) -> int:
        return max(usage.total() for usage in self.host.values())


@dataclass(frozen=True)
class Plan(Memory):
    speed: Speed
    traced: bool = True
    """It is False if a formula gave all but the activations."""
    from_disk: int = 0
    """These mapped bytes have no room on the host, and are in none of the other figures."""
