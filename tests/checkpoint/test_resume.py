"""A checkpoint of any backend and world size carries on under any other, and exports."""

import json
import pydoc_data.topics

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fsdp_trainer.storage.checkpoint import export
from fsdp_trainer.storage.checkpoint.format import Checkpoint
from fsdp_trainer.tensors import read_whole
from fsdp_trainer.training import builder
from tests import runs
from tests.grids import chosen, grid
from tests.ranks import run_ranks

CHAINS = {
    "tokens.npy": ["train.steps=8"],
    "text.jsonl": ["train.steps=8", "data.tokenizer=bytes", "model.vocab_size=257"],
}
LAYOUTS = {name: [f"backend.name={name}"] for name in runs.BACKENDS}
LAYOUTS["zero2-offload"] = ["backend.name=zero2", "backend.offload=optimizer"]
LAYOUTS["zero3-offload"] = ["backend.name=zero3", "backend.offload=all"]
LAYOUTS["fsdp2-background"] = ["backend.name=fsdp2", "checkpoint.background=true"]
LAYOUTS["fsdp2-pure"] = ["backend.name=fsdp2", "precision=bf16_pure"]
LAYOUTS["zero1-sgd"] = ["backend.name=zero1", "optim.name=sgd"]
NOISY = ["model.dropout=0.2", "precision=bf16", "train.steps=6", "checkpoint.every=1"]
FP16 = {
    # The first leg starts from a scale that overflows, and has to come down.
    1: ["backend.name=zero2", 'backend.deepspeed={"fp16": {"initial_scale_power": 22}}'],
    3: ["backend.name=fsdp2"],
    8: ["backend.name=zero3"],
}
EXPORTS = [(name, tied, False) for name in runs.BACKENDS for tied in (True, False)]
EXPORTS.append(("fsdp2", True, True))
QUICK_EXPORTS = [(name, name not in ("ddp", "zero2"), False) for name in runs.BACKENDS]


def _leg(folder, chains, until, *overrides):
    for name in chains:
        extra, stop = CHAINS[name], f"train.stop_after={until}"
        runs.train(folder / name, folder / f"chain-{name}", *extra, *overrides, stop, resume=True)


def _first_legs(folder, chains, layouts, exports):
    data = folder / "tokens.npy"
    _leg(folder, chains, 2, "backend.name=fsdp2")
    _leg(folder, chains, 4, "backend.name=zero3", "backend.offload=all")
    for name in layouts:
        layout = LAYOUTS[name]
        runs.train(data, folder / f"whole-{name}", *NOISY, *layout)
        runs.train(data, folder / f"halves-{name}", *NOISY, *layout, "train.stop_after=3")
        runs.train(data, folder / f"halves-{name}", *NOISY, *layout, resume=True)
    for until, layout in FP16.items():
        leg = ["precision=fp16", "train.steps=8", f"train.stop_after={until}", *layout]
        runs.train(data, folder / "fp16", *leg, resume=True)
    for name, tied, compiled in exports:
        validated = [f"data.val={folder / 'val.npy'}", "eval.every=2", "train.steps=2"]
        out, tie = folder / f"export-{name}-{tied}-{compiled}", f"model.tie_embeddings={tied}"
        runs.train(data, out, *LAYOUTS[name], *validated, tie, f"compile={compiled}")


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    runs.write_tokens(folder / "tokens.npy")
    runs.write_tokens(folder / "val.npy", 10 * 16 + 1, seed=1)
    texts = [text[:90] for text in pydoc_data.topics.topics.values()]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    chains, exports = chosen(request, "data"), chosen(request, "backend", "tied", "compiled")
    run_ranks(_first_legs, 2, folder, chains, chosen(request, "layout"), exports)
    _leg(folder, chains, 6, "train.micro_batch=3")
    run_ranks(_leg, 3, folder, chains, 8, "backend.name=zero2")
    return folder


@pytest.mark.parametrize("data", grid(CHAINS, ["text.jsonl"]))
def test_fsdp2_to_zero3_to_one_process_to_zero2_on_three(folder, data):
    runs.train(folder / data, folder / f"straight-{data}", *CHAINS[data])
    chain = folder / f"chain-{data}"
    assert [record["step"] for record in runs.records(chain)] == list(range(1, 9))
    np.testing.assert_allclose(runs.curve(chain), runs.curve(folder / f"straight-{data}"), 1e-4)


@pytest.mark.parametrize("layout", grid(LAYOUTS, [*runs.BACKENDS, "zero2-offload"]))
def test_an_unchanged_layout_resumes_bit_for_bit_with_dropout_in_bf16(folder, layout):
    whole, halves = (folder / f"{kind}-{layout}" for kind in ("whole", "halves"))
    np.testing.assert_array_equal(runs.curve(halves), runs.curve(whole))
    ends = [Checkpoint.open(run / "checkpoints/step-00000006") for run in (whole, halves)]
    assert ends[0].manifest["files"] == ends[1].manifest["files"]
    assert runs.saved_steps(halves) == [f"step-0000000{step}" for step in (4, 5, 6)]


def test_the_loss_scale_moves_between_engines(folder):
    skipped = runs.records(folder / "fp16")[-1]["skipped"]
    assert 3 < skipped < 8
    state = Checkpoint.open(folder / "fp16/checkpoints/step-00000008").section("optimizer")
    assert read_whole(state, "loss_scale/scale") == 2 ** (22 - skipped)


@pytest.mark.parametrize(("backend", "tied", "compiled"), grid(EXPORTS, QUICK_EXPORTS))
def test_transformers_loads_the_export_and_gives_the_runs_loss(
    folder, backend, tied, compiled, tmp_path, monkeypatch
):
    from transformers import AutoModelForCausalLM

    if not tied:
        monkeypatch.setattr(export, "FILE_BYTES", 20_000)
    run = folder / f"export-{backend}-{tied}-{compiled}"
    builder.export(str(run), tmp_path / "out")
    model, info = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    assert type(model).__name__ == "LlamaForCausalLM"
    rows = torch.from_numpy(np.load(folder / "val.npy").astype(np.int64)).unfold(0, 17, 16)
    expected = F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
    assert runs.records(run, "eval")[-1]["val_loss"] == pytest.approx(expected.item(), 1e-5)
    for model_name in (run, run / "checkpoints/step-00000002", tmp_path / "out"):
        loaded = builder.load(str(model_name), [f"data.val={folder / 'val.npy'}"])
        assert loaded.evaluate() == (pytest.approx(expected.item(), 1e-5), 160)
