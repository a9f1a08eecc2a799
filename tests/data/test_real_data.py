"""Data as people have it: odd names, stray files, nested fields and broken records."""

import gzip
import json
import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fsdp_trainer.cli.main import main
from fsdp_trainer.data.prepare import prepare
from fsdp_trainer.errors import UserError
from tests import runs
from tests.data.helpers import (
    cut,
    evaluated,
    jsonl,
    numbered,
    packed,
    sequences,
    texts_of,
    training,
    validation,
    write,
)

DOCS = numbered(200)
PICTURE = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


@pytest.fixture(autouse=True)
def notices(caplog):
    caplog.set_level(logging.INFO, "fsdp_trainer")


def folder_of(tmp_path, names):
    """Each file holds its own name."""
    for name in names:
        content = jsonl([name]) if ".jsonl" in name else name
        content = gzip.compress(content.encode()) if name.endswith(".gz") else content
        write(tmp_path / "in" / name, PICTURE if name.endswith(".png") else content)
    return tmp_path / "in"


def prepared(source, out, split="train", **options):
    prepare([str(source)], "bytes", out, **options)
    ids = [np.load(path) for path in sorted(out.glob(f"{split}_*.npy"))]
    return b"".join(map(bytes, ids)).decode().split("\0")[:-1]


@pytest.mark.parametrize(
    ("train", "val", "others"),
    [
        (["blood-test.txt", "intro.txt", "web-dev.txt"], [], []),
        (["eval-tips/a.txt", "input-validation.txt", "z.txt"], [], []),
        (["a.md", "b.txt", "c.rst"], [], ["c.png", "README.md", ".notes.txt"]),
        (["a.md", "b.py"], [], ["c.png"]),
        (["a.jsonl"], [], ["a.jsonl.gz", "CHANGES.md", "metadata.json"]),
        (["a.jsonl.gz", "b.jsonl"], ["val.jsonl"], ["test.jsonl"]),
        (["wiki.train.txt"], ["wiki.valid.txt"], ["wiki.test.txt"]),
        (["corpus_1.txt", "web-dev.txt"], ["corpus_val.txt"], []),
        (["a/1.txt"], ["dev/2.txt", "validation-00000-of-00001.txt"], ["test/3.txt"]),
    ],
)
def test_every_file_is_trained_on_or_named(tmp_path, caplog, train, val, others):
    folder = folder_of(tmp_path, [*train, *val, *others])
    unused = [name.rpartition("/")[2] for name in (*val, *others)]
    assert prepared(folder, tmp_path / "out") == train
    assert all(name in caplog.text for name in unused)
    assert prepared(folder, tmp_path / "out", "val") == val
    caplog.clear()
    assert texts_of(folder) == train
    held = validation(train=folder)
    assert (evaluated(held) if held else []) == packed(val)
    assert all(name in caplog.text for name in unused)


def test_names_that_a_shell_expanded_count_as_in_a_folder(tmp_path, caplog):
    names = ["a.txt", "test.txt", "val.txt", "web-dev.txt"]
    folder = folder_of(tmp_path, names)
    manifest = prepare([str(folder / name) for name in names], "bytes", tmp_path / "out")
    assert [split.documents for split in manifest.splits.values()] == [2, 1]
    assert all(name in caplog.text for name in names[1:])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("column", ["doc.text", "turns.1.text", "flat.text"])
def test_a_nested_field_can_be_named(tmp_path, name, column):
    records = [
        {"doc": {"text": text}, "turns": [{"text": "hello"}, {"text": text}], "flat.text": text}
        for text in DOCS[:9]
    ]
    records.insert(4, dict.fromkeys(records[0]))
    write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert texts_of(tmp_path / name, text_column=column, max_left_out=0.1) == DOCS[:9]
    with pytest.raises(UserError, match="no column `story`; its columns are 'text'"):
        training(tmp_path / name, text_column="doc.story")


@pytest.mark.parametrize("line", [1, 21])
def test_a_record_without_the_field_is_skipped_like_a_null(tmp_path, caplog, line):
    lines = jsonl(DOCS[:30]).splitlines(keepends=True)
    lines.insert(line - 1, '{"id": 20}\n')
    assert texts_of(write(tmp_path / "a.jsonl", "".join(lines))) == DOCS[:30]
    assert f"a.jsonl, line {line}: has no column `text`" in caplog.text


ROWS = [f"{index},{text}" for index, text in enumerate(DOCS)]
BAD = [
    ("a.jsonl", b'{"text": 1984}'),
    ("a.jsonl", b'{"text": "cut'),
    ("a.jsonl", b'{"text": "\\ud83d"}'),
    ("a.jsonl", b'{"text": "caf\xe9"}'),
    ("a.csv", b"1,a comma, unquoted"),
    ("a.csv", b'1,"never closed'),
    ("a.csv", b"1,caf\xe9"),
]


