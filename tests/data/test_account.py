"""Records that are left out are counted once, and too many of them, or too few tokens, refused."""

import json
import re

import numpy as np
import pytest

from fsdp_trainer.cli.main import main
from fsdp_trainer.data import left_out, load_tokenizer
from fsdp_trainer.errors import UserError
from tests import runs
from tests.data.helpers import jsonl, numbered, packed, sequences, training, validation, write

DOCS = numbered(200)
TEXT = ["data.tokenizer=bytes", "model.vocab_size=256"]


def with_gaps(path, empty=(), lacking=()):
    records = [{"text": " " if at in empty else text} for at, text in enumerate(DOCS)]
    for at in lacking:
        records[at] = {"article": DOCS[at]}
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


def chats(tmp_path, lengths):
    """With the keys that open them. A conversation has 4 bytes beside its answer."""
    template = "{% for m in messages %}{{ m.role[0] + m.content }}{% if m.role != 'user' %}"
    template += "{{ eos_token }}{% endif %}{% endfor %}{% if add_generation_prompt %}a{% endif %}"
    records = [{"prompt": "?", "completion": "x" * (length - 4)} for length in lengths]
    path = write(tmp_path / "chats.jsonl", "\n".join(map(json.dumps, records)))
    template = str(write(tmp_path / "a.jinja", template))
    return path, {"tokenizer": load_tokenizer("bytes"), "chat_template": template}


