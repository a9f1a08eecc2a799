"""Fused kernels, each beside its plain PyTorch form."""

from __future__ import annotations

import pkgutil
from importlib import import_module

from fsdp_trainer.kernels.base import KERNELS, Kernel


def all_kernels() -> list[Kernel]:
    """Returns the kernels of this package and of the models imported so far."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        try:
            import_module(module.name)
        except ModuleNotFoundError as error:
            if error.name != "triton":  # torch's CPU build comes without it.
                raise
    return list(KERNELS)
