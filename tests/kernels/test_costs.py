"""Declared costs and fake implementations, against what the forms really do."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from fsdp_trainer.backends.scaling import squared_norm, sum_of_squares
from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import ParamGroup
from fsdp_trainer.kernels import cross_entropy
from fsdp_trainer.kernels.base import COSTS
from fsdp_trainer.kernels.compiled import _adapted
from fsdp_trainer.kernels.nf4 import ROW
from fsdp_trainer.kernels.updates import muon
from fsdp_trainer.optim import make_optimizer
from fsdp_trainer.runtime import device_spec, hardware
from fsdp_trainer.runtime.cards import CARDS
from fsdp_trainer.tensors import whole_shard
from tests.kernels.counting import Dispatches, count_fused, count_plain
from tests.kernels.forms import COMPILED, CPU, changed_spec, head_loss
from tests.optim.harness import stage

GPU = CARDS["rtx4080"]
TABLES = {"adamw8bit_update": 3 << 19} | dict.fromkeys(
    ["adamw_update", "sgd_update", "adafactor_apply", "muon_momentum"], 1 << 19
)
"""Bytes of noise and of look-up tables, which stay in cache and which Inductor counts whole."""


def variant(name, dtype=torch.bfloat16, **changes):
    """A kernel's example with another type for what is bf16, and other arguments by position."""
    example = COMPILED[name].example(CPU)

    def retyped(value):
        if isinstance(value, list):
            return [retyped(each) for each in value]
        return value.to(dtype) if getattr(value, "dtype", None) == torch.bfloat16 else value

    like = retyped(list(example))
    if changes.pop("matrix", False):
        like = [each[0] if getattr(each, "ndim", 0) > 1 else each for each in like]
    like = _adapted(example, like)
    return [changes.get(f"at{at}", value) for at, value in enumerate(like)]


LOSS = {"at2": None, "at3": 1.0, "at4": None}
CASES = {name: (name, {}) for name in COMPILED} | {
    "loss, no cap": ("chunk_loss", LOSS),
    "loss, no gradient": ("chunk_loss", LOSS | {"at5": False}),
    "loss in fp32": ("chunk_loss", LOSS | {"dtype": torch.float32}),
    "sgd, no momentum": ("sgd_update", {"at1": []}),
    "measure a matrix": ("adafactor_measure", {"matrix": True}),
    "apply to a matrix": ("adafactor_apply", {"matrix": True}),
    "apply in fp32": ("adafactor_apply", {"dtype": torch.float32}),
    "8 bits in fp32": ("adamw8bit_update", {"dtype": torch.float32}),
    "momentum in fp32": ("muon_momentum", {"dtype": torch.float32}),
}
QUICK = ["loss, no cap", "measure a matrix", "apply to a matrix"]
SLOW = [pytest.param(case, marks=pytest.mark.slow) for case in CASES if case not in QUICK]


def assert_true(cost, counts):
    assert cost.launches == pytest.approx(counts.launches, rel=0.25, abs=1)
    assert cost.bytes == pytest.approx(counts.bytes, rel=0.1)
    assert cost.scratch == pytest.approx(counts.scratch, rel=0.05, abs=20_000)


@pytest.mark.parametrize("case", CASES)
@changed_spec(piece=70_000)
def test_a_plain_form_costs_what_it_declares(case):
    name, changes = CASES[case]
    arguments, operator = variant(name, **changes), getattr(torch.ops.fsdp_trainer, name).default
    assert_true(COSTS[operator.name()](*arguments), count_plain(operator, arguments))
    torch.library.opcheck(operator, tuple(arguments), test_utils=["test_faketensor"])


@pytest.mark.parametrize("case", [*QUICK, *SLOW])
def test_a_fused_form_costs_what_inductor_counts(case):
    pytest.importorskip("triton")
    name, changes = CASES[case]
    arguments = variant(name, **changes)
    with hardware.simulate(GPU):
        cost = COSTS[f"fsdp_trainer::{name}"](*arguments)
    counts, guards = count_fused(COMPILED[name].fused.source, arguments)
    assert cost.launches == counts.launches
    assert cost.bytes * 0.97 <= counts.bytes <= cost.bytes * 1.05 + TABLES.get(name, 0)
    assert counts.scratch <= cost.scratch <= counts.scratch + 4096
    # The code serves every size that 32 bits can index, and every block of 8-bit moments.
    widths = {ROW, 2} if name == "dequantise_nf4" else set()  # NF4's format fixes these.
    assert {guard.rhs for guard in guards} <= {2**31 - 1, 256} | widths


