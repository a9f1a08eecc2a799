"""Holds this process's rank, device and process groups, and collectives over Python values."""

from __future__ import annotations

import atexit
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_trainer.config.schema import Config
from fsdp_trainer.distributed import rendezvous, shutdown, tasks
from fsdp_trainer.distributed.mesh import CONTEXT, EXPERT, REPLICATE, ROWS, SHARD, Mesh
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import hardware, host_memory

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    """This many ranks are on this node."""
    host: dist.ProcessGroup | None = None
    """This gloo group carries host values, so exchanging them never synchronises with the GPU."""
    node: dist.ProcessGroup | None = None
    """This gloo group joins the node's ranks for reading data. It is None for a lone rank."""
    shard_size: int = 1
    expert_size: int = 1
    context_size: int = 1

    @property
    def local_rank(self) -> int:
        return 0 if self.node is None else self.node.rank()

    @cached_property
    def mesh(self) -> Mesh:
        sizes = {SHARD: self.shard_size, EXPERT: self.expert_size, CONTEXT: self.context_size}
        sizes[REPLICATE] = self.size // (self.shard_size * self.expert_size)
        sizes[ROWS] = self.size // self.context_size
        return Mesh(self.device.type, self.rank, sizes)

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduces in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        votes = torch.tensor(int(flag))
        dist.all_reduce(votes, group=self.host)
        return bool(votes)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Returns every rank's result. If any rank raises a UserError, all raise it."""
        result: Any
        try:
            result = work()
        except UserError as error:
            result = error
        results = self.gather(result)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def first(self, work: Callable[[], T]) -> T:
        """Works like `each`, but rank 0 does the work on behalf of all."""
        result: Any = self.each(work if self.rank == 0 else lambda: None)[0]
        return result

    def for_thread(self) -> World:
        """Returns a copy for a background thread, whose calls must not mix with the loop's."""
        return self if self.size == 1 else replace(self, host=_host_group(dist.group.WORLD, "side"))


@cache
def _host_group(default: dist.ProcessGroup, purpose: str) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_group(backend="gloo")
    return group


@cache
def _node_group(host: dist.ProcessGroup) -> dist.ProcessGroup | None:
    nodes = [""] * host.size()
    dist.all_gather_object(nodes, shutdown.node_name(), group=host)
    members = [[r for r, n in enumerate(nodes) if n == node] for node in dict.fromkeys(nodes)]
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(members, backend="gloo")[0]
    return group if group.size() > 1 else None


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def _local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or world_size())


def _prefer_loopback() -> None:
    """Ranks on one node need not listen on the network."""
    address = os.environ.get("MASTER_ADDR", "127.0.0.1")
    is_local = world_size() == 1 or address in ("127.0.0.1", "localhost")
    if is_local and "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def ensure_group(device: torch.device, minutes_to_join: float = 0) -> None:
    """Creates the default process group. FSDP2 and ZeRO need one even in a single process."""
    if dist.is_initialized():
        return
    _prefer_loopback()
    store: dist.Store
    if world_size() == 1:
        store, rank, size = dist.HashStore(), 0, 1
    else:
        size = world_size()
        store, rank = rendezvous.meet(size, minutes_to_join)
        shutdown.share_failures(store.clone())  # type: ignore[attr-defined]
    backend = hardware.collective_backend(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_leave)


def share_of_cores(own: Collection[int], on_node: Sequence[Collection[int]]) -> int:
    """Divides each core among the node's ranks that may run on it, and returns this one's sum."""
    sharers = Counter(core for cores in on_node for core in cores)
    return max(1, int(sum(Fraction(1, sharers[core]) for core in own)))


def _set_threads(world: World) -> None:
    node, own = shutdown.node_name(), hardware.own_cores()
    on_node = [cores for name, cores in world.gather((node, own)) if name == node]
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(share_of_cores(own, on_node))


def _require_one_run(config: Config, world: World) -> None:
    """Tasks may be meant as separate runs, as in a sweep."""
    if len(set(world.gather((config.model_dump_json(), *sys.argv[1:])))) > 1:
        raise UserError(
            f"The {world.size} tasks are ranks of one run, but their settings or arguments "
            f"differ. {tasks.ALONE}"
        )


def connect(config: Config) -> World:
    """Joins the launcher's ranks, or the process group that the caller already has."""
    shutdown.watch()
    host_memory.configure()
    local_rank = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
    device = hardware.claim_device(config.device, local_rank, config.memory.fraction)
    if world_size() == 1:
        return World(device)
    ensure_group(device, config.train.hang_minutes)
    host = _host_group(dist.group.WORLD, "loop")
    world = World(
        device, dist.get_rank(), dist.get_world_size(), _local_size(), host, _node_group(host)
    )
    world = replace(world, context_size=config.backend.context_parallel)
    _set_threads(world)
    if tasks.adopted:
        _require_one_run(config, world)
    return world
