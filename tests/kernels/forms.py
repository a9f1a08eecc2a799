"""Runs the kernels in each of their forms on a CPU."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from fsdp_trainer.kernels import all_kernels
from fsdp_trainer.kernels.compiled import CompiledKernel
from fsdp_trainer.kernels.loss import LogitMap, Logits
from fsdp_trainer.runtime import device_spec

CPU = torch.device("cpu")
COMPILED = {kernel.name: kernel for kernel in all_kernels() if isinstance(kernel, CompiledKernel)}


def head_loss(hidden, weight, targets, bias=None, shape=None, extra=None):
    return Logits(hidden, weight, targets, bias, shape or LogitMap(), extra).cross_entropy()


def changed_spec(**changes):
    return device_spec.using({"cpu": replace(device_spec.spec(CPU), **changes)})


@contextmanager
def whole_tensors(compile=None):
    """Gives the compiled forms another compiler. With none they run as they are, which is quick."""
    with ExitStack() as stack:
        if compile:
            stack.enter_context(patch.object(torch, "compile", compile))
        for kernel in COMPILED.values():
            stack.enter_context(patch.object(kernel, "_failures", {}))
            own = stack.enter_context(patch.dict(vars(kernel.fused)))
            own.pop("graph", None)
            if not compile:
                own["graph"] = lambda *arguments, source=kernel.fused.source: (source(*arguments),)
        yield


@contextmanager
def as_on_a_gpu(compile=None):
    with device_spec.choose("fused", CPU), whole_tensors(compile):
        yield


@pytest.fixture(params=["plain", "fused"])
def form(request):
    """The plain form's pieces are so small that tiny tensors are cut in several, unevenly."""
    forms = {
        "plain": partial(changed_spec, piece=2500),
        "fused": as_on_a_gpu,
        "compiled": partial(device_spec.choose, "fused", CPU),
    }
    with forms[request.param]():
        yield request.param


every_form = pytest.mark.parametrize(
    "form", ["plain", "fused", pytest.param("compiled", marks=pytest.mark.slow)], indirect=True
)
