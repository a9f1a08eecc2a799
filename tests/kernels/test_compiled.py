"""The fused forms under the compiler, driven by the real optimizers and the real loss."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from fsdp_trainer.kernels.loss import LogitMap, Logits
from fsdp_trainer.kernels.nf4 import dequantise_nf4, level_pairs, quantise_nf4
from fsdp_trainer.packed import PackedWeight
from fsdp_trainer.packed.formats import AWQ, GPTQ
from tests.kernels.forms import COMPILED, as_on_a_gpu, changed_spec, head_loss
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
    monkeypatch.setattr("fsdp_trainer.runtime.hardware.has_bf16", lambda device: True)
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
            graphs[source.__name__] += 1
            return graph

        return COMPILE(source, backend=backend, **settings)

    with as_on_a_gpu(counting):
        for name in NAMES:
            train(name)
        for tokens, vocabulary in [(9, 16), (32, 32), (70, 104)]:
            hidden, weight = torch.randn(tokens, 8), torch.randn(vocabulary, 8, requires_grad=True)
            head_loss(hidden, weight, torch.arange(tokens) % 7, shape=LogitMap(tokens / 9))
            logits = Logits(hidden, weight, torch.arange(tokens) % 7, shape=LogitMap(tokens / 9))
            teacher = Logits(hidden, weight.detach(), logits.targets)
            (logits.log_probs().sum() + logits.distillation(teacher, tokens / 5)[0]).backward()
            dequantise_nf4(quantise_nf4(torch.randn(tokens, 64)), level_pairs(), hidden)
            for form in (GPTQ(group=8), GPTQ(group=8, indexed=True), AWQ(group=8)):
                shape = (2, 8 * tokens, vocabulary)
                parts = [torch.zeros(s, dtype=torch.uint8) for s in form.parts(shape).values()]
                PackedWeight(form, shape, (*parts, form.table())).matrix(hidden)
        checked = {name: len(kernel._failures) for name, kernel in COMPILED.items()}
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


def test_while_the_compiler_is_held_off_a_kernel_runs_in_pieces_and_stays_unchecked():
    """As in the trial before a save. On a whole chunk the function would hold it seven times."""
    hidden, weight = torch.randn(64, 8), torch.randn(1000, 8)
    targets, kernel = torch.arange(64), COMPILED["chunk_loss"]
    with (
        as_on_a_gpu(COMPILE),
        changed_spec(piece=4000),
        torch.compiler.set_stance("eager_on_recompile"),
        patch.object(kernel.plain, "_source", wraps=kernel.fused.source) as source,
    ):
        loss = head_loss(hidden, weight, targets)
        assert not kernel._failures
    assert [len(call.args[0]) for call in source.call_args_list] == [4] * 16
    torch.testing.assert_close(loss, F.cross_entropy(hidden @ weight.T, targets, reduction="sum"))
