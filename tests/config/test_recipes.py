"""Recipes and overrides: what they mean, and what a mistake in them is told."""

import pytest
import yaml

from fsdp_trainer.config.keys import all_keys
from fsdp_trainer.config.load import apply_overrides, dump_recipe, load_recipe, recipe_names
from fsdp_trainer.config.synonyms import OURS
from tests.config.helpers import refusal


@pytest.mark.parametrize("name", recipe_names())
def test_packaged_recipe_survives_being_saved(name, tmp_path):
    config = load_recipe(name)
    (tmp_path / "config.yaml").write_text(dump_recipe(config))
    assert load_recipe(tmp_path) == config
    assert yaml.safe_load(dump_recipe(config)) == config.model_dump(mode="json")


def test_gpt_recipes_have_their_stated_sizes():
    import torch

    from fsdp_trainer.models.gpt.model import GPT

    with torch.device("meta"):
        models = [GPT(load_recipe(name).model) for name in ("gpt-124m", "gpt-1b")]
    small, large = (sum(p.numel() for p in model.parameters()) for model in models)
    assert round(small / 1e6) == 124
    assert large == 1_017_186_304


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("optim.lr", "1e-3", 0.001),
        ("optim.lr", "3E-4", 0.0003),
        ("optim.lr", ".5", 0.5),
        ("train.tokens", "10B", 10**10),
        ("train.tokens", "1e10", 10**10),
        ("train.tokens", "2.5b", 2_500_000_000),
        ("train.tokens", "10_000", 10_000),
        ("seed", "010", 10),
        ("out", "1.10", "1.10"),
        ("out", "runs/été 2", "runs/été 2"),
        ("out", "no", "no"),
        ("out", "null", None),
        ("compile", "off", False),
        ("precision", "BF16", "bf16"),
        ("recompute", "None", "none"),
        ("optim.betas", "[0.8, 9e-1]", (0.8, 0.9)),
        ("backend.shard_size", "4", 4),
    ],
)
def test_value_means_the_same_in_a_file_and_an_override(key, text, value, tmp_path):
    path = tmp_path / "recipe.yaml"
    section, _, leaf = key.rpartition(".")
    lines = f"{section}:\n  {leaf}: {text}\n" if section else f"{leaf}: {text}\n"
    path.write_text(lines, encoding="utf-8")
    assert load_recipe(path).at(key) == value
    assert load_recipe({}, [f"{key}={text}"]).at(key) == value


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("train.lr=1", "Did you mean optim.lr?"),
        ("optin.eps=1", "Did you mean optim.eps?"),
        ("learning_rate=1", "Did you mean optim.lr?"),
        ("base_model=a/b", "Did you mean model.path?"),
        ("num_train_epochs=1", "Did you mean train.epochs?"),
        ("lora_r=8", "Did you mean adapter.rank?"),
        ("adapter.r=8", "Did you mean adapter.rank?"),
        ("training_args.save_steps=8", "Did you mean checkpoint.every?"),
        ("fsdp_config.fsdp_offload_params=true", "Did you mean backend.name?"),
        ("deepspeed=zero2.json", "Did you mean --deepspeed?"),
        ("model.n_layer=1", "Did you mean model.n_layers?"),
        ("train.global_bacth=1", "Did you mean train.global_batch?"),
        ("percision=bf16", "Did you mean precision?"),
        ("optim=sgd", "Set optim.name"),
        ("model.pretrained=false", "set model.kind to hf"),
        ("model.kind=llama", "Expected one of custom, fractus, gpt, hf"),
        ("optim.name=adam", "Expected adamw, adamw8bit"),
        ("optim.lr=-1", "optim.lr cannot be -1"),
        ("optim.lr=nan", "optim.lr cannot be"),
        ("optim.lr=1,5", "optim.lr cannot be '1,5'"),
        ("train.steps=1.5", "Expected a whole number"),
        ("train.steps=true", "train.steps cannot be true"),
        ("optim.betas=0.9", "too short"),
        ("model.d_model=100", "multiple of twice model.n_heads"),
        ("optim.lr", "Expected key=value"),
        ("version=4", "version cannot be 4"),
    ],
)
def test_mistake_is_named(override, said):
    assert said in refusal(load_recipe, {}, [override])


