"""Lets a node's first rank open and read the data for all of its ranks.

The work runs in a thread, but every collective is made by the main threads. So a reader that hangs
leaves no collective open, and a slow one causes no timeout, since the ranks send heartbeats.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.prefetch import Prefetcher

T = TypeVar("T")

_ITEM, _WAIT, _END, _ERROR = range(4)


def _broadcast(world: World, *message: Any) -> Any:
    box = [message]
    if world.node is not None:
        dist.broadcast_object_list(box, dist.get_global_rank(world.node, 0), world.node)
    return box[0]


def any_on_node(world: World, flag: bool) -> bool:
    votes = torch.tensor(int(flag))
    if world.node is not None:
        dist.all_reduce(votes, group=world.node)
    return bool(votes)


def _outcomes(items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    try:
        for item in items:
            yield _ITEM, item
        yield _END, None
    except Exception as error:
        yield _ERROR, error


def _lead(outcomes: Iterator[tuple[int, Any]], world: World) -> Iterator[Any]:
    for kind, value in outcomes:
        if kind == _ERROR and not isinstance(value, UserError):  # It may not survive pickling.
            cause = "".join(traceback.format_exception(value))
            _broadcast(world, kind, RuntimeError(f"Rank {world.rank} failed to read:\n{cause}"))
        else:
            _broadcast(world, kind, value)
        if kind == _ERROR:
            raise value
        if kind == _END:
            return
        yield value


def _follow(world: World, while_waiting: Callable[[], None]) -> Iterator[Any]:
    while (message := _broadcast(world))[0] != _END:
        kind, value = message
        if kind == _ERROR:
            raise value
        if kind == _ITEM:
            yield value
        else:
            while_waiting()


@contextmanager
def shared_items(
    items: Iterable[T], world: World, depth: int, while_waiting: Callable[[], None] = lambda: None
) -> Iterator[Iterator[T]]:
    """Gives the first rank's `items`, or its error, to all the node's ranks. Prefetches `depth`.

    The ranks call `while_waiting` together, periodically, while no item is ready. It may raise.
    """

    def wait_together() -> None:
        _broadcast(world, _WAIT, None)
        while_waiting()

    if world.local_rank:
        yield _follow(world, while_waiting)
        return
    with closing(Prefetcher(_outcomes(items), depth, wait_together)) as outcomes:
        yield _lead(outcomes, world)


def once_per_node(work: Callable[[], T], world: World) -> T:
    """Returns the first rank's result or error, however long it takes."""
    if world.node is None:
        return work()
    with shared_items((work() for _ in range(1)), world, depth=1) as results:
        return list(results)[0]
