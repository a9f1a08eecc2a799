"""Measures how evenly a mixture of experts spreads its tokens."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fsdp_trainer.contracts import Json


def summarise_loads(layers: Iterable[Tensor]) -> Json:
    """Returns metrics from each layer's tokens per expert, on the CPU.

    Each number is the worst layer's, since one collapsed router would hide in a mean.
    """
    counts = [layer.double() for layer in layers if layer.any()]
    if not counts:
        return {}
    shares = [layer / layer.sum() for layer in counts]
    entropies = [
        torch.special.entr(share).sum().item() / math.log(len(share)) if len(share) > 1 else 1.0
        for share in shares
    ]
    return {
        "experts_used": min(int(layer.count_nonzero()) for layer in counts),
        "expert_max_share": max(share.max().item() for share in shares),
        "expert_entropy": min(entropies),
        "expert_histogram": pad_sequence(counts).sum(1).round().long().tolist(),
    }
