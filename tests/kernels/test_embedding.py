import pytest
import torch
import torch.nn.functional as F

from fsdp_trainer.kernels.embedding import fp32_embedding_sums
from fsdp_trainer.runtime import hardware


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}])
def test_a_16_bit_gradient_is_the_exact_sum_rounded_once(dtype, options):
    generator = torch.Generator().manual_seed(0)
    ids = (torch.rand(8, 1000, generator=generator) ** 4 * 40).long()
    grad = torch.rand(8, 1000, 6, generator=generator).to(dtype)

    def gradient(dtype):
        weight = torch.zeros(50, 6, dtype=dtype, requires_grad=True)
        return torch.autograd.grad(F.embedding(ids, weight, **options), weight, grad.to(dtype))[0]

    with fp32_embedding_sums(hardware.CPU), fp32_embedding_sums(hardware.CPU):
        ours = gradient(dtype)
    exact = gradient(torch.float64)
    torch.testing.assert_close(ours.double(), exact, rtol=torch.finfo(dtype).eps, atol=0)
