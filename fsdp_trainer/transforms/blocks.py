"""Activation checkpointing and compilation, block by block.

Both wrap a block's call in place. Names stay as they are, and a backend's hooks run outside both,
so weights are gathered once for a block's recomputation and its backward pass.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.kernels.attention import document_attention
from fsdp_trainer.runtime.private.torch import capturing_sizes, configure_compiler

_COSTLY = (
    "mm",
    "addmm",
    "bmm",
    "_grouped_mm",
    "_scaled_mm",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
_SHAPES_COMPILED = 64
"""Training and evaluation, a short last micro-batch, four lengths: torch's 8 would run out."""


def _recomputed(
    forward: Callable[..., Any], selective: bool, keeps_routes: bool = False
) -> Callable[..., Any]:
    options: dict[str, Any] = {"use_reentrant": False}
    kept: list[Any] = []
    if selective:
        kept += [getattr(torch.ops.aten, name).default for name in _COSTLY] + [document_attention]
    if keeps_routes:
        kept += [torch.ops.aten.topk.default, torch.ops.aten.sort.stable]
    if kept:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)
        # ZeRO-3's hooks are only for weights. Newer torch refuses to guess that.
        if "respect_saved_tensors_hooks" in inspect.signature(checkpoint).parameters:
            options["respect_saved_tensors_hooks"] = False

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, **options, **kwargs)

    return recomputed


def _wrap_blocks(model: LanguageModel, wrap: Callable[[Callable[..., Any]], Any]) -> None:
    for block in model.blocks():
        block.forward = wrap(block.forward)


def checkpoint_blocks(model: LanguageModel, config: Config) -> None:
    if config.recompute != "none":
        # Compiled code rounds differently the second time, which can change a token's expert. The
        # ranks would then exchange other rows than they counted in the first pass.
        keeps_routes = config.compile is True and config.backend.expert_parallel > 1
        selective = config.recompute == "selective"
        _wrap_blocks(model, partial(_recomputed, selective=selective, keeps_routes=keeps_routes))


def compile_blocks(model: LanguageModel, config: Config) -> None:
    if config.compile is True:
        configure_compiler(_SHAPES_COMPILED)
        # Static shapes, so that a resumed run gets the same kernels as one that went on. Packed
        # pairs have another length in every pass.
        _wrap_blocks(model, partial(torch.compile, dynamic=config.objective.reads_pairs))
        if config.backend.expert_parallel > 1:
            _wrap_blocks(model, capturing_sizes)
