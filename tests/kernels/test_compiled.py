"""The fused forms under the compiler, driven by the real optimizers and the real loss."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from fsdp_trainer.kernels.loss import LogitMap, head_loss
from fsdp_trainer.kernels.nf4 import dequantise_nf4, level_pairs, quantise_nf4
from tests.kernels.forms import COMPILED, as_on_a_gpu
from tests.optim.harness import NAMES, SHAPES, Run

COMPILE = torch.compile


def train(name):
    run = Run(name, torch.bfloat16, grokfast=1.5 * (name == "sgd"))
    for step in range(1, 4):
        run.step(step, rates=(0.3 / step, 0.1, 0.2 * step), divisor=2.0**step, skip=step == 2)
    return run.snapshot()


def assert_same_noise(got, expected):
    """Only a last bit of the fp32 arithmetic can tip a weight. Other noise would tip a third."""
    differing = torch.cat([(got[key] != expected[key]).view(-1) for key in SHAPES])
    assert differing.float().mean() < 2e-3


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr("fsdp_trainer.hardware.has_bf16", lambda device: False)
    torch.compiler.reset()


@pytest.mark.parametrize("name", NAMES)
def test_the_forms_round_alike(name):
    with as_on_a_gpu():
        fused = train(name)
    assert_same_noise(fused, train(name))


def test_no_size_step_or_rate_compiles_again():
    graphs = Counter()

    def counting(source, options, **settings):
        def backend(graph, inputs):
            graphs[source] += 1
            return graph

        return COMPILE(source, backend=backend, **settings)

    with as_on_a_gpu(counting):
        for name in NAMES:
            train(name)
        for tokens, vocabulary in [(9, 16), (32, 32), (70, 104)]:
            hidden, weight = torch.randn(tokens, 8), torch.randn(vocabulary, 8, requires_grad=True)
            head_loss(hidden, weight, torch.arange(tokens) % 7, shape=LogitMap(tokens / 9))
            dequantise_nf4(quantise_nf4(torch.randn(tokens, 64)), level_pairs(), hidden)
        checked = {kernel.fused.source: len(kernel._verdicts) for kernel in COMPILED.values()}
    assert graphs == checked


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_compiled_updates_round_as_the_plain_ones(name):
    with as_on_a_gpu(COMPILE):
        fused = train(name)
    assert_same_noise(fused, train(name))


@pytest.mark.slow
def test_the_compiled_loss_gives_torch_s_values_and_gradients():
    generator = torch.Generator().manual_seed(0)
    leaves = [torch.randn(n, 24, generator=generator).requires_grad_() for n in (50, 101)]
    targets = torch.randint(101, (50,), generator=generator).index_fill(0, torch.arange(9), -100)
    with as_on_a_gpu(COMPILE), torch.autocast("cpu", torch.float16):
        ours = head_loss(*leaves, targets, shape=LogitMap(0.7, 9.0))
    logits = 9 * torch.tanh(F.linear(*leaves) * 0.7 / 9)
    theirs = F.cross_entropy(logits, targets, reduction="sum")
    got, expected = ((loss, *torch.autograd.grad(loss, leaves)) for loss in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=2e-2)
