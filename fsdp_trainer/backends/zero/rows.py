"""Shows ZeRO's flat ranges to an optimizer as whole rows.

A row belongs to the rank that holds its first element. So a range may begin with a head, which is
part of an earlier rank's row, and its own last row may lack a tail, which lies on one or more later
ranks. Only those ends travel, all in one collective. A row of a stack is a whole matrix.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fsdp_trainer.backends.zero.internals import Slot
from fsdp_trainer.contracts import Optimizer, Shard, StepPlan
from fsdp_trainer.runtime.private.torch import foreach_copy_

JOINED = 1 << 24
"""A rank copies so many master weights at a time to join tails to them, or one tensor's rows."""


class _End(NamedTuple):
    peer: int
    name: str
    size: int


class Rows:
    def __init__(self, slots: Sequence[Slot], group: ProcessGroup | None) -> None:
        self._group, rank = group, group.rank() if group else 0
        self._slots = {slot.name: slot for slot in slots}
        self._heads: list[_End] = []
        self._tails: list[_End] = []
        self.batches: list[list[str]] = [[]]
        """The names, in the same parts on every rank. Each is small enough to be `joined`."""
        self.shards: dict[str, Shard] = {}
        """The masters' rows. Those that have a tail hold values only while they are `joined`."""
        self._is_cut, room = False, JOINED
        for slot in slots:
            width = math.prod(slot.shape[1:]) or 1
            firsts = [edge + -edge % width for edge in slot.edges]
            sizes, copied = tuple(stop - start for start, stop in pairwise(firsts)), 0
            for holder, (start, stop) in enumerate(pairwise(slot.edges)):
                if head := min(firsts[holder], stop) - start:
                    owner = bisect_right(slot.edges, firsts[holder] - width) - 1
                    self._is_cut, copied = True, max(copied, sizes[owner])
                    if holder == rank:
                        self._heads.append(_End(owner, slot.name, head))
                    if owner == rank:
                        self._tails.append(_End(holder, slot.name, head))
            if copied > max(0, room):
                self.batches.append([])
                room = JOINED
            self.batches[-1].append(slot.name)
            room -= copied
            shape = (sizes[rank] // width, *slot.shape[1:])
            body = slot.shard(slot.master).data[firsts[rank] - slot.start :]
            data = body.view(shape) if len(body) == sizes[rank] else _hollow(body, shape)
            self.shards[slot.name] = Shard(slot.name, slot.shape, firsts[rank], data, sizes)
        self._heads.sort(key=lambda end: end.peer)
        self._tails.sort(key=lambda end: end.peer)

    def _trade(
        self, parts: Sequence[Tensor], sent: Sequence[_End], received: Sequence[_End], like: Tensor
    ) -> Sequence[Tensor]:
        if self._group is None or not self._is_cut:
            return []
        coming, going = ([0] * self._group.size() for _ in range(2))
        for counts, ends in ((coming, received), (going, sent)):
            for end in ends:
                counts[end.peer] += end.size
        incoming, outgoing = like.new_empty(sum(coming)), torch.cat([like.new_empty(0), *parts])
        dist.all_to_all_single(incoming, outgoing, coming, going, group=self._group)
        return incoming.split([end.size for end in received])

    def _own_heads(self, ranges: Mapping[str, Tensor]) -> list[Tensor]:
        return [ranges[end.name][: end.size] for end in self._heads]

    def _pieces(
        self, ranges: Mapping[str, Tensor], tails: Sequence[Tensor]
    ) -> dict[str, list[Tensor]]:
        """Returns what each tensor's rows consist of: the range less its head, then any tail."""
        pieces = defaultdict(list)
        for name, slot in self._slots.items():
            pieces[name].append(ranges[name][self.shards[name].start - slot.start :])
        for end, tail in zip(self._tails, tails, strict=True):
            pieces[end.name].append(tail)
        return pieces

    def _fetch_tails(self, ranges: Mapping[str, Tensor]) -> Sequence[Tensor]:
        like = next(iter(ranges.values()))
        return self._trade(self._own_heads(ranges), self._heads, self._tails, like)

    def gather(self, ranges: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the rows of tensors that are divided as the masters are. Most are views."""
        return {
            name: (torch.cat(pieces) if pieces[1:] else pieces[0]).view_as(self.shards[name].data)
            for name, pieces in self._pieces(ranges, self._fetch_tails(ranges)).items()
        }

    @contextmanager
    def borrowed_tails(self) -> Iterator[dict[str, list[Tensor]]]:
        """Gives the pieces of the masters' rows, and afterwards sends the tails back."""
        masters = {name: slot.shard(slot.master).data for name, slot in self._slots.items()}
        tails = self._fetch_tails(masters)
        yield self._pieces(masters, tails)
        returned = self._trade(tails, self._tails, self._heads, next(iter(masters.values())))
        if returned:
            foreach_copy_(self._own_heads(masters), list(returned))

    @contextmanager
    def joined(self, pieces: Mapping[str, Sequence[Tensor]]) -> Iterator[None]:
        """Inside, these names' `shards` hold their pieces' values, and may be changed."""
        cut = [(self.shards[name].data, parts) for name, parts in pieces.items() if parts[1:]]
        for rows, parts in cut:
            rows.set_(torch.cat(list(parts)).view_as(rows))  # type: ignore[call-overload]
        yield
        for rows, parts in cut:
            foreach_copy_(list(parts), rows.view(-1).split([len(part) for part in parts]))
            rows.set_(_hollow(rows, rows.shape))  # type: ignore[call-overload]


def _hollow(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros(()).expand(shape)


@dataclass(frozen=True)
class OnRows:
    """Steps ZeRO's masters with an optimizer that was made on `rows.shards`."""

    optimizer: Optimizer
    rows: Rows

    def update(
        self, grads: Mapping[str, Tensor], plan: StepPlan, divisor: Tensor, skip: Tensor
    ) -> None:
        with self.rows.borrowed_tails() as pieces:
            for names in self.rows.batches:
                with self.rows.joined({name: pieces[name] for name in names}):
                    self.optimizer.update({n: grads[n] for n in names}, plan, divisor, skip)

    def state(self) -> list[Shard]:
        return self.optimizer.state()
