"""What kernels share: a declared cost for `plan`, and a check of the fused form at first use."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.runtime.private.torch import tree_leaves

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


class Postponed(Exception):
    """The compiler is held off for now, which says nothing about the kernel."""


def operator(
    *, fake: Callable[..., Any], cost: Callable[..., Cost], mutates: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Registers an annotated function as `fsdp_trainer::NAME`, which tracers see as one step."""

    def register(function: Function) -> Function:
        name = f"fsdp_trainer::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=mutates))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        COSTS[name] = cost
        return cast(Function, getattr(torch.ops.fsdp_trainer, function.__name__).default)

    return register


@dataclass(eq=False)
class Kernel:
    """Two forms of one function. The first argument is a tensor on the device that runs it."""

    name: str
    plain: Callable[..., Any]
    fused: Callable[..., Any]
    example: Callable[[torch.device], tuple[Any, ...]]
    """Small arguments, equal on every call. They may be changed in place."""
    tolerance: float = 1e-2
    _failures: dict[Hashable, str] = field(default_factory=dict)
    """The cause for each check that has run, which is empty if it passed."""

    def __post_init__(self) -> None:
        KERNELS.append(self)

    def __call__(self, first: Tensor, *rest: Any) -> Any:
        return (self.fused if self.is_right(first.device) else self.plain)(first, *rest)

    def is_right(self, device: torch.device) -> bool:
        """Checks once for each device."""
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
        first_use = key not in self._failures
        if first_use:
            try:
                check()
                self._failures[key] = ""
            except Exception as error:  # Compilers raise types of their own.
                if isinstance(error, Postponed) or hardware.is_out_of_memory(error):
                    raise
                self._failures[key] = str(error).strip().partition("\n")[0] or type(error).__name__
        if not (cause := self._failures[key]):
            return True
        strict = spec(device).strict
        if strict or first_use:
            name = hardware.device_name(device)
            failure = f"The fused {self.name} kernel failed its check on {name} ({cause})."
            if strict:
                raise UserError(f"kernels=fused: {failure} Set kernels=auto or kernels=plain.")
            logger.warning("%s Using the plain one.", failure)
        return False


def results(form: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Tensor]:
    """Lists what a call returns, and its arguments afterwards."""
    return [t for t in tree_leaves((form(*arguments), arguments)) if isinstance(t, Tensor)]
