"""DPO's reference, its validation, and the faults that other trainers have had."""

import copy
import json
import math
import shutil

import numpy as np
import pytest
import torch

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.bench import runners
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.cli.main import main
from fsdp_trainer.contracts import Batch
from fsdp_trainer.models import plain_model
from fsdp_trainer.objectives import DPO
from fsdp_trainer.training import builder
from tests import runs
from tests.adapters.test_peft_folders import with_adapters
from tests.objectives import textbook
from tests.objectives.textbook import PREFERENCES, ROWS, assert_follows, curve, save_model
from tests.packed.common import CHECKPOINTS, dequantised

LORA = ("adapter.kind=lora", "adapter.rank=4")


def train(given, out, *overrides, **options):
    return textbook.train(given.home, "dpo", out, *overrides, **options)


def assert_rewards_are_against(reference, out, pairs):
    """Step 2's rewards are those of the weights after step 1, which `out` has kept."""
    policy, _ = fsdp_trainer.load(out / "checkpoints/step-00000001", dtype=torch.float32)
    with torch.no_grad():
        loss, metrics = textbook.preferences(policy, reference, pairs[ROWS : 2 * ROWS])
    first, second = curve(out, [key for key in PREFERENCES if key != "grad_norm"])[:2]
    assert first[0] == pytest.approx(math.log(2), abs=1e-6) and abs(second[1]) > 1e-3
    np.testing.assert_allclose(second, [loss, *metrics], rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_the_reference_of_a_run_from_an_adapter_has_that_adapter(given, tmp_path, kind):
    adapter, chat = (f"adapter.kind={kind}", "adapter.rank=4"), tmp_path / "chat"
    text = ("objective.kind=lm", f"data.train={given.home}/tokens.npy", "optim.lr=1")
    train(given, chat, *adapter, *text)
    stage = (*adapter, f"train.continue_from={chat}", "checkpoint.every=1", "checkpoint.keep=0")
    train(given, tmp_path / "dpo", *stage, "train.stop_after=1")
    train(given, tmp_path / "dpo", *stage, resume=True)
    assert_rewards_are_against(fsdp_trainer.load(chat)[0], tmp_path / "dpo", given.pairs)


def test_new_adapters_train_and_have_no_dropout(given, tmp_path, caplog):
    train(given, tmp_path, *LORA, "adapter.dropout=0.5", "checkpoint.every=1", "checkpoint.keep=0")
    assert_rewards_are_against(given.student, tmp_path, given.pairs)
    assert "adapter.dropout: no effect" in caplog.text


def test_a_quantised_base_is_its_own_reference(given, tmp_path):
    train(given, tmp_path, *LORA, "adapter.base=nf4")
    losses = curve(tmp_path, ["loss"])[:, 0]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6) and losses[-1] < losses[0] - 1e-3


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "gpt2", "resid_pdrop": 0.3, "max_position_embeddings": 32},
        {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 8, "router_aux_loss_coef": 0.5},
        {"kind": "mamba"},
    ],
    ids=["dropout and few positions", "experts", "cannot pack"],
)
def test_other_architectures_follow_the_textbook(given, tmp_path, model):
    student = save_model(tmp_path / "model", **model)
    train(given, tmp_path / "run", f"model.path={tmp_path / 'model'}", "train.steps=2")
    assert_follows(curve(tmp_path / "run", PREFERENCES), textbook.dpo(student, given.pairs, 2))


def test_only_real_tokens_are_computed_and_counted(given, tmp_path):
    seen = []

    class Watched(DPO):
        def loss(self, logits, examples):
            seen.append(tuple(examples.batch.inputs.shape))
            return super().loss(logits, examples)

    train(given, tmp_path, "train.steps=1", objective=Watched())
    sizes = [2 * len(p["prompt"]) + len(p["chosen"] + p["rejected"]) for p in given.pairs[:ROWS]]
    assert seen[:3] == [(1, sum(sizes[at : at + 2])) for at in (0, 2, 4)]
    assert runs.records(tmp_path)[0]["tokens"] == sum(sizes)


