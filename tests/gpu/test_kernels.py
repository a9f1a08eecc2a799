"""Each fused kernel against its plain form. In a run, a wrong one would only cost a warning."""

import pytest
import torch

from fsdp_trainer.kernels import all_kernels
from tests.gpu.running import DEVICE, require
from tests.kernels.grouped_cases import compare

pytestmark = pytest.mark.gpu


def check_kernels():
    import fsdp_trainer.models.fractus.fused  # noqa: F401

    failures = {}
    for kernel in (kernels := all_kernels()):
        try:
            kernel.check(torch.empty(0, device=DEVICE).device)
        except Exception as error:
            failures[kernel.name] = str(error)
    return len(kernels), failures


def test_every_kernel_matches_its_plain_form(apart):
    count, failures = apart(check_kernels)
    assert count and not failures


def check_grouped(*arguments):
    with torch.device(DEVICE):
        compare([0, 70, 1, 0, 0, 133, 17, 0], *arguments)
        device = torch.empty(0).device
    # Had a kernel failed its check, the plain form would have been compared instead.
    return all(kernel.is_right(device) for kernel in all_kernels() if "grouped" in kernel.name)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "types", ["float32 float32", "float16 float32", "bfloat16 float32", "bfloat16 bfloat16"]
)
def test_grouped_products_with_empty_and_uneven_groups(types, transposed, apart):
    if "bfloat16" in types:
        require("has_bf16")
    dtypes = [getattr(torch, name) for name in types.split()]
    assert apart(check_grouped, (160, 64), transposed, *dtypes)
