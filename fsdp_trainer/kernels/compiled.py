"""Kernels that are one torch function: compiled once for all sizes, or run in pieces."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost, Kernel, Postponed, operator, results
from fsdp_trainer.kernels.pieces import InPieces, Split, as_inputs
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.runtime.private.torch import configure_compiler

_OPTIONS: dict[str, Any] = {
    # These would depend on the first call's sizes, and add launches and buffers.
    "split_reductions": False,
    "triton.mix_order_reduction": False,
    # Replicas must sum in the same order, so no timing may choose it.
    "deterministic": True,
    # torch 2.11's lower default gives the loss's gradient a buffer, and then fails on it.
    "realize_opcount_threshold": 50,
}
_ONE_PASS = dict.fromkeys(
    ["realize_opcount_threshold", "realize_reads_threshold", "realize_acc_reads_threshold"], 150
)
_MAX_VARIANTS = 64


@dataclass(eq=False)
class CompiledKernel(Kernel):
    """Each mix of types is a graph of its own, so each is checked at its first use."""

    tolerance: float = 1e-3
    """On the norm of the difference. Rounding bf16 in another way exceeds it."""

    def __call__(self, first: Tensor, *rest: Any) -> Any:
        arguments, device = (first, *rest), first.device
        try:
            if self.will_fuse(*arguments) and self._passes(
                _variant(arguments), device, lambda: self.check(device, arguments)
            ):
                return self.fused(*arguments)
        except Postponed:
            pass
        return self.plain(*arguments)

    def will_fuse(self, *arguments: Any) -> bool:
        """Answers as far as is known without running the check."""
        device = spec(arguments[0].device)
        return (
            device.compiles
            # torch would compile another graph for a size of 0 or 1.
            and min(arguments[0].shape, default=1) > 1
            and (device.strict or not self._failures.get(_variant(arguments)))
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


@dataclass
class Compiled:
    """A function that is compiled at its first call, since importing the compiler takes seconds."""

    source: Callable[..., Any]

    @functools.cached_property
    def graph(self) -> Callable[..., Any]:
        source = self.source

        def traced(*arguments: Any) -> Any:
            # While compiling is held off, torch would run this as it is, on whole tensors.
            return (source(*arguments),) if torch.compiler.is_dynamo_compiling() else None

        # torch keeps its graphs by code object, so each kernel needs its own.
        code = traced.__code__.replace(co_name=source.__name__)
        own = FunctionType(code, globals(), closure=traced.__closure__)
        options = _OPTIONS | (_ONE_PASS if getattr(source, "is_long", False) else {})
        return torch.compile(own, dynamic=True, fullgraph=True, options=options)

    def __call__(self, *arguments: Any) -> Any:
        with torch.no_grad():
            result = self.graph(*as_inputs(arguments))
        if result is None:
            raise Postponed
        return result[0]


def fusable(
    *,
    split: Split | Callable[[Tensor], Split],
    example: Callable[[torch.device], tuple[Any, ...]],
    cost: Callable[..., Cost],
    mutates: Sequence[str],
    fake: Callable[..., Any] = lambda *_: None,
    is_long: bool = False,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes an operator of a torch function, which is the one source of both its forms.

    `split` may depend on the first argument. `cost` is that of the compiled form. The sizes and
    integers in `example` must differ from one another unless they always agree. `is_long` stops the
    compiler from giving the parts of a long expression buffers of their own.
    """

    def register(source: Callable[..., Any]) -> Callable[..., Any]:
        vars(source)["is_long"] = is_long
        plain = InPieces(source, split if callable(split) else lambda _: split)
        kernel = CompiledKernel(source.__name__, plain, Compiled(source), example)

        @functools.wraps(source)
        def run(*arguments: Any) -> Any:
            return kernel(*arguments)

        def declared(*arguments: Any) -> Cost:
            return (cost if kernel.will_fuse(*arguments) else plain.cost)(*arguments)

        signature = inspect.signature(source)
        vars(run)["__signature__"] = signature.replace(
            parameters=[
                each.replace(annotation=each.annotation.replace("Number", "float"))
                for each in signature.parameters.values()
            ]
        )
        return operator(fake=fake, cost=declared, mutates=mutates)(run)

    return register


def example_values(device: torch.device, count: int, *shape: int) -> list[Tensor]:
    """Draws normal bf16 tensors, without touching the global generator."""
    values = torch.randn(count, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return [each.to(device, torch.bfloat16) for each in values]
