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


def split_sequences(model: LanguageModel, mesh: Mesh) -> None:
    if (group := mesh.group(CONTEXT)) is not None:
        split = SequenceSplit(group)
        attach(model, split)
        model.register_forward_pre_hook(lambda _, args: (split.own_stretch(args[0]), *args[1:]))


class SequenceSplit:
    whole: Batch
    """The latest batch, padded to a length that the ranks divide."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.active = group, False

    def own_stretch(self, batch: Batch) -> Batch:
        """Returns this rank's stretch, always with positions.

        Sampling is not split: every rank computes the whole row.
        """
        self.active = batch.targets is not None
        if batch.targets is None:
            return batch
        if missing := -batch.inputs.shape[1] % self.group.size():
            targets = F.pad(batch.targets, (0, missing), value=IGNORE)
            batch = batch.map(lambda t: F.pad(t, (0, missing)))._replace(targets=targets)
        own = self.whole = batch
        if own.positions is None:
            positions = torch.arange(own.inputs.shape[1], device=own.inputs.device)
            own = own._replace(positions=positions.expand_as(own.inputs))
        return own.map(self.cut)

    def cut(self, rows: Tensor) -> Tensor:
        return rows.chunk(self.group.size(), 1)[self.group.rank()].contiguous()

    def attend(self, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ranks = self.group.size()
        # Ranks whose query heads share a key head each get a copy of it.
        copies = ranks // math.gcd(ranks, k.shape[1])
        if copies > 1:
            k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        whole = (
            self._trade(t, "b (r h) t d -> r b h t d", "r b h t d -> b h (r t) d")
            for t in (q, k, v)
        )
        return self._trade(
            attention(*whole), "b h (r t) d -> r b h t d", "r b h t d -> b (r h) t d"
        )

    def _trade(self, x: Tensor, cut: str, join: str) -> Tensor:
        ones = [1] * self.group.size()
        return rearrange(exchange(rearrange(x, cut, r=len(ones)), self.group, ones, ones), join)