@pytest.mark.parametrize("holdout", [0, 0.2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_record_counts_once_over_resumes_and_epochs(tmp_path, small, shuffle, holdout):
    path = with_gaps(tmp_path / "a.jsonl", empty=[0, 1, 77, 199], lacking=[50, 51, 198])
    keys = {"shuffle": shuffle, "repeat": True, "holdout": holdout}
    cursor = training(path, **keys).cursor()
    while cursor["epoch"] < 2:
        source = training(path, **keys)
        source.seek(json.loads(json.dumps(cursor)))
        source.read(41, 8)
        cursor = source.cursor()
    assert source.metrics() == {"empty": 4, "no_text": 3}
    expected = "data.train: left out 7 of 200 records (3.5%): 4 empty, 3 without the column."
    assert left_out(cursor) == [expected]


def test_more_than_the_limit_is_refused_before_a_read(tmp_path):
    assert training(with_gaps(tmp_path / "a.jsonl", range(5), range(195, 200)))
    path = with_gaps(tmp_path / "a.jsonl", range(5), range(194, 200))
    message = "11 of 200 records .*\n.*data.max_left_out.* to 0.06 or more"
    with pytest.raises(UserError, match=f"data.train: .*{message}"):
        training(path)
    with pytest.raises(UserError, match=f"data.val: .*{message}"):
        validation(val=path)
    assert sequences(training(path, max_left_out=0.06)) == sequences(training(path, max_left_out=1))


def test_a_cluster_at_the_start_is_not_taken_for_the_whole(tmp_path, small):
    source = training(with_gaps(tmp_path / "a.jsonl", empty=range(9)))
    sequences(source)
    assert source.metrics() == {"empty": 9}


def test_what_no_sample_shows_stops_the_run_at_its_cursor(tmp_path, small, monkeypatch):
    monkeypatch.setattr("fsdp_trainer.data.documents.SURVEY", 3000)
    texts = [*DOCS, *[""] * 100, *DOCS]
    path = write(tmp_path / "a.json", json.dumps(texts))
    with pytest.raises(UserError, match="it leaves out 100 of 500"):
        training(path, epochs=1).tokens_per_epoch()
    source, found = training(path), []
    with pytest.raises(UserError, match="so far, it leaves out 100 of"):
        while True:
            found += sequences(source, steps=1)
    allowed = training(path, max_left_out=0.2)
    allowed.seek(source.cursor())
    assert found and found + sequences(allowed) == sequences(training(path, max_left_out=1))
    assert allowed.metrics() == {"empty": 100}


def test_each_source_of_a_mixture_has_its_own_share(tmp_path):
    gaps = {"path": str(with_gaps(tmp_path / "a.jsonl", empty=range(12)))}
    mix = {"gaps": gaps, "whole": {"path": str(write(tmp_path / "b.jsonl", jsonl(DOCS * 9)))}}
    with pytest.raises(UserError, match="data.mix.gaps.path: it leaves out 12 of 200"):
        training(mix=mix)
    source = training(mix=mix, max_left_out=0.1)
    source.read(2, 8)
    assert left_out(source.cursor()) == [
        "data.mix.gaps: left out 12 of 200 records (6.0%): 12 empty."
    ]


@pytest.mark.parametrize("count", [20, 1500])
def test_the_refusal_names_a_length_that_holds_the_conversations(tmp_path, count):
    path, keys = chats(tmp_path, [10, 33, 40, 40] * (count // 4))
    with pytest.raises(UserError, match="too long.*\ndata.seq_len=40 would hold") as refusal:
        training(path, seq_len=32, **keys)
    assert ("in a sample" in str(refusal.value)) == (count > 1000)
    if count < 1000:
        source = training(path, seq_len=40, **keys)
        source.read(1, 40)
        assert not left_out(source.cursor())


def test_prepare_counts_and_refuses_alike(tmp_path, small, capsys):
    path, out = with_gaps(tmp_path / "a.jsonl", range(0, 200, 10), [5]), tmp_path / "out"
    command = ["prepare", str(path), "--tokenizer", "bytes", "--out", str(out), "--holdout", "0.1"]
    assert main(command) == 2 and "--max-left-out" in capsys.readouterr().err
    assert not out.exists()
    assert main([*command, "--max-left-out", "0.11"]) == 0
    assert re.findall(".*left out.*", capsys.readouterr().out) == [
        "train: left out 21 of 200 records (10.5%): 20 empty, 1 without the column."
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.npy", "chats.jsonl"])
def test_data_must_last_to_the_last_step(tmp_path, small, name):
    write(tmp_path / "a.jsonl", jsonl(DOCS))
    np.save(tmp_path / "a.npy", packed(DOCS))
    keys = {"repeat": False, **chats(tmp_path, [5, 6, 8] * 9)[1]}
    steps = len(sequences_of(training(tmp_path / name, **keys))) // 3
    source = training(tmp_path / name, **keys)
    for done in (0, 4):
        source.require_enough((steps - done) * 24, 3)
        with pytest.raises(UserError, match=f"(?s)step {steps - done} of .*data.repeat=true"):
            source.require_enough((steps - done + 1) * 24, 3)
        source.read(12, 8)
    training(tmp_path / name, **{**keys, "repeat": True}).require_enough(10**9, 3)


def sequences_of(source):
    return list(iter(lambda: source.read(1, 8), None))


def test_large_text_is_judged_by_an_estimate_with_a_margin(tmp_path, small, monkeypatch):
    monkeypatch.setattr("fsdp_trainer.data.ending.MOST_COUNTED", 100)
    source, size = training(write(tmp_path / "a.jsonl", jsonl(DOCS))), len(packed(DOCS))
    source.require_enough(size, 1)
    with pytest.raises(UserError, match="has about"):
        source.require_enough(2 * size, 1)


def test_a_mixture_that_does_not_repeat_must_last_in_every_source(tmp_path):
    for name, size in (("a", 81), ("b", 801)):
        np.save(tmp_path / f"{name}.npy", np.ones(size, np.uint8))
    mix = {name: {"path": str(tmp_path / f"{name}.npy")} for name in "ab"}
    training(mix=mix, repeat=False).require_enough(160, 2)
    with pytest.raises(UserError, match="data.mix.a.path has 80 tokens, and the run needs 88"):
        training(mix=mix, repeat=False).require_enough(176, 2)


def test_a_run_that_would_outlast_its_text_never_starts(tmp_path):
    path = write(tmp_path / "a.txt", "x" * 250)
    with pytest.raises(UserError, match="after step 3 of 4.*\nSet train.steps=3"):
        runs.train(path, tmp_path / "run", *TEXT)
    assert not (tmp_path / "run").exists()
