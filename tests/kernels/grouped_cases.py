"""The grouped products against a product for each row, in whichever form is chosen."""

import torch
from torch.testing import assert_close

from fsdp_trainer.kernels.grouped import grouped_product


def compare(counts, shape, transposed, rows=torch.float32, weights=torch.float32):
    torch.manual_seed(0)
    counts = torch.tensor(counts)
    size = len(counts) * shape[0] * shape[1]
    owners = torch.repeat_interleave(counts)
    # One element in, as a weight can be in ZeRO's flat buffer.
    stack = torch.randn(size + 1).to(weights)[1:].view(-1, *shape).requires_grad_()
    x = torch.randn(len(owners), shape[transposed]).to(rows).requires_grad_()
    ours = grouped_product(x, stack, counts.cumsum(0).int(), transposed)
    matrices = (stack.mT if transposed else stack).double()[owners]
    theirs = (x.double()[:, None] @ matrices).squeeze(1).to(rows)
    grad = torch.randn(ours.shape).to(rows)
    ours, theirs = ((y, *torch.autograd.grad(y, (x, stack), grad)) for y in (ours, theirs))
    for got, expected in zip(ours, theirs, strict=True):
        rounding = max(torch.finfo(t).eps for t in (rows, got.dtype)) * 2 + 1e-6
        assert_close(got, expected, rtol=0, atol=rounding * expected.abs().max().item())
    assert not ours[2][counts == 0].any()
