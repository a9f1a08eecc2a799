"""What kernels share: a declared cost for `plan`, and a check of the fused form at first use."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fsdp_trainer import hardware
from fsdp_trainer.private.torch import tree_leaves

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Cost:
    """Of one call of an operator, in the form that would run on its device."""

    launches: int
    bytes: int
    """Read and written."""
    flops: float = 0.0
    """Of matrix products."""
    scratch: int = 0
    """Bytes held during the call, besides its inputs and outputs."""
    waits: int = 0
    """Times that the host stops for the GPU."""
    bus: int = 0
    """Bytes copied between host and GPU."""
    pinned: int = 0
    """The host memory that its result takes, in place of the GPU's."""


COSTS: dict[str, Callable[..., Cost]] = {}
"""By an operator's full name. Each takes the operator's arguments, which may be fake."""

KERNELS: list[Kernel] = []
_fused_on_cpu = False


def operator(
    *, fake: Callable[..., Any], cost: Callable[..., Cost], mutates: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Register an annotated function as `fsdp_trainer::NAME`, which tracers see as one step."""

    def register(function: Function) -> Function:
        name = f"fsdp_trainer::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=mutates))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        COSTS[name] = cost
        return cast(Function, getattr(torch.ops.fsdp_trainer, function.__name__).default)

    return register


def fuse_on_cpu(enabled: bool) -> None:
    """Compiling takes seconds for each kernel, so a CPU does it only in a compiled run."""
    global _fused_on_cpu
    _fused_on_cpu = enabled


def fuses(device: torch.device) -> bool:
    return hardware.gpu(device) is not None or _fused_on_cpu


@dataclass(eq=False)
class Kernel:
    """Two forms of one function. The first argument is a tensor on the device that runs it."""

    name: str
    plain: Callable[..., Any]
    fused: Callable[..., Any]
    example: Callable[[torch.device], tuple[Any, ...]]
    """Small arguments, equal on every call. They may be changed in place."""
    tolerance: float = 1e-2
    _verdicts: dict[Hashable, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        KERNELS.append(self)

    def __call__(self, first: Tensor, *rest: Any) -> Any:
        fused = fuses(first.device) and self.is_right(first.device)
        return (self.fused if fused else self.plain)(first, *rest)

    def is_right(self, device: torch.device) -> bool:
        """Checks once for each device, and warns if the plain form has to stand in."""
        return self._passes(device, device, lambda: self.check(device))

    def check(self, device: torch.device) -> None:
        """Raises if the fused form cannot run there, or differs from the plain one."""
        torch.testing.assert_close(
            results(self.fused, self.example(device)),
            results(self.plain, self.example(device)),
            rtol=self.tolerance,
            atol=self.tolerance,
        )

    def _passes(self, key: Hashable, device: torch.device, check: Callable[[], None]) -> bool:
        if key not in self._verdicts:
            try:
                check()
                self._verdicts[key] = True
            except Exception as error:  # Compilers raise types of their own.
                if hardware.is_out_of_memory(error):  # Says nothing about the kernel.
                    raise
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                message = "The fused %s kernel failed its check on %s (%s). Using the plain one."
                logger.warning(message, self.name, hardware.device_name(device), cause)
                self._verdicts[key] = False
        return self._verdicts[key]


def results(form: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Tensor]:
    """What a call returns, and its arguments afterwards."""
    return [t for t in tree_leaves((form(*arguments), arguments)) if isinstance(t, Tensor)]
