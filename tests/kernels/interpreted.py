"""Our Triton programs under the interpreter. test_triton.py runs this in a process of its own.

The interpreter computes bf16 wrongly, so fp16 stands in for it.
"""

import pytest
import torch
from torch.testing import assert_close

from fsdp_trainer.kernels.grouped import grouped_part
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS
from tests.fractus.common import build, disturb, lanes, small
from tests.kernels.grouped_cases import compare

FP16, FP32 = torch.float16, torch.float32


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if r.name.startswith("fsdp_trainer")]


@pytest.mark.parametrize(
    ("counts", "shape", "transposed", "types"),
    [
        ([0, 17, 0, 1, 16, 0, 0], (70, 5), False, (FP32, FP32)),
        ([130, 0, 64], (3, 65), True, (FP32, FP32)),
        ([5], (64, 64), True, (FP16, FP32)),
        ([0, 0, 2, 65], (20, 9), False, (FP16, FP16)),
    ],
)
def test_grouped_products(counts, shape, transposed, types):
    with hardware.simulate(CARDS["rtx4080"]):
        compare(counts, shape, transposed, *types)


@pytest.mark.parametrize("first", [0, 1, 3])
def test_a_part_of_a_grouped_product_writes_its_own_rows_alone(first):
    counts = torch.tensor([3, 17, 0, 70, 2, 4])
    owners, stack = torch.repeat_interleave(counts), torch.randn(6, 9, 20)
    x, out = torch.randn(len(owners), 9), torch.full((len(owners), 20), 7.0)
    with hardware.simulate(CARDS["rtx4080"]):
        grouped_part(x, stack[first : first + 2], counts.cumsum(0).int(), False, out, first)
    own = (first <= owners) & (owners < first + 2)
    assert_close(out, (x[:, None] @ stack[owners]).squeeze(1).where(own[:, None], 7.0))


@pytest.mark.parametrize(
    ("changes", "traced"),
    [
        ({"n_oscillators": 16}, True),
        ({"n_oscillators": 19, "router": "chunk", "expert_rank": 0}, False),
    ],
)
def test_fractus_on_its_kernels_matches_its_plain_form(changes, traced):
    results = []
    for card in (CARDS["rtx4080"], None):
        model = disturb(build(small(n_layers=1, **changes)))
        if traced and card:
            model.layers[0].compile(backend="aot_eager", fullgraph=True)
        with hardware.simulate(card):
            hidden, output = model.features(next(lanes(1, rows=3, length=7)).inputs)
            (hidden.square().mean() + output.aux).backward()
        results.append((hidden, output.aux, {n: p.grad for n, p in model.named_parameters()}))
    assert_close(*results, rtol=1e-4, atol=1e-5)
    assert results[0][2]["layers.0.kuramoto.coupling_u"].abs().max() > 1e-4
