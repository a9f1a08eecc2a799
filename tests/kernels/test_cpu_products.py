"""16-bit products in fp32 tiles, against fp64. They run on a CPU of either kind."""

import pytest
import torch
import torch.nn.functional as F

from fsdp_trainer.kernels.cpu import products as cpu_products
from fsdp_trainer.runtime import hardware

pytestmark = pytest.mark.filterwarnings("error:.*Overriding")


@pytest.fixture
def tiled(monkeypatch):
    """The shapes that were multiplied in tiles."""

    def multiply(self, out, *args, **options):
        shapes.append(tuple(out.shape))
        original(self, out, *args, **options)

    shapes, original = [], cpu_products._Tiles.multiply
    monkeypatch.setattr(cpu_products._Tiles, "multiply", multiply)
    monkeypatch.setattr(cpu_products, "_SIDE", 32)
    monkeypatch.setattr(cpu_products, "_SMALL", 1)
    monkeypatch.setattr(hardware, "has_bf16", lambda device: False)
    with cpu_products.fp32_products(hardware.CPU), cpu_products.fp32_products(hardware.CPU):
        yield shapes


def _random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def _assert_rounded_once(got, exact):
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "product",
    [
        lambda c, a, b: a[0] @ b[0],
        lambda c, a, b: b[0].T @ a[0].T,
        lambda c, a, b: a[0, :1].expand(40, -1) @ b[0, :, ::2],
        lambda c, a, b: torch.mm(a[0], b[0], out=c[0].T.contiguous().T.fill_(torch.nan)),
        lambda c, a, b: torch.addmm(c[0, 0], a[0], b[0], beta=0.5, alpha=2),
        lambda c, a, b: torch.addmm(c[0], a[0], b[0], out=c[1]),
        lambda c, a, b: c[0].addmm_(a[0], b[0]),
        lambda c, a, b: c[0].fill_(torch.nan).addmm_(a[0], b[0], beta=0),
        lambda c, a, b: a @ b,
        lambda c, a, b: torch.bmm(a, b, out=c),
        lambda c, a, b: a[:, :20, :20] @ b[:, :20, :20],
        lambda c, a, b: torch.baddbmm(c[:1], a, b, beta=-1),
        lambda c, a, b: c.baddbmm_(a, b, alpha=0.25),
    ],
)
def test_products(tiled, product, dtype):
    tensors = [_random(3, *shape, dtype=dtype) for shape in ((40, 33), (40, 70), (70, 33))]
    exact = product(*(t.double() for t in tensors))
    _assert_rounded_once(product(*tensors), exact)
    assert len(tiled) == 1


def test_a_linear_layer_under_autocast(tiled):
    x, weight, grad = _random(40, 70).requires_grad_(), _random(33, 70), _random(40, 33)
    master = weight.float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        F.linear(x, master).backward(grad)
    _assert_rounded_once(x.grad, grad.double() @ weight.double())
    _assert_rounded_once(master.grad.bfloat16(), grad.double().T @ x.detach().double())
    assert len(tiled) == 3


@pytest.mark.parametrize("masked", [False, True])
def test_the_gradients_of_attention(tiled, masked):
    def gradients(dtype):
        qkv = [_random(2, n, 20, 8).to(dtype).requires_grad_() for n in (4, 2, 2)]
        mask = torch.ones(1, 1, 20, 20).tril().triu(-5).bool() if masked else None
        out = F.scaled_dot_product_attention(*qkv, mask, is_causal=not masked, enable_gqa=True)
        return [g.double() for g in torch.autograd.grad(out.square().sum(), qkv)]

    torch.testing.assert_close(
        gradients(torch.bfloat16), gradients(torch.float64), atol=5e-2, rtol=2e-2
    )


def test_the_layout_of_attentions_gradients_is_torchs(tiled):
    q, lse = _random(2, 4, 20, 8), torch.zeros(2, 4, 20)
    arguments = (q, q, q, q, q, lse, 0.0, True)
    backward = cpu_products.CPU_ATTENTION_BACKWARD
    torch.library.opcheck(backward, arguments, test_utils="test_faketensor")


def test_errors_are_still_torchs(tiled):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        _random(4, 5) @ _random(6, 7)
    assert torch.mm(_random(4, 5), _random(5, 7), out=_random(0)).shape == (4, 7)


@pytest.mark.parametrize("has_bf16", [True, False])
def test_it_lasts_for_its_block_and_leaves_bf16_hardware_alone(monkeypatch, has_bf16):
    calls, a = [], _random(64, 64)
    monkeypatch.setattr(cpu_products._Tiles, "multiply", lambda *args, **_: calls.append(args))
    monkeypatch.setattr(hardware, "has_bf16", lambda device: has_bf16)
    with cpu_products.fp32_products(hardware.CPU):
        torch.mm(a, a)
    torch.mm(a, a)
    assert len(calls) == (not has_bf16)
