"""Which tokens can influence which: tried on a spare copy, since no config says so reliably."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.models.common.structure import find_blocks
from fsdp_trainer.models.hf.configs import decoder_of
from fsdp_trainer.tensors import replace_parameters

_HALF, _LENGTH = 3, 6


class _Reached(Exception):
    """Carries the last block's output past the head, which is costly and beside the point."""


def _stop(module: nn.Module, args: Any, output: Any) -> None:
    raise _Reached(output if isinstance(output, Tensor) else output[0])


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def _gradients(blank: Any, position: int, **inputs: Tensor) -> Tensor:
    """Of the output at `position`, towards each token of a three-token document given twice.

    A masked token's gradient is exactly zero, so this needs no real weights. It uses `blank` up.
    """
    generator = torch.Generator().manual_seed(0)
    blocks = find_blocks(decoder_of(blank)) or [decoder_of(blank)]
    # All matrices are views of one pool, so memory is that of the largest one in a block.
    size = max(p.numel() for block in blocks for p in block.parameters())
    size = max(size, *(sum(p.shape) for p in blank.parameters()))
    pool = torch.empty(size).uniform_(-0.03, 0.03, generator=generator)

    def stand_in(old: nn.Parameter) -> Tensor:
        if old.ndim < 2:
            return torch.full(old.shape, 0.5)
        if old.numel() > size:  # An embedding: its rows may overlap, as long as they differ.
            return pool.as_strided(old.shape, (1,) * old.ndim)
        return pool[: old.numel()].view(old.shape)

    replace_parameters(blank.requires_grad_(False).eval(), stand_in)
    embedded = []

    def embed(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        document = torch.randn(_HALF, output.shape[-1], generator=generator)
        embedded.append(document.repeat(2, 1).view(output.shape).requires_grad_())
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
    return grad.reshape(_LENGTH, -1)


def sees_ahead(make_blank: Callable[[], Any]) -> bool:
    return bool(_gradients(make_blank(), _HALF - 1)[_HALF:].any())


def isolation_fault(make_blank: Callable[[], Any]) -> str | None:
    """Why a packed document would not be treated as if it stood alone, if it would not."""
    positions = torch.arange(_HALF).repeat(1, 2)
    packed = _gradients(make_blank(), _LENGTH - 1, position_ids=positions)
    if packed[:_HALF].any():
        return "earlier documents still reach later ones"
    alone = _gradients(make_blank(), _HALF - 1)[:_HALF]
    if not (packed[_HALF:] - alone).norm() < 1e-4 * alone.norm():
        return "it does not count positions from 0"
    return None
