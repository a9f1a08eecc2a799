"""Scores continuations through the backend, so that it works on a sharded model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_trainer.contracts import IGNORE, Backend, Batch
from fsdp_trainer.distributed.mesh import CONTEXT, DATA
from fsdp_trainer.distributed.world import World
from fsdp_trainer.objectives import Examples, Logits, Objective
from fsdp_trainer.training.loop.batches import Accumulator, own_rows
from fsdp_trainer.training.loop.inference import evaluating, zero_carry

_PASS_TOKENS = 64
"""A pass reads every weight, which costs about as much as this many more tokens."""

Ids = tuple[int, ...]


class Continuation(NamedTuple):
    """Asks how likely the last `length` of these tokens are, after the others."""

    tokens: Ids
    length: int


Score = tuple[float, bool]
"""A continuation's log-probability, and whether each of its tokens was the most likely."""


class _Collector(Objective):
    """Adds each wanted token's log-probability, and a miss unless it is the most likely, to its
    continuation's two sums.
    """

    def __init__(self, wanted: list[tuple[int, int, int, int]], stretch: int, sums: Tensor) -> None:
        """Takes each token's continuation, row, position and id, and this rank's part of a row."""
        self._wanted, self._stretch, self._sums = wanted, stretch, sums

    def examples(self, rows: Batch) -> Examples:
        return Examples(rows, {"wanted": torch.tensor(self._wanted, dtype=torch.int64).view(-1, 4)})

    def loss(self, logits: Logits, examples: Examples) -> tuple[Tensor, dict[str, Tensor]]:
        wanted, length = examples.extras["wanted"], logits.targets.shape[1]
        wanted = wanted[wanted[:, 2] // length == self._stretch]
        owners, rows, positions, tokens = wanted.T.contiguous()
        log_probs, most_likely = logits.ranked(rows * length + positions % length, tokens)
        both = torch.stack([log_probs.double(), (most_likely != tokens).double()], 1)
        self._sums.index_add_(0, owners, both)
        return -log_probs.sum(), {}


def _before_the_cuts(rows: list[Ids], ranks: int) -> list[Ids]:
    """Cuts shorter rows off the end while that saves more padding than another pass costs."""
    while True:
        saved, cut = max(
            ((len(rows) - at) * (len(rows[0]) - len(rows[at])), at)
            for at in range(0, len(rows), ranks)
        )
        if saved <= ranks * _PASS_TOKENS:
            return rows
        rows = rows[:cut]


@dataclass(frozen=True)
class Likelihood:
    """Every rank calls it with the same continuations, and gets all their scores."""

    backend: Backend
    world: World
    micro_tokens: int
    """How many tokens a rank takes in one pass, unless a single row is longer."""
    stopping: Callable[[], bool] = lambda: False

    def __call__(self, continuations: Sequence[Continuation]) -> list[Score]:
        sharing: dict[Ids, list[int]] = defaultdict(list)
        for number, continuation in enumerate(continuations):
            sharing[continuation.tokens[:-1]].append(number)
        sums = torch.zeros(len(continuations), 2, dtype=torch.float64, device=self.world.device)
        # Every length is new, and none is worth compiling.
        with evaluating(self.backend.model), torch.compiler.set_stance("force_eager"):
            for rows in self._batches(sorted(sharing, key=len, reverse=True)):
                asked = [{number: continuations[number] for number in sharing[row]} for row in rows]
                self._add_scores(rows, asked, sums)
        return [(log_prob, not misses) for log_prob, misses in self.world.sum(sums).tolist()]

    def _batches(self, longest_first: list[Ids]) -> Iterator[list[Ids]]:
        """Yields one micro-batch for each rank at a time, of rows that are about equally long."""
        ranks, start = self.world.mesh.size(*DATA), 0
        while start < len(longest_first):
            length = len(longest_first[start])
            rows = longest_first[start : start + ranks * max(1, self.micro_tokens // length)]
            yield (rows := _before_the_cuts(rows, ranks))
            start += len(rows)

    def _add_scores(
        self, rows: list[Ids], asked: list[dict[int, Continuation]], sums: Tensor
    ) -> None:
        world, own, length = self.world, own_rows(len(rows), self.world), len(rows[0])
        inputs = torch.tensor([row + (0,) * (length - len(row)) for row in rows])
        # The model learns no more from these than where the padding begins.
        targets = torch.tensor([row[1:] + (0,) + (IGNORE,) * (length - len(row)) for row in rows])
        wanted = [
            (number, row - own.start, position - 1, tokens[position])
            for row in own
            for number, (tokens, scored) in asked[row].items()
            for position in range(len(tokens) - scored, len(tokens))
        ]
        collector = _Collector(wanted, world.mesh.index(CONTEXT), sums)
        each = -(-len(rows) // world.mesh.size(*DATA))
        carry, batch = zero_carry(self.backend.model, len(own), world), Batch(inputs, targets)
        Accumulator(world, batch, each, carry, 0, self.stopping, collector)(self.backend.forward)
