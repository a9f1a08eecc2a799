"""Attention with sinks, against transformers' eager attention for gpt-oss."""

import copy
from types import SimpleNamespace

import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from fsdp_trainer.contracts import Batch
from fsdp_trainer.kernels import attention, attention_varlen, documents
from fsdp_trainer.kernels.cpu import attention as on_cpu
from tests.kernels.forms import changed_spec
from tests.kernels.test_attention import inputs, positions
from tests.models.common import LargestTensor, assert_same_gradients, load, make_batch, plain_loss
from tests.packed.common import CHECKPOINTS, dequantised

GPT_OSS = CHECKPOINTS / "mxfp4"


def eager(q, k, v, lookback, scale, sinks):
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    hidden = (distance < 0) | (distance > lookback[:, None, :, None])
    module = SimpleNamespace(sinks=sinks, num_key_value_groups=2, training=False)
    mask = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    return eager_attention_forward(module, q, k, v, mask, scale)[0].transpose(1, 2)


def assert_right(form, lookback):
    (*qkv, grad), results = inputs(lookback), []
    for each in (form, eager):
        leaves = [t.clone().requires_grad_() for t in (*qkv, torch.tensor([-2.0, 0, 1, 5]))]
        out = each(*leaves[:3], lookback, 0.3, sinks=leaves[3])
        results.append([out, *torch.autograd.grad((out * grad).sum(), leaves)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("form", [attention.fused_attention, attention.plain_attention])
@pytest.mark.parametrize("window", [1, 20, 1000])
def test_values_and_gradients(form, window):
    assert_right(form, positions().clamp(max=window - 1))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["cpu", "masked"])
def test_it_compiles_to_one_graph(form):
    torch.compiler.reset()
    with changed_spec(attention=form):
        compiled = torch.compile(attention.attend, backend="aot_eager", fullgraph=True)
        assert_right(compiled, positions())


def test_the_variable_length_kernel_s_sums_are_put_in_order(monkeypatch):
    """The CPU's kernel stands in for it, on all rows laid end to end."""
    lookback = documents.within(positions(), 20)

    def forward(q, k, v, *_, scale, **__):
        out, lse = on_cpu.forward(q[None], k[None], v[None], lookback.view(1, -1), scale)
        return out[0], lse[0]

    def backward(*arguments, scale, **_):
        grad, q, k, v, out, lse = (each[None] for each in arguments[:6])
        return on_cpu.backward(grad, q, k, v, lookback.view(1, -1), out, lse, scale)

    monkeypatch.setattr(attention_varlen, "VARLEN_ATTENTION", forward)
    monkeypatch.setattr(attention_varlen, "VARLEN_ATTENTION_BACKWARD", backward)
    with changed_spec(attention="varlen"):
        assert_right(attention.fused_attention, lookback)


def test_gpt_oss_keeps_documents_apart_and_has_transformers_gradients():
    ours, theirs, batch = load(GPT_OSS), copy.deepcopy(dequantised("mxfp4")), make_batch()
    packed = batch._replace(positions=torch.cat([torch.arange(4), torch.arange(6)]).expand(3, -1))
    apart = torch.cat([theirs(part).logits for part in batch.inputs.split([4, 6], 1)], 1)
    assert_same_gradients(ours, ours(packed).loss, theirs, plain_loss(apart, batch.targets))


@torch.no_grad()
def test_gpt_oss_decodes_past_its_window_as_it_reads():
    ours, tokens = load(GPT_OSS), make_batch().inputs
    with ours.kv_cached_decoding():
        logits = [ours(Batch(part, None)).logits for part in tokens.split([2, 1, 4, 1, 1, 1], 1)]
    wanted = dequantised("mxfp4")(tokens).logits[:, [1, 2, 6, 7, 8, 9]]
    torch.testing.assert_close(torch.stack(logits, 1), wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("form", ["cpu", "masked"])
def test_gpt_oss_holds_no_square_of_scores(form):
    model, length = load(GPT_OSS), 1100
    with changed_spec(attention=form), LargestTensor() as largest:
        model(make_batch(1, length)).loss.backward()
    assert largest.elements < length**2
