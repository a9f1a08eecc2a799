import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_trainer.kernels import grouped
from fsdp_trainer.kernels.base import COSTS
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS
from fsdp_trainer.runtime.device_spec import describe, spec, using
from tests.kernels.grouped_cases import compare

BF16, FP32 = torch.bfloat16, torch.float32
IDLE = [0, 3, 0, 1, 2, 0]


@pytest.fixture(autouse=True)
def forget_checks():
    yield
    grouped.product_kernel.cache_clear()
    grouped.outer_kernel.cache_clear()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("types", [(FP32, FP32), (BF16, FP32), (BF16, BF16)])
def test_the_plain_form_with_idle_experts(transposed, types):
    compare(IDLE, (7, 4), transposed, *types)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_idle_expert_s_gradient_is_zero_where_torch_leaves_it_unwritten(
    monkeypatch, caplog, transposed
):
    real, calls = F.grouped_mm, []

    def leaving_garbage(a, b, offs):
        out = real(a, b, offs=offs)
        calls.append(a.shape)
        if out.ndim == 3:
            out[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return out

    monkeypatch.setattr(F, "grouped_mm", leaving_garbage)
    with hardware.simulate(CARDS["h100"]):
        compare(IDLE, (16, 8), transposed, BF16, BF16)
    assert len(calls) == 6, "three checks and three products"
    assert not caplog.records


def test_a_wrong_kernel_is_reported_and_not_used(monkeypatch, caplog):
    monkeypatch.setattr(grouped, "triton_product", lambda *a: grouped.plain_product(*a) + 1)
    monkeypatch.setattr(grouped, "triton_outer", lambda *a: grouped.plain_outer(*a).roll(1, 0))
    with hardware.simulate(CARDS["rtx4080"]):
        compare(IDLE, (7, 4), False)
    assert "grouped product" in caplog.text and "grouped outer product" in caplog.text


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view and "empty" not in func.name()
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("card", "form", "dtype"),
    [(None, "plain", FP32), (None, "plain", BF16), ("h100", "torch", BF16)],
)
def test_declared_launches_are_those_made(card, form, dtype):
    x, ends = torch.ones(8, 8, dtype=BF16), torch.tensor([2, 4, 6, 8], dtype=torch.int32)
    calls = {"product": (x, torch.ones(4, 8, 8, dtype=dtype), ends, False)}
    calls["outer"] = (x, x, ends, dtype)
    for name, arguments in calls.items():
        with hardware.simulate(CARDS.get(card)), Launches() as launches:
            getattr(grouped, f"{form}_{name}")(*arguments)
            cost = COSTS[f"fsdp_trainer::grouped_{name}"](*arguments)
        assert (cost.launches, cost.flops) == (launches.count, 2 * 8**3)


def test_compiled_code_does_not_query_the_driver_and_follows_the_description():
    gpu = torch.device("cuda", 0)
    step = torch.compile(lambda x: x + spec(gpu).triton, backend="eager", fullgraph=True)
    for kernels, expected in (("auto", 1), ("plain", 0)):
        with using({"cuda": describe(CARDS["h100"], kernels)}):
            assert step(torch.zeros(())) == expected
