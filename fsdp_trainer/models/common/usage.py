"""Runs a model without real weights, to see what its forward pass does with each."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fsdp_trainer.runtime.private.torch import TorchDispatchMode, real_tensors, tree_leaves
from fsdp_trainer.tensors import named_parameters, replace_parameters

log = logging.getLogger(__name__)

# Each product, and the position of its first factor: what comes before is added to the result.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_MATRIX_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Usage:
    elementwise: frozenset[str] = frozenset()
    """Weights of two or more dimensions that no matrix product takes."""
    bypassed: frozenset[str] = frozenset()
    """Modules that are never called."""


class _Products(TorchDispatchMode):
    """Notes the weights that reach a matrix product, and answers it with zeros."""

    def __init__(self, weights: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.multiplied: set[str] = set()
        # Tensors that are computed from weights alone, such as a transpose.
        self._origins = WeakTensorKeyDictionary({value: {name} for name, value in weights.items()})

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (first := _PRODUCTS.get(op.overloadpacket.__name__)) is not None:
            self.multiplied.update(*(self._origins.get(t, ()) for t in args[first : first + 2]))
            left, right = args[first : first + 2]
            return left.new_zeros(left.shape[:-1] + right.shape[left.ndim - 1 :])
        if op.overloadpacket.__name__.endswith("_") and args[0] in self._origins:
            return args[0]  # RWKV rescales weights in place, and these have no storage.
        result = op(*args, **kwargs or {})
        inputs = [t for t in tree_leaves(args) if isinstance(t, Tensor) and t.is_floating_point()]
        if (
            inputs
            and op is not torch.ops.aten.embedding.default
            and all(t in self._origins for t in inputs)
        ):
            names = set().union(*(self._origins[t] for t in inputs))
            self._origins.update({t: names for t in tree_leaves(result) if isinstance(t, Tensor)})
        return result


def _kind(path: str) -> str:
    """Drops an expert's number from a name.

    One expert's layer stands for the others', since a few tokens do not reach them all.
    """
    return re.sub(r"(\.\d+\..*?)\.\d+\.", r"\1.*.", path)


def trace(make_meta_model: Callable[[], nn.Module], run: Callable[[Any, Tensor], object]) -> Usage:
    """Finds how weights are used as `run` sends token ids through a spare meta copy.

    Its weights take no memory here.
    """
    called: set[str] = set()
    with (
        real_tensors(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        meta_model = make_meta_model().eval()
        replace_parameters(meta_model, lambda old: torch.tensor(0.01).expand(old.shape))
        for path, module in meta_model.named_modules():
            module.register_forward_pre_hook(lambda *_, path=path: called.add(_kind(path)))
        weights = named_parameters(meta_model)
        try:
            with _Products(weights) as products:
                run(meta_model, torch.ones(1, 2, dtype=torch.int64))
        except Exception as error:  # Any code may run here.
            log.warning("Weights are sorted by shape, because a trial pass failed: %r.", error)
            return Usage()
    known = {m.weight for m in meta_model.modules() if isinstance(m, _MATRIX_LAYERS)}
    others = {name for name, value in weights.items() if value.ndim > 1 and value not in known}
    bypassed = (path for path, _ in meta_model.named_modules() if _kind(path) not in called)
    multiplied = set(map(_kind, products.multiplied))
    return Usage(frozenset(n for n in others if _kind(n) not in multiplied), frozenset(bypassed))
