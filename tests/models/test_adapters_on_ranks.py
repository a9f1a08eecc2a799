"""LoRA and DoRA through the whole trainer on two ranks, against a plain peft loop."""

import json
from itertools import product

import numpy as np
import pytest
import torch

import fsdp_trainer
from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.tensors import read_whole
from fsdp_trainer.training import builder
from fsdp_trainer.transforms.adapters import adapter_weights, add_adapters
from tests.grids import chosen, grid
from tests.models.common import VOCAB, open_export, plain_loss, reference, tiny_config, with_peft
from tests.ranks import run_ranks

STEPS, ROWS, LENGTH, RATE, CLIP = 4, 5, 8, 0.1, 1.0
BACKENDS = ("ddp", "fsdp2", "zero1", "zero2", "zero3")
TOKENS = np.random.default_rng(0).integers(VOCAB, size=400, dtype=np.uint16)
BALANCED = tiny_config("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
EXACT = [(method, backend, "fp32") for method in ("lora", "dora") for backend in BACKENDS]
NARROW = [("dora", backend, "bf16") for backend in ("ddp", "fsdp2", "zero2", "zero3")]
QUICK = [("lora", "ddp", "fp32"), ("lora", "zero1", "fp32"), ("dora", "zero2", "bf16")]
QUICK += [("dora", "fsdp2", "fp32"), ("dora", "zero3", "fp32")]

# Cases with no plain loop to follow, where the sharded backends must equal DDP.
VARIANTS = {
    "dropout": {"adapter.dropout": 0.2, "recompute": "none"},
    "balance": {"adapter.kind": "none", "model.config": BALANCED, "model.path": None},
}


def _adapter(method):
    return AdapterConfig(kind=method, rank=3, alpha=6)


def _recipe(folder, method, backend, precision):
    return {
        "out": str(folder / f"{method}-{backend}-{precision}"),
        "device": "cpu",
        "precision": precision,
        "compile": False,
        "recompute": "full" if method == "dora" else "none",
        "backend": {"name": backend},
        "model": {"kind": "hf", "path": str(folder / "base")},
        "adapter": _adapter(method).model_dump(),
        "data": {"train": str(folder / "tokens.npy"), "seq_len": LENGTH, "shuffle": False},
        "train": {"steps": STEPS, "global_batch": ROWS, "micro_batch": 2},
        "optim": {
            "name": "sgd",
            "lr": RATE,
            "momentum": 0.9,
            "weight_decay": 0,
            "clip": CLIP,
            "schedule": "constant",
            "warmup": 0,
        },
        "eval": {"every": 0},
        "log": {"every": 1},
    }


def _first_steps(folder, cases, variants):
    for case in cases:
        fsdp_trainer.train(_recipe(folder, *case), {"train.stop_after": STEPS - 1})
    for name, backend in dict.fromkeys([*variants, *((name, "ddp") for name, _ in variants)]):
        own = {"out": str(folder / f"{name}-{backend}"), "train.steps": 2}
        fsdp_trainer.train(_recipe(folder, "dora", backend, "fp32"), VARIANTS[name] | own)


def _metrics(out, *keys):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [[line[key] for key in keys] for line in lines if line["kind"] == "train"]


def _plain_loop(folder, method):
    ours = HFModel(HFConfig(path=str(folder / "base")))
    base = ours.initial_weights(0)
    add_adapters(ours, _adapter(method))
    first = adapter_weights(ours, _adapter(method), base, 0)
    weights = {name: read_whole(first, name) for name in first.shapes}
    model = with_peft(open_export(folder / "base"), _adapter(method), weights)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer, records = torch.optim.SGD(trained, RATE, momentum=0.9), []
    rows = torch.from_numpy(TOKENS.astype(np.int64)).unfold(0, LENGTH + 1, LENGTH)
    for batch in rows.split(ROWS)[:STEPS]:
        loss = plain_loss(model(batch[:, :-1]).logits, batch[:, 1:]) / (ROWS * LENGTH)
        loss.backward()
        records.append([loss.item(), torch.nn.utils.clip_grad_norm_(trained, CLIP).item()])
        optimizer.step()
        optimizer.zero_grad()
    return records, model.merge_and_unload().state_dict()


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    reference("qwen3", initializer_range=0.05).save_pretrained(folder / "base")
    np.save(folder / "tokens.npy", TOKENS)
    cases = chosen(request, "method", "backend", "precision")
    run_ranks(_first_steps, 2, folder, cases, chosen(request, "name", "backend"))
    return folder, {method: _plain_loop(folder, method) for method in ("lora", "dora")}


@pytest.mark.parametrize(("method", "backend", "precision"), grid(EXACT + NARROW, QUICK))
def test_two_ranks_then_one_then_the_export_match_peft(started, method, backend, precision):
    folder, references = started
    wanted, merged = references[method]
    recipe = _recipe(folder, method, backend, precision)
    out = fsdp_trainer.train(recipe, {"backend.name": "ddp"}, resume=True).out
    got = _metrics(out, "loss", "grad_norm")
    np.testing.assert_allclose(got, wanted, rtol=1e-4 if precision == "fp32" else 0.02)

    builder.export(str(out), out / "export", dtype=torch.float32)
    error = 1e-5 if precision == "fp32" else 5e-3
    torch.testing.assert_close(open_export(out / "export").state_dict(), merged, rtol=0, atol=error)
    base = (folder / "base" / "model.safetensors").stat().st_size
    saved = max((out / "checkpoints").iterdir()).glob("weights*")
    assert 0 < sum(file.stat().st_size for file in saved) < base / 3


@pytest.mark.parametrize(
    ("name", "backend"), grid(product(VARIANTS, ["fsdp2", "zero3"]), [("dropout", "zero3")])
)
def test_dora_with_dropout_and_a_balance_loss_are_the_same_when_sharded(started, name, backend):
    keys = ("loss", "grad_norm", "aux_loss") if name == "balance" else ("loss", "grad_norm")
    got, wanted = (_metrics(started[0] / f"{name}-{b}", *keys) for b in (backend, "ddp"))
    assert len(got) == 2
    np.testing.assert_allclose(got, wanted, rtol=1e-4)
