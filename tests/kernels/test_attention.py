"""Attention inside documents and windows, against a softmax written out in fp64."""

import logging
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from fsdp_trainer import UserError
from fsdp_trainer.kernels import attention, attention_varlen, base, documents
from fsdp_trainer.kernels.base import COSTS
from fsdp_trainer.kernels.cpu import attention as on_cpu
from fsdp_trainer.runtime import device_spec, hardware
from fsdp_trainer.runtime.cards import CARDS, identify
from fsdp_trainer.transforms.blocks import _recomputed

ROWS = [(1, 150, 3, 1, 1, 140, 4), (300,)]


def positions(rows=ROWS):
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])


def inputs(lookback, heads=4, key_heads=2, size=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [
        (len(lookback), n, lookback.shape[1], size) for n in (heads, key_heads, key_heads, heads)
    ]
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def direct(q, k, v, lookback, scale):
    group, length = q.shape[1] // k.shape[1], q.shape[2]
    q, k, v = q.double(), *(t.double().repeat_interleave(group, 1) for t in (k, v))
    bias = torch.full((len(q), 1, length, length), -torch.inf)
    for row, counts in enumerate(lookback.tolist()):
        for token, count in enumerate(counts):
            bias[row, 0, token, token - count : token + 1] = 0
    return (q @ k.mT * scale + bias).softmax(-1) @ v


def assert_right(form, lookback, tolerance=1e-5, **shape):
    *qkv, grad = inputs(lookback, **shape)
    results = []
    for each in (form, direct):
        leaves = [t.clone().requires_grad_() for t in qkv]
        out = each(*leaves, lookback, 0.3).to(grad.dtype)
        results.append([out, *torch.autograd.grad((out * grad).sum(), leaves)])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("form", [attention.fused_attention, attention.plain_attention])
@pytest.mark.parametrize("window", [1, 20, 1000])
def test_values_and_gradients(form, window):
    assert_right(form, positions().clamp(max=window - 1))


def test_bf16():
    assert_right(attention.attend, positions(), 4e-2, dtype=torch.bfloat16)


def test_it_compiles_to_one_graph():
    torch.compiler.reset()
    assert_right(torch.compile(attention.attend, backend="aot_eager", fullgraph=True), positions())


def test_the_fakes_match_the_operators():
    lookback = positions()
    q, k, v, grad = (t.transpose(1, 2).contiguous() for t in inputs(lookback))
    arguments = (q, k, v, lookback, 0.3)
    torch.library.opcheck(attention.document_attention, arguments, test_utils="test_faketensor")
    arguments = (grad, q, k, v, lookback, *attention.document_attention(*arguments), 0.3)
    backward = attention.document_attention_backward
    torch.library.opcheck(backward, arguments, test_utils="test_faketensor")


def test_a_cpu_attends_document_by_document(monkeypatch):
    def record(q, *args, attn_mask, **options):
        calls.append((q.shape[2], attn_mask is not None))
        return original(q, *args, attn_mask=attn_mask, **options)

    calls, original = [], on_cpu.CPU_ATTENTION
    monkeypatch.setattr(on_cpu, "CPU_ATTENTION", record)
    attention.fused_attention(*inputs(positions())[:3], positions(), 0.3)
    assert calls == [(1, False), (150, False), (5, True), (140, False), (4, False), (300, False)]


def test_the_declared_flops_are_those_of_the_causal_half():
    q = torch.empty(2, 64, 4, 8)
    with FlopCounterMode(display=False) as counter:
        x = q.transpose(1, 2)
        (x @ x.mT) @ x
    assert (
        COSTS["fsdp_trainer::document_attention"](q, q, q, None).flops
        == counter.get_total_flops() / 2
    )


def flash(q, k, v, bounds, key_bounds, longest, longest_keys, dropout, causal, scale, **sides):
    """Variable-length attention as torch documents it, on [tokens, heads, size]."""
    assert bounds.dtype == torch.int32 and bounds is key_bounds and not dropout
    assert bounds[0] == 0 and bounds[-1] == len(q) and bounds.diff().min() > 0
    assert longest == longest_keys >= bounds.diff().max()
    assert not sides if causal else sides["window_size_right"] == 0
    lookback = positions([bounds.diff().tolist()]).clamp(max=sides.get("window_size_left", len(q)))
    out = direct(*(t.transpose(0, 1)[None] for t in (q, k, v)), lookback, scale)
    return out[0].transpose(0, 1).contiguous().to(q.dtype)


@pytest.fixture
def nvidia(monkeypatch):
    """torch has no CPU form of its two operators, but it checks their arguments on meta tensors."""
    real = attention_varlen.VARLEN_ATTENTION, attention_varlen.VARLEN_ATTENTION_BACKWARD

    def on_meta(operator, arguments, options):
        return operator(*(a.to("meta") if torch.is_tensor(a) else a for a in arguments), **options)

    def forward(*arguments, **options):
        on_meta(real[0], arguments, options)
        q = arguments[0]
        return flash(*arguments[:9], **options), torch.zeros(q.shape[1], len(q))

    def backward(grad, q, k, v, out, lse, *rest, **options):
        on_meta(real[1], (grad, q, k, v, out, lse, *rest), options)
        assert lse.shape == (q.shape[1], len(q))
        with ThreadPoolExecutor(1) as pool:  # An operator's own thread records no gradient.
            leaves = [t.detach().requires_grad_() for t in (q, k, v)]
            out = pool.submit(flash, *leaves, *rest[:6], **options).result()
            grads = pool.submit(torch.autograd.grad, out, leaves, grad).result()
        return [each.contiguous() for each in grads]

    monkeypatch.setattr(attention_varlen, "VARLEN_ATTENTION", forward)
    monkeypatch.setattr(attention_varlen, "VARLEN_ATTENTION_BACKWARD", backward)
    monkeypatch.setattr(
        attention, "attention_kernel", cache(attention.attention_kernel.__wrapped__)
    )
    monkeypatch.setattr(base, "KERNELS", [])
    with hardware.simulate(CARDS["h100"]):
        yield


@pytest.mark.usefixtures("nvidia")
@pytest.mark.parametrize("window", [1, 20, 1000])
def test_torch_s_variable_length_kernel_gets_the_documents_and_the_window(window):
    assert_right(attention.fused_attention, documents.within(positions(), window))


def test_one_row_of_reach_serves_all_and_a_row_begins_a_document():
    bounds, longest, window = documents.layout(torch.tensor([[5, 6, 0, 1, 2]]), 2)
    assert (bounds.tolist(), longest, window) == ([0, 2, 5, 7, 10], 3, 2)
    with pytest.raises(UserError, match="positions"):
        documents.layout(torch.tensor([[0, 1, 2, 1, 2]]), 1)


def test_the_host_knows_a_reach_that_it_sent_but_not_a_part_of_it():
    sent = documents.to_device(positions(), torch.device("meta"))
    assert documents.layout(documents.within(sent.detach(), 20), 2)[1:] == (300, 19)
    assert not documents.is_known(sent[1:]) and not documents.is_known(sent.clone())


@pytest.mark.usefixtures("nvidia")
def test_a_wrong_kernel_is_reported_and_not_used(monkeypatch, caplog):
    original = attention_varlen.VARLEN_ATTENTION
    monkeypatch.setattr(
        attention_varlen, "VARLEN_ATTENTION", lambda q, *a, **k: original(2 * q, *a, **k)
    )
    with caplog.at_level(logging.WARNING):
        assert_right(attention.attend, positions(), 1e-2, dtype=torch.half)
    assert "document attention" in caplog.text


@pytest.mark.parametrize("isolated", [False, True])
def test_a_gpu_with_no_fused_attention_keeps_no_scores(isolated):
    lookback, saved = positions() if isolated else torch.arange(300).expand(2, -1), []

    def attend(q, k, v, lookback, scale):
        with saved_tensors_hooks(lambda t: saved.append(t.shape[-1]) or t, lambda t: t):
            return attention.attend(q, k, v, lookback if isolated else None, scale)

    with hardware.simulate(identify("Radeon RX 6800", 16 << 30, (10, 3), True, "gfx1030")):
        assert_right(attend, lookback)
    assert saved.count(8) == 3 * 3 and len(saved) <= 5 * 3, "three bands' inputs"


@pytest.mark.usefixtures("nvidia")
def test_a_gpu_checks_the_type_and_head_size_that_it_uses(monkeypatch, caplog):
    def wrong_at_128(q, k, v, lookback, scale, sinks):
        seen.append((q.dtype, q.shape[3]))
        return attention.plain_attention(q * (1 + (q.shape[3] == 128)), k, v, lookback, scale)

    seen = []
    monkeypatch.setattr(attention, "fused_attention", wrong_at_128)
    with caplog.at_level(logging.WARNING):
        for size in (64, 128):
            assert_right(attention.attend, positions([(9, 7)]), 2e-2, size=size, dtype=torch.half)
    assert seen == [(torch.half, 64)] * 3 + [(torch.half, 128)] * 2, "two calls for each check"
    assert caplog.text.count("document attention") == 1


@pytest.mark.usefixtures("nvidia")
@pytest.mark.parametrize("selective", [False, True])
def test_the_check_may_run_inside_a_recomputed_block(selective):
    with device_spec.choose("fused", hardware.CPU):
        assert_right(_recomputed(attention.attend, selective), positions(), 1e-2, dtype=torch.half)
    assert attention.attention_kernel("varlen", torch.half, 8)._failures == {hardware.CPU: ""}


@pytest.mark.usefixtures("nvidia")
def test_the_check_passes_in_inference_mode():
    with torch.inference_mode():
        assert attention.attention_kernel("varlen", torch.half, 8).is_right(hardware.CPU)


@pytest.mark.parametrize(
    ("card", "dtype", "isolated", "expected"),
    [
        ("h100", torch.bfloat16, False, [(2, 1024)]),
        ("h100", torch.float32, False, [(4, 1024)]),
        ("t4", torch.float16, False, [(4, 1024)]),
        ("rx7900gre", torch.bfloat16, False, [(4, 1024)]),
        ("h100", torch.bfloat16, True, []),
        ("rx7900gre", torch.bfloat16, True, []),
        ("t4", torch.float16, True, [(4, 256), (4, 512), (4, 768), (4, 1024)]),
    ],
)
def test_the_keys_that_each_gpu_hands_to_torch(monkeypatch, card, dtype, isolated, expected):
    def record(q, k, *args, **options):
        calls.append(tuple(k.shape[1:3]))
        return torch.empty_like(q)

    calls = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    with hardware.simulate(CARDS[card]), FakeTensorMode():
        q, k = (torch.empty(1, heads, 1024, 64, dtype=dtype) for heads in (4, 2))
        lookback = torch.empty(1, 1024, dtype=torch.int64) if isolated else None
        assert attention.attend(q, k, k, lookback).shape == q.shape
    assert calls == expected


@pytest.mark.parametrize(
    ("threads", "rows", "expected"), [(1, 1, 3), (2, 1, 9), (2, 2, 3), (16, 5, 3), (16, 1, 9)]
)
def test_a_cpu_repeats_keys_if_that_keeps_more_threads_busy(monkeypatch, threads, rows, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, *_, **__: k.shape[1])
    q, k = (torch.empty(rows, heads, 4, 8) for heads in (9, 3))
    assert attention.attend(q, k, k) == expected


def interpret():
    lookback = positions([(1, 70, 3, 1, 75), (150,)])
    lookback[1].clamp_(max=40)
    with hardware.simulate(CARDS["rx7900gre"]):
        assert_right(attention.fused_attention, lookback, size=24)
        assert_right(attention.fused_attention, lookback[:1], 1e-2, size=16, dtype=torch.float16)


def test_triton_under_its_interpreter():
    """In a process of its own, because Triton reads the setting when it is imported."""
    pytest.importorskip("triton")
    script = f"import runpy; runpy.run_path({__file__!r})['interpret']()"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "size", "spills"),
    [
        ("gfx1100", 64, (0, 0, 128)),
        ("gfx1100", 128, (64, 160, 448)),
        ("gfx1100", 256, (128, 288, 480)),
        ("gfx1201", 128, (0, 0, 192)),
        ("gfx942", 128, (0, 0, 0)),
    ],
)
def test_triton_compiles_within_shared_memory_and_spills_few_registers(architecture, size, spills):
    """The limits are a little above Triton 3.9's counts. Blocks of 64 spill four times as many."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from fsdp_trainer.kernels import attention_triton as kernels

    constants = kernels.constants(16, 8, size)
    types = {"reach": "*i64", "lse": "*fp32", "delta": "*fp32", "scale": "fp32", "length": "i32"}
    types |= dict.fromkeys(constants, "constexpr")
    programs = kernels.forward_kernel, kernels.query_gradient_kernel, kernels.key_gradient_kernel
    spilled = []
    for kernel in programs:
        signature = {name: types.get(name, "*bf16") for name in kernel.arg_names}
        # As at run time: aligned pointers let Triton prefetch into shared memory.
        pointers = [index for index, kind in enumerate(signature.values()) if kind[0] == "*"]
        aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, signature, constants, aligned),
            GPUTarget("hip", architecture, 64 if architecture == "gfx942" else 32),
            kernels.OPTIONS,
        )
        assert compiled.metadata.shared <= 64 * 1024
        spilled.append(int(re.search(r"vgpr_spill_count: *(\d+)", compiled.asm["amdgcn"])[1]))
    assert all(found <= most for found, most in zip(spilled, spills, strict=True)), spilled
