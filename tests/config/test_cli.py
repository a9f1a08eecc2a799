"""The entry point, `keys`, and the page that it generates."""

import argparse
import logging
import subprocess
import sys
from pathlib import Path

import pytest

from fsdp_trainer.cli.main import COMMANDS, main, parse_arguments
from fsdp_trainer.cli.options import add_recipe_arguments, overrides_from
from fsdp_trainer.config.keys import keys_of
from fsdp_trainer.registry import MODELS

ROOT = Path(__file__).resolve().parents[2]


def test_help_loads_nothing_heavy():
    # What makes --help instant, checked without a clock.
    code = """
import contextlib, sys
from fsdp_trainer.cli.main import COMMANDS, main
main(["--help"])
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
    heavy = {"torch", "numpy", "transformers", "datasets", "deepspeed", "wandb"} & set(sys.modules)
    assert not heavy, (name, heavy)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"usage: fsdp-trainer {name} " in done.stdout for name in COMMANDS)


def test_key_reference_is_current(capsys):
    assert main(["keys", "--markdown"]) == 0
    page = (ROOT / "docs/keys.md").read_text("utf-8")
    assert capsys.readouterr().out == page, "docs/keys.md is out of date: run `make docs`"


def test_every_key_has_a_meaning():
    assert not [key.name for kind in MODELS for key in keys_of(kind).values() if not key.meaning]


def test_keys_shows_one_key_or_a_section(capsys):
    assert main(["keys", "optim.lr"]) == 0
    one = capsys.readouterr().out
    assert "optim.lr = 0.0003" in one
    assert "Peak learning rate" in one
    assert "optim.clip" not in one
    assert main(["--local_rank=0", "keys", "optim"]) == 0
    assert "optim.clip = 1.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "Give a command"),
        (["trian"], "Did you mean train?"),
        (["keys", "total_tokens"], "Did you mean train.tokens?"),
        (["keys", "--nothing"], "unrecognized arguments: --nothing"),
        (["train"], "Give a RECIPE"),
        (["train", "demo", "--optim.lr", "1"], "write optim.lr=VALUE"),
        (["train", "demo", "--deepspeed", "missing.json"], "missing.json: cannot be read"),
        (["train", "demo", "--deepspeed", "zero0.json"], "or pass train.global_batch="),
        (["train", "gpt-124m"], "data.train"),
        (["train", "qwen3-1.7b-cpt"], "data.train"),
        (["train", "gpt-1b"], "data.tokenizer"),
    ],
)
def test_mistake_exits_with_two_and_a_few_lines(words, said, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zero0.json").write_text('{"gradient_accumulation_steps": 2}')
    assert main(words) == 2
    error = capsys.readouterr().err
    assert said in error
    assert len(error.splitlines()) <= 4


def test_overrides_stand_anywhere_and_keep_their_order():
    parser = argparse.ArgumentParser()
    add_recipe_arguments(parser)
    parser.add_argument("--resume", nargs="?", const=True)
    line = "a=1 demo --resume b=2 --set c=3 d=4 --deepspeed x=y.json --set=e=5 f=6"
    args = parse_arguments(parser, line.split())
    assert (args.recipe, args.resume, args.deepspeed) == ("demo", True, "x=y.json")
    assert overrides_from(args) == ["a=1", "b=2", "c=3", "d=4", "e=5", "f=6"]


def test_notices_are_scrubbed(capsys):
    main(["--help"])
    logging.getLogger("fsdp_trainer.data").warning("Retrying https://me:word@example.invalid/a")
    assert capsys.readouterr().err == "warning: Retrying https://REDACTED@example.invalid/a\n"
