"""`show` prints the rows that a run would train on."""

import json

import numpy as np
import pytest

from fsdp_trainer import load_recipe
from fsdp_trainer.cli.main import main
from fsdp_trainer.training import builder
from tests.chat.helpers import numbered, save_llama, write_jsonl


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("show") / "base")


@pytest.fixture
def show(capsys):
    def run(*words):
        assert main(["show", *map(str, words)]) == 0
        return capsys.readouterr().out

    return run


def chat(base, path):
    return ["smollm2-chat", f"model.path={base}", f"data.train={path}", "data.holdout=0"]


def test_trained_tokens_are_marked_and_text_stays_text(show, base, tmp_path):
    record = {"prompt": "[bold]a[/bold] :smile:\n  train | b", "completion": "\x1b[2Jc\rd"}
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    assert show(*chat(base, path), "data.seq_len=80").splitlines() == [
        "Row 1: 8 of 80 tokens are trained on.",
        "  -- from token 0, which sees nothing before it",
        r"        | <s><start_of_turn>user\n",
        r"        | [bold]a[/bold] :smile:\n",
        r"        |   train | b<end_of_turn>\n",
        r"        | <start_of_turn>model\n",
        r"  train | \x1b[2Jc\rd<end_of_turn>",
        r"        | \n",
        "  -- padding: 21 tokens",
    ]


@pytest.mark.parametrize("kind", ["conversations", "text", "isolated", "lanes", "growing"])
def test_json_rows_are_the_first_that_a_run_reads(show, base, tmp_path, kind):
    recipe, *overrides = {
        "conversations": [
            *chat(base, write_jsonl(tmp_path / "a.jsonl", numbered(60))),
            "data.repeat=true",
        ],
        "text": ["demo"],
        "isolated": ["demo", "data.isolate_documents=true", "eval.every=0", "seed=3"],
        "lanes": ["fractus-tiny"],
        "growing": ["demo", "train.length_growth=true"],
    }[kind]
    overrides += ["train.global_batch=2", "train.micro_batch=2", f"out={tmp_path / 'run'}"]
    shown = json.loads(show(recipe, *overrides, "--rows", 3, "--json").splitlines()[-1])["rows"]
    assert not (tmp_path / "run").exists()
    with builder.training(load_recipe(recipe, overrides)) as run:
        batches = [run.data.read(s.rows, s.length) for s in map(run.schedule.plan, (1, 2))]
    expected = [
        {name: None if part is None else part[row].tolist() for name, part in b._asdict().items()}
        for b in batches
        for row in range(len(b.inputs))
    ]
    assert shown == expected[:3]


def test_token_files_with_no_tokenizer_show_their_ids(show, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(5, 50, dtype=np.uint16))
    data = [f"data.train={tmp_path / 'ids.npy'}", "data.tokenizer=null", "data.shuffle=false"]
    shown = show("demo", *data, "model.vocab_size=50", "data.seq_len=4", "--rows", 1)
    assert shown == "Row 1: 4 of 4 tokens are trained on.\n        | 5\n  train | 6 7 8 9\n"


def test_no_weights_are_read(show, tmp_path):
    folder = save_llama(tmp_path / "base")
    (tmp_path / "base/model.safetensors").unlink()
    assert "train | From Python's manual: " in show(
        "smollm2-chat", f"model.path={folder}", "data.max_left_out=1"
    )


@pytest.mark.parametrize("rows", ["0", "10001"])
def test_a_number_of_rows_out_of_range_is_refused(rows, capsys):
    assert main(["show", "demo", "--rows", rows]) == 2
    assert "expected 1 to 10,000" in capsys.readouterr().err
