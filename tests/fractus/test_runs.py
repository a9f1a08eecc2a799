"""Fractus in the real loop, on two ranks and from the command line, against the direct form."""

import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import fsdp_trainer
from fsdp_trainer.check import fractus_direct as direct
from fsdp_trainer.cli.main import main
from tests.fractus.common import SMALL, build, disturb, english, small
from tests.grids import chosen, grid
from tests.ranks import run_ranks

STEPS, ROWS, LENGTH, LR = 4, 5, 8, 0.05
SHAPE = SMALL | {"n_experts": 7, "state_decay": 0.9}
BACKENDS = ("ddp", "fsdp2", "zero1", "zero2", "zero3")
STOP = {"train.stop_after": 3}
DISJOINT = {"train.global_batch": 2, "train.micro_batch": 1}
CASES = {
    **{f"{b} mixed": ("mixed", {"backend.name": b}) for b in BACKENDS},
    **{
        f"{b} disjoint": ("disjoint", DISJOINT | {"backend.name": b, "recompute": "full"})
        for b in BACKENDS
    },
    "fsdp2 offload": (
        "mixed",
        {"backend.name": "fsdp2", "backend.offload": "all", "recompute": "selective"},
    ),
    "zero3 offload": (
        "mixed",
        {"backend.name": "zero3", "backend.offload": "all", "recompute": "full"},
    ),
    **{
        f"{b} bf16": ("mixed", {"backend.name": b, "precision": "bf16"})
        for b in ("ddp", "fsdp2", "zero3")
    },
}
QUICK = [*(f"{b} disjoint" for b in BACKENDS), "fsdp2 mixed"]


def recipe(folder, data, out):
    return {
        "out": str(folder / out),
        "device": "cpu",
        "precision": "fp32",
        "model": {"kind": "fractus", "init_from": str(folder / f"{data}.safetensors"), **SHAPE},
        "data": {"train": str(folder / f"{data}.npy"), "seq_len": LENGTH},
        "train": {"steps": STEPS, "global_batch": ROWS, "micro_batch": 2},
        "optim": {"name": "sgd", "lr": LR, "schedule": "constant"},
        "eval": {"every": 0},
        "log": {"every": 1},
    }


def records(out):
    lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == "train"]


def numbers(out):
    return np.array([[r["loss"], r["aux_loss"], r["grad_norm"]] for r in records(out)])


def lane_batches(path, rows):
    tokens = torch.from_numpy(np.load(path)).long()
    lanes = tokens[: len(tokens) // rows * rows].view(rows, -1)
    return [(w[:, :-1], w[:, 1:]) for w in lanes.unfold(1, LENGTH + 1, LENGTH).unbind(1)]


def expected(folder, data):
    weights = {k: v.requires_grad_() for k, v in load_file(folder / f"{data}.safetensors").items()}
    batches = lane_batches(folder / f"{data}.npy", 2 if data == "disjoint" else ROWS)
    optimizer = torch.optim.SGD(weights.values(), LR, momentum=0.9)
    return np.array(list(islice(direct.train(weights, small(**SHAPE), batches, optimizer), STEPS)))


@torch.no_grad()
def route_by_sign(model):
    """Tokens below 48 get angles near 0.5, and the others near 3.5, in every block."""
    direction = torch.tensor([1.0, -1.0]).repeat(16)
    model.observe.weight[:48] += direction
    model.observe.weight[48:] -= direction
    for block in model.layers:
        block.norm_kur.reset_parameters()
        block.norm_kur.bias.fill_(1.0)
        centres = 2.0 - torch.arange(8) * torch.pi / 4
        block.kuramoto.projection.copy_((centres - 1.5 * direction[:, None]) / 32)
        block.attn.w_out.mul_(0.1)
        block.moe.U2.mul_(0.1)
    return model


def train_all(folder, names):
    for name in names:
        data, changes = CASES[name]
        fsdp_trainer.train(recipe(folder, data, name), changes)
    fsdp_trainer.train(
        recipe(folder, "mixed", "moved"), {"backend.name": "zero2"} | STOP, resume=True
    )
    fsdp_trainer.train(recipe(folder, "mixed", "half"), {"backend.name": "fsdp2"} | STOP)


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fractus")
    text = english()[:400]
    np.save(folder / "mixed.npy", text.int().numpy())
    np.save(folder / "disjoint.npy", torch.cat((text % 48, 48 + text % 48)).int().numpy())
    models = {
        "mixed": disturb(build(small(**SHAPE))),
        "disjoint": route_by_sign(disturb(build(small(**SHAPE)))),
    }
    for name, model in models.items():
        weights = {key: value.detach() for key, value in model.named_parameters()}
        save_file(weights, folder / f"{name}.safetensors")
    fsdp_trainer.train(recipe(folder, "mixed", "moved"), {"train.stop_after": 1})
    run_ranks(train_all, 2, folder, chosen(request, "case"))
    return folder


@pytest.mark.parametrize("case", grid(CASES, QUICK))
def test_two_ranks_match_the_direct_form(folder, case):
    """Five rows make micro-batches of 2 and 1 on one rank, and of 2 and none on the other."""
    data, changes = CASES[case]
    ours, theirs = numbers(folder / case), expected(folder, data)
    if "precision" in changes:
        # Rounding sends a few of the 40 tokens to other experts, and the gradient feels each.
        np.testing.assert_allclose(ours[:, 0], theirs[:, 0], rtol=0.02)
    else:
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)


