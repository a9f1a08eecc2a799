"""Several sources by shares of tokens. test_ranks.py has them on several ranks."""

import gzip
import json
import logging
import re
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import pytest

import fsdp_trainer
from fsdp_trainer.cli.main import main
from fsdp_trainer.data.mixing import MixedRows
from fsdp_trainer.data.rows import Row
from fsdp_trainer.errors import UserError
from fsdp_trainer.training.builder.loading import load
from tests import runs
from tests.data.helpers import cut, jsonl, numbered, packed, sequences, training, write
from tests.data.test_text_formats import parquet

DOCS = numbered(300)


@pytest.fixture
def mix(tmp_path):
    """Text, and token ids that no text has."""
    np.save(tmp_path / "a.npy", np.arange(200, 241))
    text = write(tmp_path / "b.jsonl", jsonl(DOCS, "story"))
    return {
        "ids": {"path": str(tmp_path / "a.npy"), "weight": 1},
        "text": {"path": str(text), "weight": 3, "text_column": "story"},
    }


def test_each_source_gives_its_own_rows_in_its_share(mix, caplog):
    caplog.set_level(logging.INFO, "fsdp_trainer")
    source = training(mix=mix)
    found = sequences(source, rows=4, steps=10)
    assert [row for row in found if min(row) >= 200] == cut(range(200, 241)) * 2
    assert [row for row in found if min(row) < 200] == cut(packed(DOCS))[:30]
    assert source.metrics() == {"tokens/ids": 80, "tokens/text": 240}
    assert "data.mix.ids.path has been read once" in caplog.text


class Constant:
    def __init__(self, length):
        self.row = Row(np.ones(length), np.ones(length), None)

    def take(self, count):
        return [self.row] * count

    def metrics(self):
        return {}


def test_shares_count_tokens_and_not_padding():
    mixed = MixedRows({"a": Constant(64), "b": Constant(7)}, {"a": 0.8, "b": 0.2}, 0)
    lengths = np.array([len(row.targets) for row in mixed.take(300)])
    assert lengths[lengths == 64].sum() / lengths.sum() == pytest.approx(0.8, abs=0.01)


def test_the_order_depends_on_neither_batch_nor_resumes_nor_spelling(mix, small):
    expected = sequences(training(mix=mix, shuffle=True), rows=1200, steps=1)
    reworded = {name: {**mix[name], "weight": mix[name]["weight"] / 4} for name in ("text", "ids")}
    source, found = training(mix=mix, shuffle=True), []
    for _ in range(8):
        cursor, fingerprint = json.dumps(source.cursor()), source.fingerprint()
        source = training(mix=reworded, shuffle=True)
        source.seek(json.loads(cursor))
        found += sequences(source, rows=3, steps=50)
        assert source.fingerprint() == fingerprint
    assert found == expected


def test_without_repeating_it_ends_with_its_first_source(mix, caplog):
    source = training(mix=mix, repeat=False)
    assert len(sequences(source, rows=4)) == 20
    assert "data.mix.ids has run out" in caplog.text


def test_bad_records_are_counted_over_all_sources(tmp_path):
    path = write(tmp_path / "a.jsonl", "oops\n" + jsonl(DOCS))
    mix = dict.fromkeys("ab", {"path": str(path)})
    with pytest.raises(UserError, match="2 bad records"):
        training(mix=mix, bad_records=1).read(2, 8)


def test_mistakes_name_the_source(mix):
    with pytest.raises(UserError, match="data.mix.more.path: ./nothing does not exist"):
        training(mix={**mix, "more": {"path": "./nothing"}})
    with pytest.raises(UserError, match="recurrent"):
        training(mix=mix, lanes=True)
    with pytest.raises(UserError, match="data.train and data.mix"):
        fsdp_trainer.train({"data": {"train": "pydoc", "mix": mix}})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl(DOCS)),
        ("a.jsonl.gz", gzip.compress(jsonl(DOCS).encode())),
        ("a.txt", "\n".join(DOCS)),
        ("a.parquet", parquet(DOCS)),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
@pytest.mark.parametrize("copies", [1, 5])
def test_a_source_s_size_is_estimated_from_its_start(tmp_path, small, name, content, copies):
    for copy in range(copies):
        write(tmp_path / f"{copy}{name}", content)
    estimate = training(tmp_path).rows.estimate_tokens()
    assert estimate == pytest.approx(copies * len(packed(DOCS)), rel=0.15)


def test_a_run_reports_on_each_source(tmp_path, mix, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "fsdp_trainer")
    monkeypatch.chdir(tmp_path)
    np.save("v.npy", np.arange(100, 140))
    recipe = {**runs.tiny("pydoc"), "out": "run", "eval": {"every": 4}}
    words = ["data.mix.ids.path=a.npy", "data.mix.ids.val=v.npy", "data.mix.text.path=b.jsonl"]
    words += ["data.mix.text.weight=4", "data.mix.text.holdout=0.1", "data.text_column=story"]
    words += ["data.tokenizer=bytes", "model.vocab_size=256"]
    fsdp_trainer.train(recipe, words)
    assert re.search(r"data.mix.ids: 20.0% .* 64 tokens, about 1.56 passes", caplog.text)
    last, (scores,) = runs.records("run")[-1], runs.records("run", "eval")
    assert (last["tokens/ids"], last["tokens/text"], last["tokens"]) == (64, 256, 320)

    monkeypatch.chdir("run")
    with redirect_stdout(printed := StringIO()):
        assert main(["eval", ".", "--json"]) == 0
    assert json.loads(printed.getvalue())["loss/ids"] == pytest.approx(scores["val_loss/ids"], 1e-5)
    for name, alone in (("ids", f"data.val={tmp_path}/v.npy"), ("text", "data.holdout=0.1")):
        loss, _ = load(".", [f"data.train={tmp_path}/b.jsonl", alone]).evaluate()
        assert scores[f"val_loss/{name}"] == pytest.approx(loss, 1e-5)
    loss, _ = load(".", [f"data.val={tmp_path}/v.npy"]).evaluate()
    assert scores["val_loss/ids"] == pytest.approx(loss, 1e-5)
    with pytest.raises(UserError, match=r"has changed \(data.mix\)"):
        fsdp_trainer.train(".", ["data.mix.text.weight=1"], resume=True)


def test_no_source_trains_on_the_run_s_validation_file(tmp_path):
    write(tmp_path / "notes/a.txt", "a" * 40)
    held = write(tmp_path / "notes/b.txt", "b" * 40)
    source = training(mix={"notes": {"path": str(held.parent)}}, val=str(held))
    assert set(source.read(20, 8).inputs.flatten().tolist()) <= {ord("a"), 0}