def test_every_key_is_found_from_a_swap_of_its_last_letters():
    for name in all_keys():
        typo = name[:-2] + name[-1] + name[-2]
        if typo != name and not name.startswith("model."):
            assert f"Did you mean {name}?" in refusal(load_recipe, {}, [f"{typo}=1"])


def test_mistake_in_a_file_has_its_line(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("seed: 1\noptim:\n  lr: 1e-3\n  warmpu: 5\n")
    assert refusal(load_recipe, path).startswith(f"{path}:4: Unknown key optim.warmpu. Did you")
    path.write_text("version: 4\nnew_key: 1\n")
    assert "Upgrade" in refusal(load_recipe, path)
    assert "Did you mean gpt-124m?" in refusal(load_recipe, "gpt124m")


def test_overrides_drop_what_they_make_stale():
    recipe = {"model": {"d_model": 96}, "train.tokens": 5, "data": {"train": "a", "val": "b"}}
    assert load_recipe(recipe, ["model.kind=gpt"]).model.d_model == 96
    assert load_recipe(recipe, ["model.path=x", "model.kind=hf"]).model.path == "x"
    assert load_recipe(recipe, ["train.steps=3"]).train.tokens is None
    assert load_recipe(recipe, ["data.train=c"]).data.val is None
    assert load_recipe(recipe, ["data.val=d", "data.train=c"]).data.val == "d"
    assert load_recipe("gpt-1b", ["data.train=mine.txt"]).data.subset is None


def test_a_tokenizer_replaces_only_a_packaged_vocabulary():
    assert load_recipe("gpt-1b", ["data.tokenizer=bytes"]).model.vocab_size is None
    saved = load_recipe({"model.vocab_size": 320})
    assert apply_overrides(saved, ["data.tokenizer=bytes"]).model.vocab_size == 320


@pytest.mark.parametrize(("name", "rate"), [("demo", 4e-3), ("gpt-124m-fast", 6e-4)])
def test_another_optimizer_does_not_get_what_a_packaged_recipe_tuned_for_muon(name, rate):
    config, usual = load_recipe(name, ["optim.name=adamw"]), load_recipe({}).optim
    assert config.optim.lr == pytest.approx(rate, 0.1) and config.optim.warmup
    assert (config.optim.betas, config.model.zero_init) == (usual.betas, False)
    assert load_recipe(name, ["optim.lr=1e-4", "optim.name=sgd"]).optim.lr == 1e-4
    assert load_recipe(name, ["optim.name=muon"]) == load_recipe(name)
    assert load_recipe(load_recipe(name), ["optim.name=adamw"]).optim.lr == 0.03


def test_override_reaches_into_a_mapping():
    recipe = {"model": {"path": "one", "config": {"hidden_size": 64, "rms_norm_eps": 1}}}
    config = load_recipe(recipe, ["model.config.rms_norm_eps=1e-6"])
    assert (config.model.kind, config.model.config) == (
        "hf",
        {"hidden_size": 64, "rms_norm_eps": 1e-6},
    )


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("full_shard", ("fsdp2", "none", True, None)),
        ("full_shard offload auto_wrap", ("fsdp2", "all", True, None)),
        ("shard_grad_op", ("fsdp2", "none", False, None)),
        ("hybrid_shard", ("fsdp2", "none", True, "node")),
        ("HYBRID_SHARD_ZERO2,offload", ("fsdp2", "all", False, "node")),
        ("no_shard auto_wrap", ("ddp", "none", True, None)),
    ],
)
def test_fsdp_words(words, expected):
    backend = load_recipe(
        {"backend": {"name": "zero2", "offload": "optimizer"}}, fsdp=words
    ).backend
    assert (backend.name, backend.offload, backend.reshard, backend.shard_size) == expected


