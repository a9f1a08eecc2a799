"""Casts fp32 weights to 16 bits once for all the micro-batches of a step.

Autocast would cast each weight in every micro-batch, and widen its gradient before adding it. The
copies cost no memory, since the backward pass would otherwise keep autocast's.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.runtime.private.torch import set_parameter

_Place = tuple[nn.Module, str, nn.Parameter]


class _UseCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor, last: bool) -> Tensor:
        ctx.weight, ctx.last = weight, last
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        total = ctx.weight.grad
        # Autograd takes the last gradient, for DDP to see, and any whose sum has no storage yet.
        if ctx.last or total is None or 0 in total.stride():
            return grad, None, None
        total.add_(grad)
        return None, None, None


def _places(module: nn.Module) -> list[_Place]:
    """A module's `autocast_weights` names those that it only ever uses in autocast's type."""
    # By exact class: a subclass may compute in fp32.
    names = getattr(module, "autocast_weights", ["weight"] if type(module) is nn.Linear else [])
    weights = {name: module.get_parameter(name) for name in names}
    return [(module, name, weight) for name, weight in weights.items() if weight.requires_grad]


class WeightCasts:
    def __init__(self, model: LanguageModel, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._copies: dict[nn.Parameter, Tensor] = {}
        # A block swaps its layers' weights itself, so that no hook lies inside compiled code.
        self._units = {b: [p for m in b.modules() for p in _places(m)] for b in model.blocks()}
        inside = {module for block in model.blocks() for module in block.modules()}
        self._units |= {m: _places(m) for m in model.modules() if m not in inside and _places(m)}

    @contextmanager
    def used(self, last: bool) -> Iterator[None]:
        """Wraps one micro-batch's forward and backward pass. The last frees the copies."""
        with ExitStack() as stack:
            for unit, places in self._units.items():
                stack.enter_context(unit.register_forward_pre_hook(partial(self._swap, last)))
                for place in places:
                    stack.callback(set_parameter, *place)
            yield
        if last:
            self._copies.clear()

    def _swap(self, last: bool, unit: nn.Module, _: Any) -> None:
        for module, name, weight in self._units[unit]:
            if weight not in self._copies:
                self._copies[weight] = weight.detach().to(self._dtype)
            set_parameter(module, name, _UseCopy.apply(weight, self._copies[weight], last))
