"""Runs the compiled kernels' GPU forms on a CPU."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch

from fsdp_trainer import hardware
from fsdp_trainer.cards import CARDS
from fsdp_trainer.kernels import all_kernels
from fsdp_trainer.kernels.compiled import CompiledKernel

CPU = torch.device("cpu")
COMPILED = {kernel.name: kernel for kernel in all_kernels() if isinstance(kernel, CompiledKernel)}


@contextmanager
def as_on_a_gpu(compile=lambda source, **_: source):
    """By default the fused forms run uncompiled, which is quick. No check may fail."""
    with ExitStack() as stack:
        stack.enter_context(hardware.simulate(CARDS["rtx4080"]))
        stack.enter_context(patch.object(torch, "compile", compile))
        for kernel in COMPILED.values():
            stack.enter_context(patch.object(kernel, "_verdicts", {}))
            stack.enter_context(patch.dict(vars(kernel.fused)))
            vars(kernel.fused).pop("_graph", None)
        yield
        assert not [name for name, each in COMPILED.items() if not all(each._verdicts.values())]


@pytest.fixture(params=["plain", "fused"])
def form(request):
    with ExitStack() as stack:
        if request.param == "fused":
            stack.enter_context(as_on_a_gpu())
        yield request.param
