"""Which tokens can influence which: tried on a spare copy, since no config says so reliably."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.models.hf.configs import decoder_of
from fsdp_trainer.models.structure import find_blocks
from fsdp_trainer.tensors import replace_parameters

_LENGTH = 6


class _Reached(Exception):
    """Carries the last block's output past the head, which is costly and beside the point."""


def _stop(module: nn.Module, args: Any, output: Any) -> None:
    raise _Reached(output if isinstance(output, Tensor) else output[0])


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def influences(blank: Any, position: int, **inputs: Tensor) -> list[bool]:
    """For each of six tokens, whether the output at `position` has a gradient towards it.

    A masked token's gradient is exactly zero, so this needs no tolerance and no real weights.
    `blank` is used up.
    """
    generator = torch.Generator().manual_seed(0)
    blocks = find_blocks(decoder_of(blank)) or [decoder_of(blank)]
    # All matrices are views of one pool, so memory is that of the largest one in a block.
    size = max(p.numel() for block in blocks for p in block.parameters())
    pool = torch.empty(size).uniform_(-0.03, 0.03, generator=generator)

    def stand_in(old: nn.Parameter) -> Tensor:
        if old.ndim < 2:
            return torch.full(old.shape, 0.5)
        fits = old.numel() <= size
        return pool[: old.numel()].view(old.shape) if fits else pool[0].expand(old.shape)

    replace_parameters(blank.requires_grad_(False).eval(), stand_in)
    embedded = []

    def embed(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embedded.append(torch.randn(output.shape, generator=generator).requires_grad_())
        return embedded[-1].clone()

    blank.get_input_embeddings().register_forward_hook(embed)
    blocks[-1].register_forward_hook(_stop)
    try:
        blank(input_ids=torch.ones(1, _LENGTH, dtype=torch.int64), use_cache=False, **inputs)
    except _Reached as reached:
        hidden = reached.args[0].reshape(_LENGTH, -1)[position]
    else:
        raise RuntimeError("the last block was never called")
    (grad,) = torch.autograd.grad(
        hidden, embedded[0], torch.randn(hidden.shape, generator=generator)
    )
    return (grad.reshape(_LENGTH, -1) != 0).any(1).tolist()