def test_eval_does_not_pass_the_usual_loss_for_a_subclass_s(given, tmp_path, capsys):
    class Hinge(DPO):
        def pair_losses(self, margins):
            return (1 - margins).relu()

    train(given, tmp_path, "train.steps=1", objective=Hinge())
    textbook.write_pairs(tmp_path / "other.jsonl", 2, seed=1)
    assert main(["eval", str(tmp_path), f"data.val={tmp_path}/other.jsonl"]) == 2
    assert "Hinge, which `eval` does not have" in capsys.readouterr().err


def test_a_checkpoint_holds_the_scores_and_new_pairs_need_the_first_weights(given, tmp_path):
    start, out = shutil.copytree(given.home / "student", tmp_path / "start"), tmp_path / "run"
    first = (f"model.init_from={start}",)
    train(given, out, *first, "train.steps=3", "train.stop_after=1")
    save_model(start, seed=5, tie_word_embeddings=True)
    train(given, out, *first, "train.steps=3", resume=True)
    with pytest.raises(UserError, match="needs the weights that it started from"):
        train(given, out, *first, resume=True)
    save_model(start, tie_word_embeddings=True)
    train(given, out, *first, resume=True)
    assert_follows(curve(out, PREFERENCES), textbook.dpo(given.student, given.pairs))


def test_scoring_that_was_cut_short_goes_on(given, tmp_path, monkeypatch):
    monkeypatch.setattr("fsdp_trainer.training.builder.reference._REPORT_SECONDS", 0)
    passes = []

    class Cut(DPO):
        def scores(self, logits, examples):
            passes.append(torch.is_grad_enabled())
            if len(passes) == 3:
                raise TimeoutError
            return super().scores(logits, examples)

    whole = f"train.micro_batch={ROWS}"
    with pytest.raises(TimeoutError):
        train(given, tmp_path, whole, objective=Cut())
    train(given, tmp_path, whole, objective=Cut(), resume=True)
    assert passes[3:].index(True) == 2
    assert_follows(curve(tmp_path, PREFERENCES), textbook.dpo(given.student, given.pairs))


def test_a_rollback_scores_the_pairs_that_it_moves_on_to(given, tmp_path):
    pairs, ruined = textbook.write_pairs(tmp_path / "pairs.jsonl", 12 * ROWS), []

    class Ruined(DPO):
        def loss(self, logits, examples):
            loss, metrics = super().loss(logits, examples)
            return loss * (math.nan if ruined == [True] else 1), metrics

    def steer(record):
        if record.kind == "rollback" or (record.step == 3 and not ruined):
            ruined.append(True)

    settings = (f"data.train={tmp_path}/pairs.jsonl", "train.rollbacks=1", "train.max_skipped=1")
    out = train(given, tmp_path / "run", *settings, objective=Ruined(), callbacks=[steer]).out
    (rollback,) = runs.records(out, "rollback")
    at, skipped = (rollback["skip_at"] - 1) * ROWS, rollback["batches"] * ROWS
    expected = textbook.dpo(given.student, pairs[:at] + pairs[at + skipped :])
    assert_follows(curve(out, PREFERENCES), expected)


def test_validation_and_eval_give_the_textbook_s_metrics(given, tmp_path, capsys):
    pairs, out = textbook.write_pairs(tmp_path / "other.jsonl", 7, seed=1), tmp_path / "run"
    result = train(given, out, f"data.val={tmp_path}/other.jsonl", "eval.every=100")
    with torch.no_grad():
        loss, metrics = textbook.preferences(fsdp_trainer.load(out)[0], given.student, pairs)
    keys, (record,) = [key for key in PREFERENCES if key != "grad_norm"], runs.records(out, "eval")
    np.testing.assert_allclose([record[f"val_{key}"] for key in keys], [loss, *metrics], 1e-4)
    assert result.val_loss == record["val_loss"]
    assert f"accuracy {record['val_accuracy']:.4f}" in capsys.readouterr().out

    main(["eval", str(out), "--json"])
    printed = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert printed == pytest.approx({"pairs": 7} | {key: record[f"val_{key}"] for key in keys})


