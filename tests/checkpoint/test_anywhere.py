"""A checkpoint means the same wherever it lies, whatever becomes of what its run started from."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.training import builder
from tests import runs
from tests.export.helpers import ROWS, config_of, export, loss_of, save, train, words
from tests.formats import store
from tests.formats.test_released import HERE

LORA = {"adapter.kind": "lora", "adapter.rank": 2}
PAUSED = {"train.steps": 2, "train.stop_after": 1, "log.every": 1}
FIRST = "checkpoints/step-00000001"


def chat_run(home, changes=None):
    save(home / "base")
    (home / "turns.jinja").write_text(store.TEMPLATE)
    (home / "chats.jsonl").write_text('{"prompt": "w20", "completion": "w30"}\n' * 20)
    data = {"data.train": home / "chats.jsonl", "data.chat_template": home / "turns.jinja"}
    return train(home, data | (changes or {})).out


def stranger():
    tokenizer = words()
    tokenizer.add_tokens(["strange"])
    return tokenizer


def carry_on(run, *overrides):
    return fsdp_trainer.train(run, ["train.stop_after=null", *overrides], resume=True)


def loss(model):
    return loss_of(fsdp_trainer.load(model)[0])


def test_a_copy_exports_and_resumes_with_nothing_but_itself(tmp_path):
    run = chat_run(tmp_path, PAUSED)
    copy = shutil.copytree(run / FIRST, tmp_path / "elsewhere/checkpoints/mine")
    stranger().save_pretrained(tmp_path / "elsewhere/tokenizer")
    recipe, before = fsdp_trainer.load_recipe(run), export(run)
    expected = carry_on(run).loss
    for folder in (run, tmp_path / "base"):
        shutil.rmtree(folder)

    after = export(copy)
    assert {p.name: p.read_bytes() for p in after.iterdir()} == {
        p.name: p.read_bytes() for p in before.iterdir()
    }
    changes = ["train.stop_after=null", f"out={tmp_path / 'again'}"]
    resumed = fsdp_trainer.train(recipe, changes, resume=copy)
    assert resumed.loss == expected
    assert fsdp_trainer.load(resumed.out)[1].chat_template == store.TEMPLATE
    assert fsdp_trainer.load_recipe(resumed.out).model.path == str(tmp_path / "base")


def test_checkpoints_on_another_disk(tmp_path):
    for name in ("big/disk", "run"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "big/disk")
    run = chat_run(tmp_path, PAUSED)
    assert fsdp_trainer.load(run)[1].chat_template == store.TEMPLATE
    assert fsdp_trainer.train(run, ["train.stop_after=null"], resume=run / FIRST).step == 2


def test_an_edited_template_is_damage_and_one_in_the_run_folder_is_not_taken(tmp_path):
    run = chat_run(tmp_path, PAUSED)
    (run / "tokenizer/chat_template.jinja").write_text("edited")
    assert fsdp_trainer.load(carry_on(run).out)[1].chat_template == store.TEMPLATE
    assert (run / "set-aside/tokenizer/chat_template.jinja").read_text() == "edited"
    (run / FIRST / "tokenizer/chat_template.jinja").write_text("edited")
    with pytest.raises(UserError, match="chat_template.jinja is damaged"):
        fsdp_trainer.load(run / FIRST)


def test_an_old_checkpoint_that_has_left_its_tokenizer_behind_is_refused(tmp_path):
    old = HERE / "v2_runs/runs/chat"
    for name in ("saved/best", "other/checkpoints/step-00000002"):
        copy = shutil.copytree(old / "checkpoints/step-00000002", tmp_path / name)
        stranger().save_pretrained(copy.parent.parent / "tokenizer")
        with pytest.raises(UserError, match="Copy /stored/runs/chat/tokenizer into the checkpoint"):
            builder.load(str(copy))
        shutil.copytree(old / "tokenizer", copy / "tokenizer")
        assert builder.load(str(copy)).tokenizer.pretrained.chat_template == store.TEMPLATE


def on(run):
    return {**LORA, **PAUSED, "model.init_from": str(run)}


def test_adapters_outlive_the_runs_that_they_were_trained_on(tmp_path):
    save(tmp_path / "base")
    first = train(tmp_path, {**PAUSED, "checkpoint.keep": 1}, "first").out
    second = train(tmp_path, on(first), "second").out
    third = train(tmp_path, on(second), "third").out
    expected = train(tmp_path, on(second) | {"train.stop_after": None}, "whole").loss
    assert fsdp_trainer.load_recipe(second).model.init_from == str(first / FIRST)
    before = loss(third)
    carry_on(first)
    assert runs.saved_steps(first) == ["step-00000002"]
    copy = shutil.copytree(third / FIRST, tmp_path / "copy")
    assert loss(copy) == before

    for folder in (first, second, tmp_path / "base"):
        shutil.rmtree(folder)
    moved = third.rename(tmp_path / "moved")
    assert loss(moved) == before
    with pytest.raises(UserError, match="model.init_from: .*second.*model.init_from=PATH"):
        loss(copy)
    command = on(second) | {"train.stop_after": None}
    assert train(tmp_path, command, "moved", resume=True).loss == expected


def _last_weight(base):
    tensors = load_file(base / "model.safetensors")
    tensors["model.embed_tokens.weight"][-1, -1] *= 1 + 1e-6
    save_file(tensors, base / "model.safetensors")


def _epsilon(base):
    (base / "config.json").write_text(json.dumps(config_of(base) | {"rms_norm_eps": 0.1}))


@pytest.mark.parametrize(("change", "said"), [(_last_weight, "weights"), (_epsilon, "norm_eps")])
def test_adapters_notice_any_change_to_their_base(tmp_path, change, said):
    save(tmp_path / "base")
    run = train(tmp_path, LORA | PAUSED).out
    change(tmp_path / "base")
    for use in (fsdp_trainer.load, carry_on):
        with pytest.raises(UserError, match=said):
            use(run)


def test_adapters_keep_their_commit_when_the_branch_moves_on(tmp_path):
    """The Hub is its cache alone, with no network."""
    repository, old, new = tmp_path / "hub/models--someone--model", "a" * 40, "b" * 40
    (repository / "refs").mkdir(parents=True)
    save(repository / "snapshots" / old)
    save(repository / "snapshots" / new, initializer_range=0.1, rms_norm_eps=0.1)
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": True}
    with patch.multiple("huggingface_hub.constants", **offline):
        (repository / "refs/main").write_text(old)
        recipe = LORA | PAUSED | {"model.path": "someone/model"}
        run = train(tmp_path, recipe).out
        expected = train(tmp_path, recipe | {"train.stop_after": None}, "whole").loss
        before = loss(run)
        (repository / "refs/main").write_text(new)
        assert loss(run) == before
        assert carry_on(run).loss == expected
        adapter = config_of(export(run, "--adapter"), "adapter_config.json")
        assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("someone/model", old)
        shutil.rmtree(repository / "snapshots" / old)
        with pytest.raises(UserError, match=f"commit {old} of someone/model"):
            loss(run)


GPT = {"model.kind": "gpt", "model.path": None}
STILL = {"optim.lr": 0.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


def test_init_from_keeps_the_function_from_kind_to_kind(tmp_path):
    """A llama folder starts a gpt, that another gpt, and that a recipe with another path."""
    rope = {"rope_type": "default", "rope_theta": 7.0}
    model = save(tmp_path / "first", rope_parameters=rope, rms_norm_eps=0.01)
    save(tmp_path / "base")
    source, expected = tmp_path / "first", loss_of(model, ROWS[:1])
    for out, kind in (("a", GPT), ("b", GPT), ("c", {})):
        result = train(tmp_path, {**kind, **STILL, "model.init_from": str(source)}, out)
        assert result.loss == pytest.approx(expected, 1e-5), out
        source = result.out
    exported, tokenizer = fsdp_trainer.load(source)
    assert loss_of(exported, ROWS[:1]) == pytest.approx(expected, 1e-5)
    assert tokenizer("w20").input_ids == [20]

    stated = {**GPT, **STILL, "model.init_from": str(tmp_path / "a")}
    plain = loss_of(save(tmp_path / "plain", rms_norm_eps=0.01), ROWS[:1])
    assert train(tmp_path, stated | {"model.rope_theta": 1e4}).loss == pytest.approx(plain, 1e-5)
    with pytest.raises(UserError, match="Set model.n_heads=4"):
        train(tmp_path, stated | {"model.n_heads": 2, "model.n_kv_heads": 1}, "heads")


@pytest.mark.parametrize("exported", [False, True])
def test_a_recipe_with_a_path_keeps_the_yarn_of_its_weights(tmp_path, exported):
    save(tmp_path / "base")
    expected = loss_of(save(tmp_path / "yarn", rope_parameters=YARN | {"rope_theta": 1e4}))
    long = train(tmp_path, {**STILL, "model.config": {"rope_scaling": YARN}}, "long").out
    recipe = {**STILL, **PAUSED, "model.init_from": str(export(long) if exported else long)}
    run = train(tmp_path, recipe).out
    shutil.rmtree(recipe["model.init_from"])
    train(tmp_path, recipe | {"train.stop_after": None}, resume=True)
    stage = train(tmp_path, {**STILL, "train.continue_from": str(run)}, "stage").out
    assert [loss(run), loss(stage)] == pytest.approx([expected] * 2, 1e-5)


def test_a_gpt_refuses_weights_whose_function_it_lacks(tmp_path):
    save(tmp_path / "base", rope_parameters=YARN | {"rope_theta": 1e4})
    with pytest.raises(UserError, match="rope_type=yarn.*model.kind=hf"):
        train(tmp_path, GPT | {"model.init_from": str(tmp_path / "base")})


def test_weights_with_no_config_take_that_of_the_path(tmp_path):
    expected = loss_of(save(tmp_path / "bare", initializer_range=0.3), ROWS[:1])
    (tmp_path / "bare/config.json").unlink()
    save(tmp_path / "base")
    result = train(tmp_path, {"model.init_from": str(tmp_path / "bare")})
    assert result.loss == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    "model",
    [
        {"model.kind": "ternary", "model.loops": 2},
        {"model.kind": "fractus", "model.state_decay": 0.5},
    ],
)
def test_init_from_keeps_the_settings_of_the_other_kinds(tmp_path, model):
    sizes = {"model.vocab_size": 64, "model.d_model": 16, "model.n_heads": 2, "model.n_layers": 1}
    common = {**GPT, **STILL, "model.kind": model["model.kind"], "train.steps": 2}
    first = train(tmp_path, common | sizes | model, "first")
    second = train(tmp_path, common | {"model.init_from": str(first.out)})
    np.testing.assert_allclose(runs.curve(second.out), runs.curve(first.out), 1e-6)
