"""Draws random weights as the model's own `_init_weights` does, in bounded memory.

Most weights are one plain draw, which is watched on the meta device and then repeated in pieces,
so a rank draws only its share. Any other weight is made whole, by itself.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import TensorSource
from fsdp_trainer.runtime.private.torch import TorchDispatchMode, schema, tree_leaves
from fsdp_trainer.runtime.private.transformers import init_rule
from fsdp_trainer.tensors import (
    Computed,
    Draw,
    Layered,
    Seeded,
    constant,
    derive_seed,
    named_buffers,
    weight_shapes,
)

_RANDOM = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)


class _Watch(TorchDispatchMode):
    """Notes the last write to a meta tensor, if it is one that can be repeated in pieces."""

    def __init__(self, watched: Tensor) -> None:
        super().__init__()
        self._watched = watched
        self.draw: Draw | None = None

    def holds(self, value: object) -> bool:
        return (
            isinstance(value, Tensor) and value.untyped_storage() is self._watched.untyped_storage()
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if schema(op).is_mutable and any(map(self.holds, tree_leaves((args, kwargs)))):
            target, *numbers = args
            whole = self.holds(target) and target.numel() == self._watched.numel()
            self.draw = None
            if whole and op in _RANDOM:
                self.draw = lambda out, generator: op(out, *numbers, generator=generator)
            elif whole and op in (torch.ops.aten.fill_.Scalar, torch.ops.aten.zero_.default):
                self.draw = constant(numbers[0] if numbers else 0)
            if self.draw:
                return target
        return op(*args, **kwargs or {})


@torch.no_grad()
def _initialise(meta_model: Any, name: str, value: Tensor, seed: int) -> Tensor | None:
    """Applies the model's rules with `value` as that weight, while all others stay on meta."""
    *path, key = name.split(".")
    # A parent may redraw its child's weight (GPT-2 does, by depth), so the rule is applied to each
    # ancestor too. The rule is that of the nearest enclosing transformers model.
    ancestors: list[tuple[Any, Any]] = [(meta_model, init_rule(meta_model))]
    for part in path:
        module = ancestors[-1][0].get_submodule(part)
        ancestors.append((module, init_rule(module) or ancestors[-1][1]))
    owner = ancestors[-1][0]
    meta = getattr(owner, key)
    setattr(owner, key, nn.Parameter(value))
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for module, rule in reversed(ancestors):
                rule(module)
        return getattr(owner, key)
    except NotImplementedError:  # The rule read a neighbour, which has no values.
        return None
    finally:
        setattr(owner, key, meta)


class _Random(Layered):
    made_from: object = None

    def origin(self) -> object:
        return self.made_from


def random_weights(make_meta_model: Callable[..., Any], seed: int) -> TensorSource:
    meta_model = make_meta_model()
    shapes, buffers = weight_shapes(meta_model), named_buffers(meta_model)
    draws: dict[str, Draw] = {}
    for name in shapes.keys() - buffers.keys():
        stand_in = torch.empty(shapes[name], device="meta")
        watch = _Watch(stand_in)
        with watch:
            result = _initialise(meta_model, name, stand_in, 0)
        if watch.draw and watch.holds(result):
            draws[name] = watch.draw

    @lru_cache(maxsize=1)
    def constructed(size: int) -> Any:
        return make_meta_model(real_up_to=size, seed=derive_seed(seed, size))

    def make(name: str) -> Tensor:
        if name in buffers:
            return buffers[name]
        # NaN shows what the rules leave untouched: a few models set weights in a constructor.
        start = torch.full(shapes[name], torch.nan)
        value = _initialise(meta_model, name, start, derive_seed(seed, name))
        if value is None or value.is_meta or value.sum().isnan():
            return constructed(start.numel()).get_parameter(name)
        return value

    in_pieces = Seeded({name: shapes[name] for name in draws}, seed, lambda name, _: draws[name])
    weights = _Random(in_pieces, Computed(shapes, make))
    if type(meta_model).__module__.startswith("transformers."):  # Other code has no version.
        vectors = torch.backends.cpu.get_cpu_capability()  # Each kind rounds a draw in its own way.
        weights.made_from = [meta_model.config.to_json_string(), seed, vectors]
    return weights
