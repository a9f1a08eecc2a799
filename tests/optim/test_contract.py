"""What a backend relies on, for every optimizer and both types of weight."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import ParamGroup
from fsdp_trainer.optim import make_optimizer
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.tensors import whole_shard
from tests.kernels.counting import Dispatches
from tests.optim.harness import (
    MATRICES,
    NAMES,
    SHAPES,
    Run,
    assert_identical,
    draw,
    stage,
    update_error,
)

pytestmark = [pytest.mark.usefixtures("small_pieces"), pytest.mark.parametrize("name", NAMES)]
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
ONE, NO = torch.tensor(1.0), torch.tensor(False)


def single(name, weight):
    group = ParamGroup(("w",), 0.0, block_matrices=name == "muon" and weight.ndim > 1)
    params = {"w": whole_shard("w", weight)}
    return make_optimizer(OptimConfig(name=name), [group], params, seed=0, group=None)


@both_types
def test_a_skipped_step_changes_nothing(name, dtype, form):
    run = Run(name, dtype, grokfast=1.5)
    for step in (1, 2):
        before = run.snapshot()
        run.step(step, skip=True)
        assert_identical(run.snapshot(), before)
        run.step(step)
    assert_identical(run.snapshot(), Run(name, dtype, grokfast=1.5).steps(1, 2).snapshot())


@both_types
def test_parameters_can_be_stepped_one_by_one(name, dtype):
    together = Run(name, dtype).steps(1, 2).snapshot()
    assert_identical(Run(name, dtype).steps(1, 2, one_by_one=True).snapshot(), together)


@both_types
def test_a_zero_rate_freezes_its_group_alone(name, dtype, form):
    weights = Run(name, dtype).steps(1, 2, rates=(0.0, 0.01, 0.03)).weights()
    for key in MATRICES:
        assert torch.equal(weights[key], draw(key, 0, dtype))
    assert_identical(weights["embedding"], Run(name, dtype).steps(1, 2).weights()["embedding"])


def test_bf16_weights_follow_fp32_ones(name, either_cpu):
    exact = Run(name).steps(1, 4, rates=(0.5, 0.5, 0.5)).weights()
    rounded = Run(name, torch.bfloat16).steps(1, 4, rates=(0.5, 0.5, 0.5)).weights()
    for key in SHAPES:
        assert update_error(key, rounded[key], exact[key]) < 0.05, key


def test_bf16_weights_take_fp32_gradients(name, either_cpu, form):
    weights = [draw("tall", 0, torch.bfloat16) for _ in range(2)]
    for weight, dtype in zip(weights, (torch.float32, torch.bfloat16), strict=True):
        single(name, weight).update({"w": draw("tall", 1, dtype)}, stage(1, [0.1]), ONE, NO)
    assert_identical(*weights)
    assert not torch.equal(weights[0].float(), draw("tall", 0))


@both_types
@pytest.mark.parametrize("shape", [(), (80, 64)])
def test_a_zero_gradient_is_harmless(name, dtype, shape, form):
    weight = torch.ones(shape, dtype=dtype)
    optimizer = single(name, weight)
    optimizer.update({"w": torch.zeros_like(weight)}, stage(1, [0.5]), ONE, NO)
    assert (weight == 1).all()
    optimizer.update({"w": torch.ones_like(weight)}, stage(2, [0.5]), ONE, NO)
    assert weight.float().mean() < 1


class Watch(Dispatches):
    """Notes the largest fp32 tensor that is made, and any read that would wait for a GPU."""

    largest = reads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = super().__torch_dispatch__(func, types, args, kwargs)
        self.reads += func is torch.ops.aten._local_scalar_dense.default
        sizes = [t.numel() for t in tree_leaves(out) if getattr(t, "dtype", None) == torch.float32]
        self.largest = max([self.largest, *sizes])
        return out


def test_no_fp32_copy_of_an_embedding_and_no_wait_for_the_device(name):
    weight = torch.ones(1000, 64, dtype=torch.bfloat16)
    params, groups = {"w": whole_shard("w", weight)}, [ParamGroup(("w",), 0.1)]
    optimizer = make_optimizer(OptimConfig(name=name), groups, params, seed=0, group=None)
    with Watch() as watch:
        optimizer.update({"w": torch.ones_like(weight)}, stage(1, [0.1]), ONE, NO)
    assert 0 < watch.largest <= spec(weight.device).piece
    assert not watch.reads
    per_weight = {"adamw": 4, "muon": 4, "sgd": 2, "adamw8bit": 2.125, "adafactor": 0.067}[name]
    state = sum(shard.data.nbytes for shard in optimizer.state())
    assert state / weight.numel() == pytest.approx(per_weight, abs=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm card")
@both_types
def test_a_gpu_agrees_with_the_cpu(name, dtype):
    runs = [Run(name, dtype, device=device, grokfast=1.5) for device in ("cpu", "cuda")]
    for run in runs:
        run.step(1, skip=True)
        run.steps(1, 3, rates=(0.5, 0.5, 0.5), divisor=2.0)
    for key, expected in runs[0].weights().items():
        assert update_error(key, runs[1].weights()[key].cpu(), expected.float()) < 0.05, key
