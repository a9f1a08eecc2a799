"""The command lines of the original scripts."""

from pathlib import Path

import pytest

from fsdp_trainer.cli.main import main
from fsdp_trainer.compat.aliases import ALIASES
from fsdp_trainer.config.keys import all_keys
from fsdp_trainer.config.synonyms import synonym
from tests.config.helpers import from_command, refusal

MODEL = "vocab: 512\nd: 96\nlayers: 3\nheads: 4\nseq_len: 64\nffn_mult: 8/3\n"
TRAIN = """\
mode: zbp
n_probes: 16
probe: gaussian
eps: 0.05
probe_chunk: 4
seed: 3
global_batch_tokens: 2048
tokens: 2.5e6
lr: 1e-3
wd: 0.05
betas: [0.8, 0.9]
warmup: 20
eval_every: 50
"""


def assert_holds(config, expected):
    assert {key: config.at(key) for key in expected} == expected


@pytest.fixture
def files(tmp_path):
    (tmp_path / "m.yaml").write_text(MODEL)
    (tmp_path / "t.yaml").write_text(TRAIN)
    return ["--model", tmp_path / "m.yaml", "--train", tmp_path / "t.yaml"]


def test_every_alias_has_a_key_and_is_documented():
    page = (Path(__file__).resolve().parents[2] / "docs/migrating.md").read_text("utf-8")
    for alias in ALIASES:
        assert alias.key is None or alias.key in all_keys()
        rows = [row for row in page.splitlines() if f"`{alias.name}`" in row]
        assert any(alias.key is None or f"`{alias.key}`" in row for row in rows), alias.name


def test_fineweb_defaults_follow_the_world_size(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    expected = {
        "data.train": "HuggingFaceFW/fineweb-edu",
        "data.subset": "sample-10BT",
        "data.tokenizer": "my tokenizer",
        "model.vocab_size": None,
        "train.tokens": 10**10,
        "train.global_batch": 512,
        "optim.warmup": 96,  # 200M tokens at 512 x 4096 a step
        "optim.final_lr_ratio": 0.1,
        "seed": 1337,
    }
    assert_holds(from_command("--tokenizer_path", "my tokenizer"), expected)


def test_every_fineweb_flag(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    line = """--tokenizer_path tok --out_dir o --init_from w --dataset_name a/b --dataset_config c
        --split s --text_column body --shuffle_buffer 0 --total_tokens 1_000_000 --block_size 128
        --micro_batch_size 3 --grad_accum_steps=5 --n_layer 2 --n_head 4 --n_kv_head 2 --n_embd 64
        --intermediate_size 96 --dropout 0.1 --rope_theta 5e5 --untie_embeddings --min_lr 2e-4
        --learning_rate 1e-3 --warmup_tokens 38400 --weight_decay 0.2 --beta1 0.7 --beta2 0.8
        --grad_clip 2 --precision fp16 --compile --seed 4 --num_workers 2 --log_interval 7
        --save_every_tokens 50000"""
    expected = {
        "out": "o",
        "seed": 4,
        "precision": "fp16",
        "compile": True,
        "log.every": 7,
        "data.tokenizer": "tok",
        "data.train": "a/b",
        "data.subset": "c",
        "data.split": "s",
        "data.text_column": "body",
        "data.shuffle": False,
        "data.seq_len": 128,
        "train.tokens": 10**6,
        "train.micro_batch": 3,
        "train.global_batch": 30,
        "model.n_layers": 2,
        "model.n_heads": 4,
        "model.n_kv_heads": 2,
        "model.d_model": 64,
        "model.d_ff": 96,
        "model.dropout": 0.1,
        "model.rope_theta": 5e5,
        "model.tie_embeddings": False,
        "model.init_from": "w",
        "optim.lr": 1e-3,
        "optim.final_lr_ratio": 0.2,
        "optim.warmup": 10,
        "optim.clip": 2,
        "optim.weight_decay": 0.2,
        "optim.betas": (0.7, 0.8),
        "checkpoint.every_tokens": 50000,
    }
    assert_holds(from_command(*line.split()), expected)


def test_a_named_recipe_keeps_its_values_and_overrides_win():
    config = from_command("gpt-1b", "--learning_rate", "1e-3", "seed=5", "--seed", "6")
    assert_holds(config, {"train.global_batch": 256, "optim.lr": 1e-3, "seed": 5})
    config = from_command("--warmup_tokens", "800", "train.global_batch=4", "data.seq_len=10")
    assert_holds(config, {"train.global_batch": 4, "optim.warmup": 20})


def test_bp_zbp_files(files):
    expected = {
        "model.vocab_size": 512,
        "model.d_model": 96,
        "model.n_layers": 3,
        "model.n_heads": 4,
        "model.d_ff": 256,
        "data.seq_len": 64,
        "data.train": "shards",
        "out": "o",
        "seed": 3,
        "gradient.mode": "zbp",
        "gradient.n_probes": 16,
        "gradient.probe": "gaussian",
        "gradient.eps": 0.05,
        "gradient.probe_chunk": 4,
        "eval.every": 50,
        "train.global_batch": 32,
        "train.micro_batch": 8,
        "train.tokens": 2_500_000,
        "optim.lr": 1e-3,
        "optim.weight_decay": 0.05,
        "optim.betas": (0.8, 0.9),
        "optim.warmup": 20,
        "optim.clip": 0,
        "optim.final_lr_ratio": 0,
    }
    assert_holds(from_command(*files, "--data", "shards", "--out", "o"), expected)


def test_bp_zbp_flags_and_set(files):
    line = """--steps 7 --micro_bs 2 --device cuda:0
        --set seq_len=128 ffn_mult=4 betas=[0.5,0.6] grad_clip=1 mode=bp log.every=1"""
    expected = {
        "train.steps": 7,
        "train.tokens": None,
        "train.micro_batch": 2,
        "device": "cuda",
        "train.global_batch": 16,
        "model.d_ff": 384,
        "optim.betas": (0.5, 0.6),
        "optim.clip": 1,
        "gradient.mode": "bp",
        "log.every": 1,
    }
    assert_holds(from_command(*files, *line.split()), expected)


def test_mistakes(files):
    assert "Give a RECIPE" in refusal(from_command, "--steps", "3")
    assert "--total_tokens: train.tokens" in refusal(from_command, "--total_tokens", "many")
    assert "--min_lr cannot be" in refusal(from_command, "--learning_rate", "1e-5")
    assert "--grad_accum_steps cannot be" in refusal(from_command, "--grad_accum_steps", "1.5")
    assert "CUDA_VISIBLE_DEVICES=1" in refusal(from_command, *files, "--device", "cuda:1")
    assert "t.yaml:7: global_batch_tokens" in refusal(from_command, *files, "--set", "seq_len=100")
    assert "gradient.n_probes?" in refusal(from_command, *files, "--set", "n_probs=2")
    files[1].write_text(MODEL + "layer: 2\n")
    assert "m.yaml:7: 'layer' is no key of bp_zbp's files. Did you mean layers?" in refusal(
        from_command, *files
    )


def test_a_scripts_name_for_a_key_leads_to_ours():
    for alias in ALIASES:
        if alias.key:
            assert synonym(alias.name.lstrip("-")) == alias.key


def test_the_flags_are_not_in_the_help(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    words = set(capsys.readouterr().out.split())
    assert "--resume" in words
    assert not words & {"--model", "--train", *(a.name for a in ALIASES if a.name[0] == "-")}
