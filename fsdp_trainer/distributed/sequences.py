"""Context parallelism: each rank takes a stretch of every sequence.

Only attention looks at other tokens. There the ranks trade their stretch of all heads for the whole
length of some heads, so any attention kernel and any mask work as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from fsdp_trainer.contracts import IGNORE, Batch, LanguageModel
from fsdp_trainer.distributed.exchange import exchange
from fsdp_trainer.distributed.mesh import CONTEXT, Mesh
from fsdp_trainer.errors import UserError

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""On q, k and v of [rows, heads, length, head size]."""
Pad = Callable[[Tensor, int], Tensor]
"""Adds that many zeros to the end of each row."""


def cannot_split(model: nn.Module, cause: str) -> UserError:
    return UserError(
        f"backend.context_parallel: {type(model).__name__} cannot split a sequence, because "
        f"{cause}. Set it to 1."
    )


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        raise UserError(f"backend.context_parallel={ranks} must divide the model's {heads} heads.")


def attach(model: nn.Module, split: object) -> None:
    for module in model.modules():
        vars(module)["sequence_split"] = split


def active_split(module: nn.Module) -> SequenceSplit | None:
    """Tells any module of a model whether it is given only a stretch of each row."""
    split: SequenceSplit | None = getattr(module, "sequence_split", None)
    return split if split is not None and split.active else None


def split_sequences(model: LanguageModel, mesh: Mesh, pad_positions: Pad) -> None:
    if (group := mesh.group(CONTEXT)) is not None:
        split = SequenceSplit(group, pad_positions)
        attach(model, split)
        model.register_forward_pre_hook(lambda _, args: (split.own_stretch(args[0]), *args[1:]))


class SequenceSplit:
    whole: Batch
    """The latest batch, padded to a length that the ranks divide."""

    def __init__(self, group: dist.ProcessGroup, pad_positions: Pad) -> None:
        self.group, self._pad_positions, self.active = group, pad_positions, False

    def own_stretch(self, batch: Batch) -> Batch:
        """Returns this rank's stretch, always with positions.

        Sampling is not split: every rank computes the whole row.
        """
        self.active = batch.targets is not None
        if batch.targets is None:
            return batch
        inputs, targets, positions = batch
        if positions is None:
            positions = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs)
        if missing := -inputs.shape[1] % self.group.size():
            inputs = F.pad(inputs, (0, missing))
            targets = F.pad(batch.targets, (0, missing), value=IGNORE)
            positions = self._pad_positions(positions, missing)
        self.whole = Batch(inputs, targets, None if batch.positions is None else positions)
        return Batch(inputs, targets, positions).map(self.cut)

    def cut(self, rows: Tensor) -> Tensor:
        return rows.chunk(self.group.size(), 1)[self.group.rank()].contiguous()

    def attend(self, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ranks = self.group.size()
        # Ranks whose query heads share a key head each get a copy of it.
        copies = ranks // math.gcd(ranks, k.shape[1])
        if copies > 1:
            k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        # In one exchange, since a compiler is free to reorder those that are independent.
        parts = [rearrange(t, "b (r h) t d -> r b t (h d)", r=ranks) for t in (q, k, v)]
        joined = rearrange(self._trade(torch.cat(parts, 3)), "r b t w -> b (r t) w")
        q, k, v = (
            rearrange(whole, "b t (h d) -> b h t d", d=own.shape[3])
            for whole, own in zip(
                joined.split([part.shape[3] for part in parts], 2), (q, k, v), strict=True
            )
        )
        out = self._trade(rearrange(attention(q, k, v), "b h (r t) d -> r b t h d", r=ranks))
        return rearrange(out, "r b t h d -> b t (r h) d").transpose(1, 2)

    def _trade(self, x: Tensor) -> Tensor:
        ones = [1] * self.group.size()
        return exchange(x, self.group, ones, ones)