def with_bad_lines(path, bad, numbers):
    good = ["id,text", *ROWS] if path.suffix == ".csv" else jsonl(DOCS).splitlines()
    lines = [line.encode() for line in good]
    for number in numbers:
        lines.insert(number - 1, bad)
    return write(path, b"\n".join(lines))


@pytest.mark.parametrize(("name", "bad"), BAD, ids=range(len(BAD)))
def test_bad_records_are_skipped_counted_and_located(tmp_path, small, caplog, name, bad):
    numbers = [30, 150, 203 + name.endswith(".csv")]
    path = with_bad_lines(tmp_path / name, bad, numbers)
    source = training(path, bad_records=3)
    assert sequences(source) == cut(packed(DOCS))
    assert source.metrics() == {"bad_records": 3}
    assert all(caplog.text.count(f"{name}, line {number}: ") == 1 for number in numbers)
    with pytest.raises(UserError, match=f"line {numbers[2]}: .*\n.*data.bad_records.* 3 or more"):
        sequences(training(path, bad_records=2))


def test_a_bad_record_counts_once_however_often_it_is_read(tmp_path, small):
    path = with_bad_lines(tmp_path / "a.jsonl", b"oops", [5, 90, 160])
    keys = {"shuffle": True, "repeat": True, "bad_records": 3}
    expected, found = sequences(training(path, **keys), rows=50, steps=30), []
    source = training(path, **keys)
    for _ in range(30):
        cursor, source = source.cursor(), training(path, **keys)
        source.seek(json.loads(json.dumps(cursor)))
        found += sequences(source, rows=50, steps=1)
    assert found == expected and source.cursor()["epoch"] >= 2
    assert source.metrics() == {"bad_records": 3}


def test_a_text_file_in_another_encoding_can_be_skipped(tmp_path, caplog):
    folder = folder_of(tmp_path, ["a.txt", "c.txt"])
    write(folder / "b.txt", b"one\ncaf\xe9")
    assert texts_of(folder, bad_records=1) == ["a.txt", "c.txt"]
    assert "b.txt, line 2: is not valid UTF-8" in caplog.text


def test_a_run_carries_on_past_a_bad_record(tmp_path, small):
    path = with_bad_lines(tmp_path / "a.jsonl", b'{"text": 1984}', [120])
    keys = ["data.tokenizer=bytes", "model.vocab_size=256", "data.shuffle=false", "train.steps=35"]
    with pytest.raises(UserError, match="line 120"):
        runs.train(path, tmp_path / "run", *keys, resume=True)
    assert 5 < len(runs.records(tmp_path / "run")) < 35
    runs.train(path, tmp_path / "run", *keys, "data.bad_records=10", resume=True)
    runs.train(write(tmp_path / "clean.jsonl", jsonl(DOCS)), tmp_path / "clean", *keys)
    np.testing.assert_allclose(runs.curve(tmp_path / "run"), runs.curve(tmp_path / "clean"), 1e-5)
    assert runs.records(tmp_path / "run")[-1]["bad_records"] == 1


def test_prepare_carries_on_past_a_bad_record(tmp_path, small, capsys):
    path, out = with_bad_lines(tmp_path / "a.jsonl", b"oops", [120]), tmp_path / "out"
    command = ["prepare", str(path), "--tokenizer", "bytes", "--out", str(out)]
    assert main(command) == 2
    assert main([*command, "--bad-records", "1"]) == 0
    assert "1 bad record(s) skipped" in capsys.readouterr().out
    assert prepared(path, out) == DOCS


@pytest.mark.parametrize("name", ["rows", "a.jsonl"])
def test_an_eos_inside_a_record_ends_no_document(tmp_path, name):
    """An instruct model's EOS ends each turn."""
    import datasets

    datasets.Dataset.from_dict({"input_ids": [[5, 0, 6, 0]] * 4}).save_to_disk(tmp_path / "rows")
    write(tmp_path / "a.jsonl", jsonl(["\5\0\6"] * 4))
    batch = training(tmp_path / name, isolate_documents=True).read(1, 8)
    assert batch.inputs.tolist() == [[5, 0, 6, 0] * 2]
    assert batch.positions.tolist() == [[0, 1, 2, 3] * 2]


def test_an_eos_in_running_text_ends_a_document(tmp_path):
    path = write(tmp_path / "a.txt", "abcd\0" + "e" * 99)
    batch = training(path, isolate_documents=True).read(1, 8)
    assert batch.positions.tolist() == [[0, 1, 2, 3, 4, 0, 1, 2]]


def test_a_text_that_begins_like_a_picture_is_trained_on(tmp_path):
    names = ["BMW.md", "GIF tips.md", "MZ history"]
    assert texts_of(folder_of(tmp_path, [*names, "c.png"])) == names
