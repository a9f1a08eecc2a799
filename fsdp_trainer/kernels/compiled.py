"""Operators whose fused form is torch code, compiled once for all sizes and all numbers.

Only a GPU runs that form. On a CPU the plain forms, which work in cache, are faster.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from fsdp_trainer import hardware
from fsdp_trainer.kernels.base import Cost, Function, Kernel, operator, results
from fsdp_trainer.private.torch import configure_compiler

_OPTIONS: dict[str, Any] = {
    # These would depend on the first call's sizes, and add launches and buffers.
    "split_reductions": False,
    "triton.mix_order_reduction": False,
    # Replicas must sum in the same order, so no timing may choose it.
    "deterministic": True,
}
_MAX_VARIANTS = 64


@dataclass(eq=False)
class CompiledKernel(Kernel):
    """Each mix of types is a graph of its own, so each is checked at its first use."""

    tolerance: float = 1e-3
    """On the norm of the difference. Rounding bf16 in another way exceeds it."""

    def __call__(self, first: Tensor, *rest: Any) -> Any:
        arguments = (first, *rest)
        if self.will_fuse(*arguments):
            device, key = first.device, _variant(arguments)
            if self._passes(key, device, lambda: self.check(device, arguments)):
                return self.fused(*arguments)
        return self.plain(*arguments)

    def will_fuse(self, *arguments: Any) -> bool:
        """As far as is known without running the check."""
        return (
            hardware.gpu(arguments[0].device) is not None
            # torch would compile another graph for a size of 0 or 1.
            and min(arguments[0].shape, default=1) > 1
            and self._verdicts.get(_variant(arguments), True)
        )

    def check(self, device: torch.device, like: Sequence[Any] | None = None) -> None:
        """`like` gives the example the types, ranks and switches of these arguments."""

        def example() -> tuple[Any, ...]:
            arguments = self.example(device)
            return arguments if like is None else tuple(_adapted(arguments, like))

        configure_compiler(_MAX_VARIANTS)
        fused = results(self.fused, example())
        for got, expected in zip(fused, results(self.plain, example()), strict=True):
            error, size = (got.float() - expected.float()).norm(), expected.float().norm()
            if not error <= self.tolerance * size:
                raise ArithmeticError(f"relative error {error / size:.2g}")


def _variant(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.device, value.dtype, value.ndim
    if isinstance(value, list | tuple):
        return tuple(map(_variant, value))
    return value if isinstance(value, bool) else type(value).__name__


def _adapted(example: Any, like: Any) -> Any:
    if isinstance(like, Tensor):
        return example[(0,) * (example.ndim - like.ndim)].to(like.dtype, copy=True)
    if isinstance(like, list | tuple):
        return [_adapted(*pair) for pair in zip(example, like, strict=False)]
    return like if like is None or isinstance(like, bool) else example


@functools.lru_cache(maxsize=256)
def _scalar(value: float, device: torch.device) -> Tensor:
    """Filled, since a copy from the host would wait for the GPU."""
    return torch.full((), value, dtype=torch.float32, device=device)


def _as_inputs(value: Any, device: torch.device) -> Any:
    """Floats become tensors and views forget their base, or torch would recompile for them."""
    if isinstance(value, list | tuple):
        return [_as_inputs(each, device) for each in value]
    if isinstance(value, float):
        return _scalar(value, device)
    return value.detach() if isinstance(value, Tensor) else value


@dataclass
class Compiled:
    """A function that is compiled at its first call, since importing the compiler takes seconds."""

    source: Callable[..., Any]

    @functools.cached_property
    def _graph(self) -> Callable[..., Any]:
        return torch.compile(self.source, dynamic=True, fullgraph=True, options=_OPTIONS)

    def __call__(self, *arguments: Any) -> Any:
        with torch.no_grad():
            return self._graph(*_as_inputs(arguments, arguments[0].device))


def fusable(
    fused: Callable[..., Any],
    *,
    example: Callable[[torch.device], tuple[Any, ...]],
    cost: Callable[..., Cost],
    mutates: Sequence[str],
    fake: Callable[..., Any] = lambda *_: None,
) -> Callable[[Function], Function]:
    """Make an operator of a plain form, which runs `fused` instead on a GPU.

    `fused` gets each float as a 0-d tensor. `cost` gets whether it will run, then the arguments.
    The sizes and integers in `example` must differ from one another unless they always agree.
    """

    def register(plain: Function) -> Function:
        kernel = CompiledKernel(plain.__name__, plain, Compiled(fused), example)

        @functools.wraps(plain)
        def run(*arguments: Any) -> Any:
            return kernel(*arguments)

        def declared(*arguments: Any) -> Cost:
            return cost(kernel.will_fuse(*arguments), *arguments)

        return operator(fake=fake, cost=declared, mutates=mutates)(cast(Function, run))

    return register


def example_values(device: torch.device, count: int, *shape: int) -> list[Tensor]:
    """Normal bf16 tensors, drawn without touching the global generator."""
    values = torch.randn(count, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return [each.to(device, torch.bfloat16) for each in values]
