"""Three ranks with uneven and empty shards, in one launch, beside one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from fsdp_trainer.runtime.device_spec import choose
from fsdp_trainer.tensors import InMemory, fill
from tests.kernels.forms import CPU, changed_spec
from tests.optim.harness import NAMES, SHAPES, Run, assert_identical, reference, update_error
from tests.ranks import run_ranks

CASES = [(name, dtype) for name in NAMES for dtype in ("float32", "bfloat16")]
every_case = pytest.mark.parametrize(("name", "dtype"), CASES)


def start(name, dtype, **options):
    return Run(name, getattr(torch, dtype), grokfast=1.5, **options)


def describe(run):
    return {s.name: (s.shape, s.start, s.data.clone()) for s in run.shards()}


def in_form(kernels):
    with changed_spec(piece=2500) if kernels == "plain" else choose(kernels, CPU):
        return on_each_rank()


def on_each_rank():
    world, results = dist.group.WORLD, {}
    for name, dtype in CASES:
        run = start(name, dtype, group=world).steps(1, 2)
        run.step(3, skip=True)
        results["sharded", name, dtype] = describe(run)
        resumed = start(name, dtype, group=world)
        fill(resumed.shards(), InMemory(start(name, dtype).steps(1, 2).snapshot()))
        results["resumed", name, dtype] = describe(resumed.steps(3, 4, one_by_one=True))
        results["replica", name, dtype] = start(name, dtype, replicas=world).steps(1, 2).snapshot()
    results["adafactor"] = describe(Run("adafactor", group=world).steps(1, 6, divisor=3.0))
    return results


@pytest.fixture(scope="module", params=["plain", pytest.param("fused", marks=pytest.mark.slow)])
def ranks(request):
    """The one process beside them takes the same kernels."""
    results = run_ranks(in_form, 3, request.param)
    with choose(request.param, CPU):
        yield results


def joined(ranks, key):
    """Whole tensors, as a checkpoint would hold them. Ranks that overlap must agree exactly."""
    tensors = {}
    for name, (shape, _, like) in ranks[0][key].items():
        whole, seen = like.new_zeros(shape).view(-1), torch.zeros(shape, dtype=torch.bool).view(-1)
        for _, first, data in (rank[key][name] for rank in ranks):
            part = slice(first, first + data.numel())
            assert torch.equal(whole[part][seen[part]], data.view(-1)[seen[part]]), name
            whole[part], seen[part] = data.view(-1), True
        assert seen.all(), name
        tensors[name] = whole.view(shape)
    return tensors


def assert_same_run(got, run, name):
    expected = run.snapshot()
    assert {k: (v.shape, v.dtype) for k, v in got.items()} == {
        k: (v.shape, v.dtype) for k, v in expected.items()
    }
    for key in SHAPES:
        if run.dtype == torch.bfloat16:
            # The noise is the same, so only a last bit of the fp32 arithmetic can tip a weight.
            assert (got[key] != expected[key]).float().mean() < 2e-3, key
        else:
            # Muon iterates in bf16, which can magnify such a bit.
            assert update_error(key, got[key], expected[key]) < (5e-3 if name == "muon" else 1e-4)


@every_case
def test_shards_match_one_process(ranks, name, dtype):
    got = joined(ranks, ("sharded", name, dtype))
    assert_same_run(got, start(name, dtype).steps(1, 2), name)


@every_case
def test_state_moves_between_world_sizes(ranks, name, dtype):
    straight = start(name, dtype).steps(1, 4)
    assert_same_run(joined(ranks, ("resumed", name, dtype)), straight, name)
    back = start(name, dtype)
    fill(back.shards(), InMemory(joined(ranks, ("sharded", name, dtype))))
    assert_same_run(back.steps(3, 4).snapshot(), straight, name)


@every_case
def test_replicas_stay_identical(ranks, name, dtype):
    first, *others = (rank["replica", name, dtype] for rank in ranks)
    for other in others:
        assert_identical(other, first)
    assert_same_run(first, start(name, dtype).steps(1, 2), name)


def test_sharded_adafactor_matches_transformers(ranks):
    from transformers.optimization import Adafactor

    expected = reference(partial(Adafactor, scale_parameter=False, relative_step=False), 6)
    got = joined(ranks, "adafactor")
    torch.testing.assert_close({key: got[key] for key in SHAPES}, expected, rtol=2e-6, atol=2e-7)