def test_fsdp_mistakes():
    assert "Did you mean full_shard?" in refusal(load_recipe, {}, fsdp="fullshard")
    assert "contradict" in refusal(load_recipe, {}, fsdp="full_shard no_shard")
    assert "cannot offload" in refusal(load_recipe, {}, fsdp="no_shard offload")
    assert "backend.name" in refusal(load_recipe, {}, ["backend.name=zero3"], fsdp="full_shard")
    assert "Keep one" in refusal(load_recipe, {}, fsdp="full_shard", deepspeed="any.json")


@pytest.mark.parametrize(
    ("old", "new", "offload"),
    [("zero3", "fsdp2", "all"), ("zero3", "ddp", "none"), ("fsdp2", "zero2", "none")],
)
def test_saved_run_moves_to_another_backend(old, new, offload):
    saved = load_recipe({"backend": {"name": old, "offload": "all", "reshard": old != "fsdp2"}})
    backend = apply_overrides(saved, [f"backend.name={new}"]).backend
    assert (backend.name, backend.offload, backend.reshard) == (new, offload, True)


SECRET = "hf_" + "x" * 34


@pytest.mark.parametrize(
    "override",
    [
        f"model.config.token={SECRET}",
        f"model.config={{hub_token: {SECRET}}}",
        f"data.train=https://user:{SECRET}@example.invalid/a.txt",
        f"data.train=https://example.invalid/a.txt?token={SECRET}",
        f"log.wandb={SECRET}",
        f"hf_token={SECRET}",
        f"optim.lr={SECRET}",
        SECRET,
    ],
)
def test_credential_is_refused_and_not_repeated(override):
    assert SECRET not in refusal(load_recipe, {"model.kind": "hf"}, [override])


def test_credential_put_in_by_code_is_not_saved():
    config = load_recipe({"model": {"kind": "hf", "config": {"eos_token": "</s>"}}})
    saved = dump_recipe(config.changed({"data.train": f"https://{SECRET}@example.invalid/a"}))
    assert SECRET not in saved
    assert "</s>" in saved


@pytest.mark.parametrize("setting", ["model.kind=hf model.path", "model.init_from"])
def test_a_models_own_tokenizer_replaces_a_packaged_one(tmp_path, setting):
    overrides = f"{setting}={tmp_path}".split()
    assert load_recipe("demo", overrides).data.tokenizer == "bytes"
    (tmp_path / "tokenizer_config.json").touch()
    assert load_recipe("demo", overrides).data.tokenizer is None
    assert load_recipe("demo", [*overrides, "data.tokenizer=bytes"]).data.tokenizer == "bytes"


def test_each_key_of_another_trainers_file_is_answered_at_once(tmp_path):
    (path := tmp_path / "theirs.yaml").write_text(
        "base_model: a/b\nadapter: qlora\ndatasets:\n  - path: x.jsonl\nsequence_len: 512\n"
    )
    lines = refusal(load_recipe, path).splitlines()
    wanted = ("model.path", "adapter.kind", "data.train", "data.seq_len")
    assert all(key in line for key, line in zip(wanted, lines, strict=True))
    assert all(ours in all_keys() or "--" in ours for ours in OURS.values())


@pytest.mark.parametrize("recipe", [{}, "qwen3-8b-qlora", "qwen3-1.7b-dora"])
def test_an_adapters_scale_is_two_unless_alpha_is_set(recipe):
    config = load_recipe(recipe, ["adapter.rank=4"])
    assert config.adapter.alpha == 8
    assert config.changed({"adapter.rank": 5}).adapter.alpha == 10
    assert load_recipe(config, ["adapter.alpha=128"]).adapter.alpha == 128


@pytest.mark.parametrize(("text", "ids"), [("auto", "auto"), ("[]", ()), ("7,3", (7, 3))])
def test_an_adapters_tokens_are_read_from_the_command_line(text, ids):
    assert load_recipe({}, [f"adapter.tokens={text}"]).adapter.tokens == ids
