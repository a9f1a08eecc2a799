"""Tries on a spare copy which tokens can influence which, since no config says so reliably."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import Batch
from fsdp_trainer.distributed.sequences import attach
from fsdp_trainer.models.common.structure import find_blocks
from fsdp_trainer.models.hf.configs import decoder_of
from fsdp_trainer.models.hf.tuning import CannotSplit, call, tune
from fsdp_trainer.tensors import replace_parameters

# Two documents of unequal length, so that no pattern in the model lines up with both.
_FIRST, _SECOND = torch.tensor([3, 4, 5, 6, 7]), torch.tensor([8, 9, 10])


class _Reached(Exception):
    """Carries the last block's output past the head, which is costly and not needed."""


def _stop(module: nn.Module, args: Any, output: Any) -> None:
    raise _Reached(output if isinstance(output, Tensor) else output[0])


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def _trial(
    meta_model: Any, ids: Tensor, watched: slice, positions: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the outputs at the watched positions, and their gradient for each token's embedding.

    A masked token's gradient is exactly zero, so this needs no real weights. It spoils the model.
    """
    generator = torch.Generator().manual_seed(0)
    blocks = find_blocks(decoder_of(meta_model)) or [decoder_of(meta_model)]
    # All matrices are views of one pool, so memory is that of the largest one in a block.
    size = max(p.numel() for block in blocks for p in block.parameters())
    size = max(size, *(sum(p.shape) for p in meta_model.parameters()))
    pool = torch.empty(size).uniform_(-0.03, 0.03, generator=generator)

    def stand_in(old: nn.Parameter) -> Tensor:
        if old.ndim < 2:
            return torch.full(old.shape, 0.5)
        if old.numel() > size:  # An embedding: its rows may overlap, as long as they differ.
            return pool.as_strided(old.shape, (1,) * old.ndim)
        return pool[: old.numel()].view(old.shape)

    tune(meta_model)
    meta_model.set_experts_implementation("eager")  # transformers' default refuses some widths.
    replace_parameters(meta_model.requires_grad_(False).eval(), stand_in)
    embedded = []

    def embed(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        table = torch.randn(int(_SECOND[-1]) + 1, output.shape[-1], generator=generator)
        embedded.append(table[ids].view(output.shape).requires_grad_())
        return embedded[-1].clone()

    table = meta_model.get_input_embeddings()
    table.register_forward_hook(embed)
    blocks[-1].register_forward_hook(_stop)
    try:
        call(meta_model, ids[None] % len(table.weight), positions)
    except _Reached as reached:
        hidden = reached.args[0].reshape(len(ids), -1)[watched]
    else:
        raise RuntimeError("the last block was never called")
    direction = torch.randn(hidden.shape, generator=generator)
    (grad,) = torch.autograd.grad(hidden, embedded[0], direction)
    return hidden.detach(), grad.reshape(len(ids), -1)


def sees_ahead(make_meta_model: Callable[[], Any]) -> bool:
    _, grad = _trial(make_meta_model(), torch.cat((_FIRST, _SECOND)), slice(len(_FIRST)))
    return bool(grad[len(_FIRST) :].any())


def isolation_fault(make_meta_model: Callable[[], Any]) -> str | None:
    """Says why a packed document would not be treated as if it stood alone, if it would not."""
    second = slice(len(_FIRST), None)
    positions = torch.cat((torch.arange(len(_FIRST)), torch.arange(len(_SECOND))))[None]
    hidden, grad = _trial(make_meta_model(), torch.cat((_FIRST, _SECOND)), second, positions)
    if grad[: len(_FIRST)].any():
        return "earlier documents still reach later ones"
    for packed, alone in zip(
        (hidden, grad[second]), _trial(make_meta_model(), _SECOND, slice(None)), strict=True
    ):
        if not (packed - alone).norm() < 1e-4 * alone.norm():
            return "it does not count positions from 0"
    return None


class _NoAttention:
    """Stands for a `SequenceSplit`. Each token gets a function of its own q, k and v alone."""

    active, whole = True, Batch(torch.cat((_FIRST, _SECOND))[None], None)

    def attend(self, _: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        return v + q.sum(3, keepdim=True) + k.sum(3, keepdim=True)


def split_fault(make_meta_model: Callable[[], Any]) -> str | None:
    """Says why a row's second stretch, given alone, would differ in more than its attention."""
    ids, second = torch.cat((_FIRST, _SECOND)), slice(len(_FIRST), None)
    positions = torch.arange(len(ids))[None]

    def without_attention(given: slice, watched: slice) -> tuple[Tensor, Tensor]:
        attach(meta_model := make_meta_model(), _NoAttention())
        return _trial(meta_model, ids[given], watched, positions[:, given])

    try:
        whole, grad = without_attention(slice(None), second)
    except CannotSplit:
        return "its attention is not one that we can run on exchanged heads"
    if grad[: len(_FIRST)].any():
        return "its tokens also meet outside attention"
    if not (without_attention(second, slice(None))[0] - whole).norm() < 1e-4 * whole.norm():
        return "it does not take a token's place from position_ids"
    return None


def isolation_limit(text: Any) -> tuple[int, str] | None:
    """Returns the row length past which documents affect each other in ways that a short trial
    misses."""
    limits = []
    if "chunked_attention" in (getattr(text, "layer_types", None) or ()):
        limits.append((text.attention_chunk_size, "its attention chunks start with the row"))
    if getattr(text, "attn_temperature_tuning", False):
        limits.append((text.floor_scale - 1, "its attention temperature follows the row"))
    rope = getattr(text, "rope_parameters", None) or {}
    for each in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        cause = "its rotary frequencies follow the longest document in the batch"
        if each.get("rope_type") == "longrope":
            limits.append((each["original_max_position_embeddings"], cause))
        elif each.get("rope_type") == "dynamic":
            limits.append((text.max_position_embeddings, cause))
    return min(limits, default=None)