@pytest.mark.parametrize("shape", [(96, 40), (40, 96), (3, 64, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_newton_schulz_costs_what_it_declares(shape, dtype):
    matrices = torch.randn(shape).to(dtype)
    cost, counts = (
        COSTS[muon.orthogonalise.name()](matrices),
        count_plain(muon.orthogonalise, [matrices]),
    )
    # What a CPU's 16-bit products take for themselves differs from one CPU to the next.
    assert_true(cost, counts if dtype == torch.float32 else replace(counts, scratch=cost.scratch))
    with FlopCounterMode(display=False) as flops, Dispatches():
        muon.orthogonalise(matrices)
    assert cost.flops == flops.get_total_flops()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@changed_spec(piece=70_000)
def test_the_norm_and_the_scaling_cost_what_they_declare(dtype):
    grads, scale = [torch.randn(n).to(dtype) for n in (600_000, 7)], torch.tensor(0.3)
    for operator, arguments in [
        (cross_entropy.scale_gradient, [grads[0], None, scale]),
        (cross_entropy.scale_gradient, [torch.empty(600_000), grads[0].bfloat16(), scale]),
        (sum_of_squares, [grads]),
    ]:
        assert_true(COSTS[operator.name()](*arguments), count_plain(operator, arguments))
    expected = torch.cat(grads).double().square().sum()
    assert float(squared_norm(grads, CPU)) == pytest.approx(float(expected), rel=1e-5)


class Declared(Dispatches):
    """Takes our operators at their word, and sets matrix products aside."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default
        if func.namespace == "fsdp_trainer":
            cost = COSTS[func.name()](*args)
            self.counts.launches += cost.launches
            self.counts.bytes += cost.bytes
        elif func.namespace != "prim" and "mm" not in func.name():
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 3.3e9), (torch.float32, 5.4e9)])
def test_the_elementwise_traffic_of_gpt_1b_s_loss(dtype, limit):
    """An fp32 head adds two casts, of the weight and of its gradient."""
    with hardware.simulate(GPU), FakeTensorMode():
        hidden = torch.empty(4096, 2048, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.empty(128_000, 2048, dtype=dtype, requires_grad=True)
        targets = torch.zeros(4096, dtype=torch.int64)
        with Declared() as mode, torch.autocast("cpu", torch.bfloat16):
            torch.autograd.grad(head_loss(hidden, weight, targets), [hidden, weight])
    assert 2.1e9 < mode.counts.bytes < limit and mode.counts.launches < 20


def test_adafactor_s_step_on_qwen3():
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.Qwen3Model(transformers.Qwen3Config(**sizes, **heads))
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    assert sum(shape.numel() for shape in shapes.values()) == 1_720_574_976
    with hardware.simulate(GPU), FakeTensorMode():
        grads = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
        params = {name: whole_shard(name, torch.empty_like(grad)) for name, grad in grads.items()}
        config, groups = OptimConfig(name="adafactor"), [ParamGroup(tuple(params), 0.1)]
        optimizer = make_optimizer(config, groups, params, seed=0, group=None)
        with Declared() as mode:
            norm = squared_norm(grads.values(), CPU)
            optimizer.update(grads, stage(1, [0.1]), norm, norm == 0)
    assert 310 < mode.counts.launches <= 1500 and 10e9 < mode.counts.bytes <= 40e9


def test_nf4_without_triton_takes_pieces_that_suit_a_gpu():
    """Qwen3-8B's 252 matrices, once forward and twice backward."""
    shapes = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(12288, 4096)] * 3
    with device_spec.simulate(GPU, "plain"), FakeTensorMode():
        pairs, like = torch.empty(256, 2), torch.empty(0, 0, dtype=torch.bfloat16)
        packed = [torch.empty(m * n // 64, ROW, dtype=torch.uint8) for m, n in shapes]
        costs = [COSTS["fsdp_trainer::dequantise_nf4"](each, pairs, like) for each in packed]
    assert 3 * 36 * sum(cost.launches for cost in costs) < 50_000
    assert max(cost.scratch for cost in costs) < 100 << 20