@pytest.mark.parametrize("case", [f"{backend} disjoint" for backend in BACKENDS])
def test_the_ranks_did_use_disjoint_experts(folder, case):
    model = route_by_sign(disturb(build(small(**SHAPE))))
    inputs, _ = lane_batches(folder / "disjoint.npy", 2)[0]
    counts = [model.features(row[None])[1].stats["expert_counts"] for row in inputs]
    assert not (counts[0] * counts[1]).any()
    assert records(folder / case)[0]["expert_histogram"] == sum(counts).sum(0).tolist()


@pytest.mark.parametrize("run", ["moved", "half"])
def test_carries_follow_their_lanes_to_another_world_size(folder, run):
    fsdp_trainer.train(recipe(folder, "mixed", run), resume=True)
    np.testing.assert_allclose(numbers(folder / run), expected(folder, "mixed"), rtol=1e-4)


def command(capsys, *words):
    capsys.readouterr()
    assert main([str(word) for word in words]) == 0
    return capsys.readouterr().out.splitlines()[-1]


def evaluate(capsys, model, *settings):
    return json.loads(command(capsys, "eval", model, *settings, "--json"))["loss"]


def test_the_original_checkpoint_evaluates_as_the_original_did(shared, tmp_path, capsys):
    known = load_file(shared / "fractus/expected.safetensors")
    tokens, legacy = known["tokens"], shared / "fractus/legacy_checkpoint.pt"
    np.save(tmp_path / "val.npy", tokens.flatten().int().numpy())
    logits = torch.cat((known["chunk0.logits"], known["chunk1.logits"]), 1)
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item()
    np.save(tmp_path / "row.npy", tokens[0].int().numpy())
    row = F.cross_entropy(logits[0], tokens[0, 1:]).item()
    data = [f"data.val={tmp_path}/row.npy", "data.seq_len=12", "train.global_batch=1"]
    assert evaluate(capsys, legacy, *data) == pytest.approx(row, abs=1e-4)
    # Less than one row: neither cut into scraps, nor routed by padding.
    np.save(tmp_path / "short.npy", tokens[0, :13].int().numpy())
    short = F.cross_entropy(logits[0, :12], tokens[0, 1:13]).item()
    assert evaluate(capsys, legacy, f"data.val={tmp_path}/short.npy") == pytest.approx(short, 1e-4)
    command(capsys, "export", legacy, "--out", tmp_path / "export")
    assert evaluate(capsys, tmp_path / "export", *data) == pytest.approx(row, abs=1e-4)

    settings = {"out": str(tmp_path / "run"), "model.init_from": str(legacy), "precision": "fp32"}
    settings |= {"data.train": f"{tmp_path}/val.npy", "data.seq_len": 12, "eval.every": 0}
    settings |= {"train.global_batch": 3, "train.steps": 2, "optim.lr": 0, "log.every": 1}
    settings |= {"data.holdout": 0}
    fsdp_trainer.train("fractus-tiny", settings | {"model.router": "chunk", "model.state_decay": 1})
    assert numbers(tmp_path / "run")[:, 0].mean() == pytest.approx(loss, abs=1e-4)


def test_the_original_checkpoint_samples(shared, capsys):
    words = ["sample", shared / "fractus/legacy_checkpoint.pt", "data.tokenizer=bytes"]
    text = command(capsys, *words, "data.seq_len=4", "--prompt", "ABCDEF", "--tokens", 8)
    assert text and text != "ABCDEF"


def test_a_grown_run_stands_alone(shared, tmp_path, capsys):
    """Its config, checkpoint and export all rebuild the model once the source has gone."""
    legacy = shutil.copy(shared / "fractus/legacy_checkpoint.pt", tmp_path)
    np.save(tmp_path / "text.npy", english()[:2000].int().numpy())
    np.save(tmp_path / "val.npy", english()[2000:4000].int().numpy())
    data, out = f"data.val={tmp_path}/val.npy", tmp_path / "run"
    settings = [f"out={out}", f"model.init_from={legacy}", "precision=fp32", "train.steps=3"]
    settings += [f"data.train={tmp_path}/text.npy", data, "data.seq_len=32", "model.d_model=80"]
    settings += ["model.n_heads=4", "model.n_layers=3", "model.n_experts=20"]
    fsdp_trainer.train("fractus-tiny", [*settings, "train.stop_after=2"])
    Path(legacy).unlink()
    loss = fsdp_trainer.train(out, ["train.stop_after=null"], resume=True).val_loss
    command(capsys, "export", out, "--out", tmp_path / "export")
    assert evaluate(capsys, out) == pytest.approx(loss, rel=1e-6)
    assert evaluate(capsys, tmp_path / "export", data) == pytest.approx(loss, rel=1e-6)
