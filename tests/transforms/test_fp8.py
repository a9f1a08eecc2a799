"""fp8 layers against the rounding written out, and fp8 runs against a plain fp32 loop."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fsdp_trainer
from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.config import capabilities
from fsdp_trainer.training import builder
from fsdp_trainer.training.builder import build_model
from fsdp_trainer.transforms.fp8_linear import Fp8Linear
from tests import runs
from tests.models.common import VOCAB, filled, make_batch, open_export, plain_loss, reference
from tests.ranks import run_ranks

STEPS, ROWS, LENGTH, RATE = 3, 5, 10, 0.05
TOKENS = np.random.default_rng(0).zipf(1.5, 400).clip(max=VOCAB - 1).astype(np.uint16)
CASES = [
    ("ddp", "fp8", "none"),
    ("ddp", "fp8_pure", "full"),
    ("fsdp2", "fp8", "selective"),
    ("fsdp2", "fp8_pure", "none"),
]


def _rounded(tensor, dtype):
    scale = torch.finfo(dtype).max / tensor.double().abs().max()
    return (tensor.float() * scale.float()).to(dtype).double() / scale


@pytest.mark.parametrize(("compiled", "inputs", "outputs"), [(False, 32, 48), (True, 20, 31)])
def test_a_layer_rounds_its_three_products_and_nothing_else(compiled, inputs, outputs):
    torch.manual_seed(0)
    layer = Fp8Linear.from_float(nn.Linear(inputs, outputs))
    x, grad = torch.randn(3, 7, inputs, requires_grad=True), torch.randn(3, 7, outputs)
    out = (torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer)(x)
    out.backward(grad)
    x8, w8 = (_rounded(t.detach(), torch.float8_e4m3fn) for t in (x, layer.weight))
    g8 = _rounded(grad, torch.float8_e5m2)
    wanted = (
        x8 @ w8.T + layer.bias,
        g8 @ w8,
        g8.flatten(0, 1).T @ x8.flatten(0, 1),
        grad.sum((0, 1)),
    )
    got = out, x.grad, layer.weight.grad, layer.bias.grad
    torch.testing.assert_close(got, tuple(t.float() for t in wanted), atol=1e-4, rtol=1e-4)
    assert torch.equal(layer.eval()(x), F.linear(x, layer.weight, layer.bias))


def _recipe(folder, backend, precision, recompute):
    return {
        "out": str(folder / f"{backend}-{precision}"),
        "precision": precision,
        "recompute": recompute,
        "backend": {"name": backend},
        "model": {"kind": "hf", "path": str(folder / "base")},
        "data": {"train": str(folder / "tokens.npy"), "seq_len": LENGTH, "shuffle": False},
        "train": {"steps": STEPS, "global_batch": ROWS, "micro_batch": 2},
        "optim": {"name": "sgd", "lr": RATE, "clip": 0, "schedule": "constant", "warmup": 0},
        "eval": {"every": 0},
        "log": {"every": 1},
    }


def _train(folder):
    for case in [*CASES, ("ddp", "bf16", "none")]:
        fsdp_trainer.train(_recipe(folder, *case), {"optim.momentum": 0, "optim.weight_decay": 0})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    np.save(folder / "tokens.npy", TOKENS)
    model = reference("llama", initializer_range=0.02)
    model.save_pretrained(folder / "base")
    run_ranks(_train, 2, folder)
    tokens, curve = torch.tensor(TOKENS.astype(np.int64)), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for rows in tokens.unfold(0, LENGTH + 1, LENGTH).split(ROWS)[:STEPS]:
        loss = plain_loss(model(rows[:, :-1]).logits, rows[:, 1:]) / (ROWS * LENGTH)
        loss.backward()
        curve.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()])
        optimizer.step()
        optimizer.zero_grad()
    return folder, np.array(curve), model


@pytest.mark.parametrize(("backend", "precision"), [case[:2] for case in CASES])
def test_two_ranks_follow_plain_pytorch(trained, backend, precision):
    folder, wanted, _ = trained
    curve = runs.curve(folder / f"{backend}-{precision}")
    np.testing.assert_allclose(curve[:, 0], wanted[:, 0], rtol=5e-3)
    # e5m2 rounds a gradient by up to an eighth, and a step here has only 50 tokens.
    np.testing.assert_allclose(curve[:, 1], wanted[:, 1], rtol=6e-2)
    assert curve[0, 0] != runs.curve(folder / "ddp-bf16")[0, 0]


def test_a_run_exports_and_evaluates(trained):
    folder, _, plain = trained
    run, start = str(folder / "fsdp2-fp8"), open_export(folder / "base").state_dict()
    builder.export(run, folder / "export", dtype=torch.float32)
    exported = open_export(folder / "export").state_dict()
    for name, weight in plain.state_dict().items():
        assert (exported[name] - weight).norm() < 0.2 * (weight - start[name]).norm(), name
    rows = torch.tensor(TOKENS.astype(np.int64)).unfold(0, LENGTH + 1, LENGTH)
    wanted = plain_loss(plain(rows[:, :-1]).logits, rows[:, 1:]).item() / rows[:, 1:].numel()
    loss, _ = builder.load(run, [f"data.val={folder}/tokens.npy"]).evaluate()
    assert loss == pytest.approx(wanted, rel=1e-2)


def _config(*overrides):
    return load_recipe(runs.tiny("x"), ["precision=fp8", "backend.name=ddp", *overrides])


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("backend.name=zero2", "backend.name=fsdp2"),
        ("adapter.kind=lora", "adapters"),
        ("gradient.mode=zbp", "small differences"),
        ("gradient.mode=mezo optim.name=sgd", "small differences"),
        ("model.kind=fractus", "needs linear layers"),
    ],
)
def test_refusals(overrides, reason):
    with pytest.raises(UserError, match=f"precision=fp8 .*{reason}"):
        capabilities.check(_config(*overrides.split()), 2)


def test_every_product_of_a_step_has_sizes_that_a_gpu_takes():
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if set(types) - {torch.Tensor}:
                return NotImplemented
            if function is torch.ops.aten._scaled_mm.default:
                sizes.append((*args[0].shape, *args[1].shape))
            return function(*args, **kwargs or {})

    sizes, model = [], filled(build_model(_config("compile=false"))).train()
    with Products():
        model(make_batch()).loss.backward()
    assert len(sizes) == 2 * 7 * 3
    assert not np.any(np.array(sizes) % 16)


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "hf", "config": {"model_type": "gpt2", "n_layer": 1}},
        {"kind": "ternary", "vocab_size": 64, "d_model": 32, "n_heads": 2},
        {"kind": "gpt", "vocab_size": 64, "d_model": 8, "n_heads": 2},
    ],
)
def test_a_model_with_no_suitable_layer_is_refused(model):
    with pytest.raises(UserError, match="no plain nn.Linear"):
        build_model(load_recipe({"model": model, "precision": "fp8"}))
