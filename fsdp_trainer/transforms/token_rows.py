"""Trains some tokens' rows of a frozen embedding and head, as offsets that start at zero.

Neither matrix is copied, and neither gets a gradient: the offsets act on the layers' results.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_trainer.contracts import LanguageModel, Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.tensors import read_whole, stored_name

OFFSETS = ".lora_tokens.weight"
"""Follows the name of an embedding or head."""

_HEADS = {"Linear", "Head", "FusedHead"}


class _Offsets(nn.Module):
    """A module of its own, so that sharded backends gather its weight when it is called."""

    ids: Tensor

    def __init__(self, weight: nn.Parameter, tokens: Sequence[int]) -> None:
        super().__init__()
        self.weight = weight
        self.register_buffer("ids", torch.tensor(tokens, device="cpu"), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Returns the offsets of the tokens' logits for hidden states, or of rows for ids."""
        if x.is_floating_point():
            return F.linear(x.to(self.weight.dtype), self.weight)
        return (x.unsqueeze(-1) == self.ids).to(self.weight.dtype) @ self.weight


class _OffsetEmbedding(nn.Embedding):
    lora_tokens: _Offsets

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input)
        offsets: Tensor = self.lora_tokens(input)
        return rows + offsets.to(rows.dtype)


@cache
def _with_offsets(kind: type) -> type:
    """Returns the class with ours below it, so that its scale or norm covers the offsets too."""
    if kind is nn.Embedding:
        return _OffsetEmbedding
    return type(kind.__name__, (kind, _OffsetEmbedding), {})


def _before_head(head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hands the offsets to the head.

    Given targets, a head computes the loss, and nothing else sees its logits.
    """
    if len(args) == 1:
        return None
    return args, {**kwargs, "extra": (head.lora_tokens.ids, head.lora_tokens(args[0]))}


def _after_head(head: Any, args: tuple[Any, ...], logits: Tensor) -> Tensor | None:
    if len(args) > 1:
        return None
    return logits.index_add(-1, head.lora_tokens.ids, head.lora_tokens(args[0]).to(logits.dtype))


def token_tables(model: LanguageModel) -> dict[str, list[nn.Module]]:
    """Returns the layers that have a row for each token.

    The key is the stored name of a weight's first layer. A tied embedding and head are one entry.
    """
    inside = {module for block in model.blocks() for module in block.modules()}
    owners: dict[Tensor, list[tuple[str, nn.Module]]] = defaultdict(list)
    for path, module in model.named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is None or module in inside or ".lora_" in path:
            continue
        if weight.ndim == 2 and len(weight) == model.vocab_size:
            owners[weight].append((stored_name(path), module))
    return {found[0][0]: [module for _, module in found] for found in owners.values()}


class _LookedUp(Exception):
    pass


class _Probe(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        raise _LookedUp


def _takes_offsets(layer: nn.Module) -> bool:
    """Says whether it is a plain head, or an embedding that gets its rows through `super()`."""
    if not isinstance(layer, nn.Embedding):
        return type(layer).__name__ in _HEADS
    if type(layer).forward is nn.Embedding.forward:
        return True
    trial = copy.copy(layer)
    trial.__class__ = type("Trial", (type(layer), _Probe), {})
    try:
        trial.forward(torch.zeros(1, 1, dtype=torch.int64, device="cpu"))
    except (_LookedUp, RuntimeError, TypeError) as error:
        return isinstance(error, _LookedUp)
    return False


def add_token_rows(model: LanguageModel, tokens: Sequence[int]) -> None:
    """Makes these tokens' rows of the meta model trainable."""
    if max(tokens) >= model.vocab_size:
        raise UserError(
            f"adapter.tokens: the model has no token {max(tokens)}. "
            f"Its ids end at {model.vocab_size - 1}."
        )
    tables = token_tables(model)
    layers = [layer for owners in tables.values() for layer in owners]
    bypassed = {m for p, m in model.named_modules() if stored_name(p) in model.bypassed_layers()}
    has_both = {isinstance(layer, nn.Embedding) for layer in layers} == {True, False}
    if not has_both or not all(map(_takes_offsets, layers)) or bypassed.intersection(layers):
        raise UserError(
            f"adapter.tokens: the rows of tokens such as {tokens[0]} need training, and this model "
            "does not call a plain embedding and head. Set adapter.kind=none to train all "
            "weights, or adapter.tokens=[] to leave those tokens unlearnt."
        )
    for owners in tables.values():
        width = owners[0].get_parameter("weight").shape[1]
        weight = nn.Parameter(torch.empty(len(tokens), width, device="meta"))
        for layer in owners:
            layer.add_module("lora_tokens", _Offsets(weight, tokens))
            if isinstance(layer, nn.Embedding):
                kind: Any = type(layer)
                layer.__class__ = _with_offsets(kind)
            else:
                layer.register_forward_pre_hook(_before_head, with_kwargs=True)
                layer.register_forward_hook(_after_head)


def read_rows(source: TensorSource, name: str, ids: Sequence[int]) -> Tensor:
    width = source.shapes[name][1]
    return torch.stack([source.read(name, i * width, (i + 1) * width) for i in ids])


@dataclass(frozen=True)
class WithOffsets:
    """`source`, with the offsets that it holds added to their rows. Those matrices come in fp32."""

    source: TensorSource
    tokens: Sequence[int]

    @property
    def shapes(self) -> Mapping[str, Shape]:
        return self.source.shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values, key = self.source.read(name, start, stop), name.removesuffix(".weight") + OFFSETS
        if not name.endswith(".weight") or key not in self.source.shapes:
            return values
        offsets = read_whole(self.source, key).float()
        width = offsets.shape[1]
        places = torch.tensor(self.tokens)[:, None] * width + torch.arange(width)
        here = (start <= places) & (places < stop)
        return values.float().index_add(0, places[here] - start, offsets[here])
