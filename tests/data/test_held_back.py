"""What a run must not train on: validation data, benchmarks, and its own files."""

import json
import os

import pytest

import fsdp_trainer
from fsdp_trainer.data.prepare import prepare
from fsdp_trainer.errors import UserError
from tests import runs
from tests.data.helpers import jsonl, numbered, texts_of, training, write
from tests.data.test_real_data import folder_of, prepared

TEXT = ["data.tokenizer=bytes", "model.vocab_size=256", "data.repeat=true"]


def letters(source):
    return set(bytes(source.read(60, 8).inputs.flatten().tolist()).decode()) - {"\0"}


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_same_file_by_any_path(tmp_path, link):
    path = write(tmp_path / "in/a.txt", "held out")
    other = f"{tmp_path}/in/../in/a.txt" if link is None else str(tmp_path / "b.txt")
    if link:
        link(path, other)
    with pytest.raises(
        UserError, match="data.train: all of it is validation data too, by data.val"
    ):
        training(path, val=other)
    write(tmp_path / "in/c.txt", "trained")
    for spec in (path.parent, path.parent / "*.txt"):
        assert texts_of(spec, val=other) == ["trained"]


def test_a_built_in_name_is_the_same_data_too():
    with pytest.raises(UserError, match="data.holdout"):
        training("pydoc", val="pydoc")


def test_a_link_to_a_folder_s_validation_file(tmp_path):
    folder = folder_of(tmp_path, ["a.jsonl", "val.jsonl"])
    (folder / "b.jsonl").symlink_to("val.jsonl")
    assert texts_of(folder) == prepared(folder, tmp_path / "out") == ["a.jsonl"]


@pytest.mark.parametrize("named", [False, True])
def test_no_source_trains_on_another_s_validation_file(tmp_path, named):
    write(tmp_path / "one/train.txt", "a" * 40)
    held = write(tmp_path / ("elsewhere.txt" if named else "one/val.txt"), "v" * 40)
    os.link(held, write(tmp_path / "two/b.txt", "b" * 40).with_name("c.txt"))
    one = {"path": str(tmp_path / "one"), "val": str(held) if named else None}
    assert letters(training(mix={"one": one, "two": {"path": str(tmp_path / "two")}})) == {"a", "b"}
    with pytest.raises(UserError, match="data.mix.two.path: all of it .* data.mix.one"):
        training(mix={"one": one, "two": {"path": str(held)}})


def test_no_source_trains_on_another_s_held_out_share(tmp_path):
    path = str(write(tmp_path / "a.jsonl", jsonl("vaaa" * 9)))
    write(tmp_path / "b.jsonl", jsonl("b"))
    one = {"path": path, "holdout": 0.25}
    assert letters(training(mix={"one": one, "two": one})) == {"a"}
    for two in ({"path": path}, {**one, "path": str(tmp_path)}):
        with pytest.raises(UserError, match="two.path would train on what data.mix.one.holdout"):
            training(mix={"one": one, "two": two})


def test_a_share_of_a_file_that_comes_twice_is_refused(tmp_path):
    folder = write(tmp_path / "in/a.jsonl", jsonl(numbered(40))).parent
    (folder / "b.jsonl").symlink_to("a.jsonl")
    with pytest.raises(UserError, match="data.holdout: .* are one file"):
        training(folder, holdout=0.1)
    with pytest.raises(UserError, match="--holdout: .* are one file"):
        prepare([str(folder)], "bytes", tmp_path / "out", holdout=0.1)


def test_a_validation_file_s_unpacked_copy(tmp_path):
    folder = folder_of(tmp_path, ["a.jsonl", "b.jsonl", "b.jsonl.gz"])
    assert texts_of(folder, val=str(folder / "b.jsonl.gz")) == ["a.jsonl"]


def test_a_share_stays_held_out_when_nothing_is_evaluated(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(numbered(40)))
    for every in (0, 9):
        runs.train(path, tmp_path / str(every), *TEXT, "data.holdout=0.5", f"eval.every={every}")
    assert runs.curve(tmp_path / "0").tolist() == runs.curve(tmp_path / "9").tolist()


@pytest.mark.parametrize(
    "name", ["gsm8k_test", "heldout-val-2", "test set", "MathTest", "squad_dev", "my_eval/a"]
)
def test_records_that_may_be_a_benchmark_are_asked_about(tmp_path, name):
    folder = folder_of(tmp_path, ["corpus.jsonl", "latest.jsonl", name := f"{name}.jsonl"])
    others, file = ["corpus.jsonl", "latest.jsonl"], folder / name
    for open_it in (training, lambda spec: prepare([str(spec)], "bytes", tmp_path / "out")):
        with pytest.raises(UserError, match=f"{file.name} may be validation or test data"):
            open_it(folder)
    assert texts_of(folder, val=str(file)) == texts_of(folder / "[cl]*.jsonl") == others
    assert texts_of(file) == [name]


def test_a_glob_that_spells_the_word_has_answered(tmp_path):
    names = ["a_unit_test.jsonl", "b_unit_test.jsonl"]
    folder = folder_of(tmp_path, [*names, "corpus.jsonl"])
    assert texts_of(folder / "*_test.jsonl") == names
    with pytest.raises(UserError, match="a_unit_test.jsonl may be"):
        prepare([str(folder / names[0]), str(folder / "corpus.jsonl")], "bytes", tmp_path / "out")


@pytest.mark.parametrize(("spec", "out"), [("", "run"), ("", ""), ("**/*.json*", "runs/a")])
def test_a_run_among_its_data_resumes(tmp_path, spec, out):
    write(tmp_path / "a.jsonl", jsonl(texts := numbered(40)))
    runs.train(tmp_path / spec, tmp_path / out, *TEXT, "train.stop_after=2")
    assert texts_of(tmp_path / spec) == texts
    assert fsdp_trainer.train(tmp_path / out, ["train.stop_after="], resume=True).step == 4


@pytest.mark.parametrize("data", ["a.jsonl", "a.md"])
def test_statistics_beside_the_data_are_not_data(tmp_path, data):
    folder = folder_of(tmp_path, [data])
    write(folder / "stats.json", json.dumps({"documents": 1}, indent=1))
    assert texts_of(folder) == prepared(folder, tmp_path / "out") == [data]


def test_another_stray_file_is_named_at_the_start_with_a_glob(tmp_path):
    folder = folder_of(tmp_path, ["a.jsonl", "b.jsonl"])
    write(folder / "summary.json", json.dumps({"text": "a document"}))
    assert texts_of(folder) == ["a.jsonl", "b.jsonl", "a document"]
    write(folder / "tally.json", json.dumps({"documents": 1}))
    with pytest.raises(UserError, match=r"tally.json, line 1: .*\n.*glob such as \*.jsonl"):
        training(folder)
