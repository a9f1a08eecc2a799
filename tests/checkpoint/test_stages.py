"""train.continue_from, against a plain loop whose optimizer goes on into the second stage."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.check.reference import make_model
from fsdp_trainer.models.gpt.model import GPT
from fsdp_trainer.planner.predicting import with_model
from tests import runs

FIRST = {"rows": 4, "length": 8, "steps": 3, "lr": 1e-2}
SECOND = {"rows": 3, "length": 16, "steps": 3, "lr": 4e-3}


def stage(folder, name, shape, **changes):
    return {
        "out": folder / name,
        "precision": "fp32",
        "data": {"train": folder / f"{name}.npy", "seq_len": shape["length"], "shuffle": False},
        "train": {"steps": shape["steps"], "global_batch": shape["rows"], "micro_batch": 2},
        "optim": {"lr": shape["lr"], "schedule": "constant", "clip": 0},
        "eval.every": 0,
        "log.every": 1,
        **changes,
    }


def second(folder):
    return stage(folder, "second", SECOND, **{"train.continue_from": folder / "first"})


@pytest.fixture
def folder(tmp_path):
    make_model("llama").save_pretrained(tmp_path / "base")
    for seed, name in enumerate(("first", "second")):
        runs.write_tokens(tmp_path / f"{name}.npy", seed=seed)
    return tmp_path


def train_first(folder, *overrides):
    fsdp_trainer.train(stage(folder, "first", FIRST), [f"model.path={folder / 'base'}", *overrides])


def plain_second_stage(folder):
    model = make_model("llama")
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    for name, shape in (("first", FIRST), ("second", SECOND)):
        ids, curve = torch.from_numpy(np.load(folder / f"{name}.npy").astype(np.int64)), []
        windows = ids.unfold(0, shape["length"] + 1, shape["length"])
        optimizer.param_groups[0]["lr"] = shape["lr"]
        for rows in windows.split(shape["rows"])[: shape["steps"]]:
            logits = model(rows[:, :-1]).logits
            loss = F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
            loss.backward()
            norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
            curve.append((loss.item(), norm.item()))
            optimizer.step()
            optimizer.zero_grad()
    return curve


def test_a_stage_takes_the_weights_and_moments_and_can_be_resumed(folder):
    train_first(folder)
    fsdp_trainer.train(second(folder), ["train.stop_after=1"])
    (folder / "first").rename(folder / "gone")
    fsdp_trainer.train(second(folder), resume=True)
    np.testing.assert_allclose(runs.curve(folder / "second"), plain_second_stage(folder), 1e-4)


def test_a_stage_keeps_the_adapters_and_the_optimizer_that_it_does_not_name(folder):
    train_first(folder, "adapter.kind=lora", "adapter.rank=2", "optim.name=sgd")
    fsdp_trainer.train(second(folder), ["train.stop_after=1"])
    fsdp_trainer.train(second(folder), resume=True)
    config = fsdp_trainer.load_recipe(folder / "second")
    assert (config.adapter.kind, config.adapter.rank, config.optim.name) == ("lora", 2, "sgd")
    merged = {"model.init_from": folder / "first", "model.kind": "hf", "out": folder / "merged"}
    fsdp_trainer.train(stage(folder, "second", SECOND), merged)
    first_losses = [runs.curve(folder / name)[0, 0] for name in ("second", "merged")]
    assert first_losses[0] == pytest.approx(first_losses[1], 1e-5)


def test_a_plan_is_for_the_model_that_a_stage_continues(folder):
    train_first(folder, "optim.name=sgd")
    planned = with_model(fsdp_trainer.load_recipe(second(folder)))
    assert (planned.model.path, planned.optim.name) == (str(folder / "base"), "sgd")
    fsdp_trainer.train(second(folder), ["train.stop_after=1"])
    (folder / "first").rename(folder / "gone")
    assert with_model(fsdp_trainer.load_recipe(folder / "second")).model == planned.model


def test_a_stage_that_the_state_does_not_fit_is_refused(folder):
    train_first(folder)
    for override, said in [
        ("optim.name=sgd", "trained with optim.name=adamw"),
        ("model.d_model=48", "trained with model.kind=hf"),
        ("train.continue_from=absent", "train.continue_from: there is no run"),
    ]:
        with pytest.raises(UserError, match=said):
            fsdp_trainer.train(second(folder), [override])
        assert not (folder / "second").exists()
    file = folder / "base/config.json"
    file.write_text(file.read_text().replace('"silu"', '"gelu"'))
    with pytest.raises(UserError, match=r"model has changed \(model.config.hidden_act"):
        fsdp_trainer.train(second(folder))


def rows_read(data, out, *overrides, **options):
    """The inputs of each step, as the model got them."""
    seen, forward = [], GPT.forward

    def spy(model, batch, carry=None):
        if model.training:
            seen.extend(batch.inputs.tolist())
        return forward(model, batch, carry)

    with patch.object(GPT, "forward", spy):
        runs.train(data, out, "data.tokenizer=bytes", *overrides, **options)
    return seen


@pytest.mark.parametrize("name", ["ids.npy", "text.jsonl"])
def test_a_stage_on_the_same_data_reads_on_and_wraps_at_its_end(tmp_path, name):
    """The text fills six steps, so the second stage goes into another epoch."""
    runs.write_tokens(tmp_path / "ids.npy")
    (tmp_path / "text.jsonl").write_text("".join(f'{{"text": "Text {n}"}}\n' for n in range(64)))
    data, stage = tmp_path / name, f"train.continue_from={tmp_path / 'first'}"
    whole = rows_read(data, tmp_path / "whole", "train.steps=8", "data.repeat=true")
    read = rows_read(data, tmp_path / "first")
    read += rows_read(data, tmp_path / "second", stage, "train.stop_after=1")
    read += rows_read(data, tmp_path / "second", stage, resume=True)
    assert read == whole and len(read) == 40


def test_a_stage_that_may_not_repeat_is_refused_if_too_little_is_left(tmp_path):
    data = runs.write_tokens(tmp_path / "ids.npy", 500)
    stage = f"train.continue_from={runs.train(data, tmp_path / 'first').out}"
    with pytest.raises(UserError, match="data.repeat"):
        runs.train(data, tmp_path / "second", stage, "data.repeat=false")
    assert not (tmp_path / "second").exists()


def test_a_stage_reads_on_in_a_source_that_is_now_mixed_and_in_longer_rows(tmp_path):
    for name, first in (("old", 0), ("new", 1000)):
        np.save(tmp_path / f"{name}.npy", np.arange(first, first + 1000, dtype=np.uint16))
    common = ("data.shuffle=false", "model.vocab_size=2000")
    rows_read(tmp_path / "old.npy", tmp_path / "first", *common)
    mix = [f"data.mix.{name}.path={tmp_path / name}.npy" for name in ("old", "new")]
    stage = (f"train.continue_from={tmp_path / 'first'}", "data.seq_len=32", "train.steps=1")
    read = rows_read(tmp_path / "old.npy", tmp_path / "second", *common, *mix, *stage)
    assert sorted(row[0] for row in read) == [320, 352, 1000, 1032, 1064]