@pytest.mark.parametrize("start", ["all weights", "nf4", "peft folder", "quantised checkpoint"])
def test_eval_and_a_longer_run_score_new_pairs_with_the_first_weights(
    given, tmp_path, monkeypatch, start
):
    monkeypatch.setattr("fsdp_trainer.costs.LARGE", 0)  # So frozen weights stay in files.
    monkeypatch.setenv("FSDP_TRAINER_CACHE", str(tmp_path / "cache"))
    reference, settings, out = given.student, (), tmp_path / "run"
    if start == "nf4":
        settings, idle = (
            (*LORA, "adapter.base=nf4", "optim.lr=2"),
            ("train.steps=1", "optim.lr=1e-12"),
        )
        reference, _ = fsdp_trainer.load(train(given, tmp_path / "idle", *settings, *idle).out)
    elif start == "peft folder":
        reference = with_adapters(copy.deepcopy(reference), target_modules=["q_proj", "up_proj"])
        reference.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        settings = (f"model.init_from={tmp_path}/adapter", "optim.lr=2")
    elif start == "quantised checkpoint":
        reference = dequantised("mxfp4")
        settings = (*LORA, f"model.path={CHECKPOINTS}/mxfp4", "data.tokenizer=bytes")
    settings += ("checkpoint.keep=0", f"data.train={tmp_path}/pairs.jsonl")
    pairs = textbook.write_pairs(tmp_path / "pairs.jsonl", digits=True)
    train(given, out, *settings, "train.steps=1")
    train(given, out, *settings, "train.steps=2", resume=True)
    assert_rewards_are_against(reference, out, pairs)

    pairs = textbook.write_pairs(tmp_path / "other.jsonl", 7, seed=1, digits=True)
    got, count = builder.load(str(out), [f"data.val={tmp_path}/other.jsonl"]).losses()
    policy, _ = fsdp_trainer.load(out, dtype=torch.float32)
    with torch.no_grad():
        loss, metrics = textbook.preferences(policy, reference, pairs)
    assert count == 7
    np.testing.assert_allclose(list(got.values()), [loss, *metrics], rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["gradient.mode=mezo"], "backpropagation"),
        (["gradient.mode=zbp"], "backpropagation"),
        (["backend.context_parallel=2"], "whole sequences"),
        (["precision=fp8"], "rounding"),
        (["train.length_growth=true"], "cannot cut its pairs"),
        (["train.tokens=1000"], "train.steps"),
        (["model.kind=fractus", "data.tokenizer=bytes"], "carries state"),
    ],
)
def test_what_it_cannot_work_with_is_refused(given, tmp_path, settings, cause):
    with pytest.raises(UserError, match=f"objective.kind=dpo.*{cause}"):
        train(given, tmp_path, *settings)


def test_a_model_that_would_rescale_itself_in_eval_mode_is_saved_as_it_was(given, tmp_path):
    sizes = {"attention_hidden_size": 16, "rescale_every": 1}
    student = save_model(tmp_path / "model", kind="rwkv", **sizes)
    settings = f"model.path={tmp_path}/model", "train.steps=1", "optim.lr=1e-12"
    saved, _ = fsdp_trainer.load(train(given, tmp_path / "run", *settings).out)
    torch.testing.assert_close(saved.state_dict(), student.state_dict())


def test_extra_heads_get_a_gradient_of_zero_which_ranks_can_exchange(given):
    sizes = {"d_model": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 32, "mtp_heads": 1}
    config = fsdp_trainer.load_recipe({"model": {"kind": "ternary", **sizes}})
    model = plain_model(config).to_empty(device="cpu").train(DPO.regularised)
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    ids = torch.arange(8)[None]
    model(Batch(ids, ids + 1)).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert not any(weight.grad.any() for weight in model.mtp_heads.parameters())


def test_weights_that_are_still_the_reference_s_have_not_diverged(given, tmp_path):
    class Rounded(DPO):
        """Stands for a compiled pass in 16 bits, which rounds otherwise when it trains."""

        def pair_losses(self, margins):
            return super().pair_losses(margins + 0.1 * torch.is_grad_enabled())

    assert train(given, tmp_path, "train.steps=1", "optim.lr=1e-12", objective=Rounded()).step == 1


def test_bench_s_references_do_not_pass_for_another_objective(given):
    config = fsdp_trainer.load_recipe(textbook.recipe(given.home, "dpo"))
    with pytest.raises(UserError, match="does not implement objective.kind=dpo"):
        runners.check(Case(recipe="smollm2-dpo", runner="hf"), config)
