"""Each fused kernel against its plain form, including those that only other GPUs would take."""

from dataclasses import replace

import pytest
import torch

from fsdp_trainer.kernels import all_kernels
from fsdp_trainer.kernels.attention import attention_kernel
from fsdp_trainer.runtime import device_spec, hardware
from tests.gpu.running import DEVICE, TOY, require
from tests.kernels.grouped_cases import compare

pytestmark = pytest.mark.gpu


def as_a_gpu(**changes):
    device = torch.empty(0, device=DEVICE).device
    described = device_spec.describe(hardware.gpu(device), "fused")
    return device, device_spec.using({device.type: replace(described, **changes)})


def check_kernels():
    import fsdp_trainer.research.fractus.fused  # noqa: F401

    (device, described), failures = as_a_gpu(), {}
    with described:
        for kernel in (kernels := all_kernels()):
            try:
                kernel.check(device)
            except Exception as error:
                failures[kernel.name] = str(error)
    return len(kernels), failures


def test_every_kernel_matches_its_plain_form(apart):
    count, failures = apart(check_kernels)
    assert count and not failures


def check_attention(form, dtype, size):
    device, described = as_a_gpu(attention=form)
    with described:
        return attention_kernel(form, dtype, size).is_right(device)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["cpu"] if TOY else ["varlen", "triton"])
def test_attention_inside_documents(form, dtype, size, apart):
    require("has_flash_attention" if form == "varlen" else "has_bf16")
    assert apart(check_attention, form, dtype, size)


def check_grouped(*arguments):
    """A kernel that failed its check would raise, and not leave the plain form to be compared."""
    device, described = as_a_gpu()
    with described, device:
        compare([0, 70, 1, 0, 0, 133, 17, 0], *arguments)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "types", ["float32 float32", "float16 float32", "bfloat16 float32", "bfloat16 bfloat16"]
)
def test_grouped_products_with_empty_and_uneven_groups(types, transposed, apart):
    if "bfloat16" in types:
        require("has_bf16")
    dtypes = [getattr(torch, name) for name in types.split()]
    apart(check_grouped, (160, 64), transposed, *dtypes)
