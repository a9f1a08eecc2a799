"""The same documents in every format and as people save them, and broken files by line."""

import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import tracemalloc

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from fsdp_trainer.errors import UserError
from tests.data.helpers import cut, ids_of, jsonl, numbered, packed, sequences, training, write

DOCS = [*numbered(60), 'a "quoted", text; with\ttabs', "two\nlines", " 東京 🙂\u2028x", "NA", "007"]
TEXT = "\n".join(DOCS)


def table(delimiter=",", header=("id", "text"), end="\n", **options):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator=end, **options)
    writer.writerows([header, *enumerate(DOCS)])
    return out.getvalue()


def parquet(documents=DOCS, column="text"):
    out = io.BytesIO()
    pq.write_table(pa.table({"n": range(len(documents)), column: documents}), out, 7)
    return out.getvalue()


def feather(**options):
    out = io.BytesIO()
    pyarrow.feather.write_feather(pa.table({"n": range(len(DOCS)), "text": DOCS}), out, **options)
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


RECORDS = [{"id": 1, "text": text} for text in DOCS]
LINES = jsonl(DOCS)
SAME = {
    "plain.jsonl": LINES,
    "escaped.ndjson": "\n".join(map(json.dumps, RECORDS)),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "blank.jsonl": "\n" + LINES.replace("\n", "\n \n\n"),
    "marks.jsonl": "\ufeff" + jsonl(DOCS[:9]) + "\ufeff" + jsonl(DOCS[9:]),
    "utf16.jsonl": LINES.encode("utf-16"),
    "unmarked.jsonl": LINES.encode("utf-16-be"),
    "utf32.jsonl": LINES.encode("utf-32"),
    "empty.jsonl": jsonl([None, *DOCS[:5], float("nan"), " ", *DOCS[5:]]),
    "case.JSONL": jsonl(DOCS, "Text"),
    "content.jsonl": jsonl(DOCS, "content"),
    "no_suffix": LINES,
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "strings.json": json.dumps(DOCS),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.json.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "frames.jsonl.zst": zstd(LINES.encode()[:99]) + zstd(LINES.encode()[99:]),
    "a.jsonl.lz4": pa.compress(LINES.encode(), "lz4", asbytes=True),
    "unpacked.jsonl.gz": LINES,
    "plain.csv": table(),
    "excel.csv": "\ufeffsep=;\r\n" + table(";", ("ID", "Text "), "\r\n") + ";\r\n\r\n",
    "crlf.csv": table().replace("\n", "\r\n"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "My corpus,\n,\n" + table(),
    "utf16.tsv": table("\t").encode("utf-16"),
    "a.csv.gz": gzip.compress(table().encode()),
    "lz4.feather": feather(chunksize=7),
    "plain.parquet": parquet(),
    "nulls.parquet": parquet([None, *DOCS, ""], "TEXT"),
}


@pytest.mark.parametrize("name", SAME)
def test_records_give_the_same_shuffled_run(tmp_path, name):
    path, clean = write(tmp_path / name, SAME[name]), write(tmp_path / "clean.jsonl", LINES)
    assert ids_of(path) == packed(DOCS)
    keys = {"shuffle": True, "holdout": 0.1}
    assert sequences(training(path, **keys)) == sequences(training(clean, **keys))


@pytest.mark.parametrize("name", SAME)
def test_records_in_blocks_resume_anywhere(tmp_path, small, name):
    path = write(tmp_path / name, SAME[name])
    found, cursor = [], training(path).cursor()
    while True:
        source = training(path)
        source.seek(cursor)
        if not (more := sequences(source, steps=40)):
            break
        found, cursor = found + more, source.cursor()
    assert found == cut(packed(DOCS))


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_txt_file_is_one_document(tmp_path, request, blocks, end, encoding):
    if blocks:
        request.getfixturevalue("small")
    text = TEXT + "東京🙂" * 99 + "\n" * 300
    path = write(tmp_path / "a.txt", text.replace("\n", end).encode(encoding))
    assert ids_of(path) == packed([text])


def test_one_long_line_is_read_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("fsdp_trainer.data.documents.WINDOW", 1 << 20)
    monkeypatch.setattr("fsdp_trainer.data.packing.SHUFFLED_ROUND", 1 << 16)
    path = write(tmp_path / "a.txt", b"x" * 64_000_000)
    tracemalloc.start()
    try:
        batch = training(path, shuffle=True).read(4, 8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert batch.inputs.unique().tolist() == [ord("x")]
    assert peak < 16_000_000


@pytest.mark.filterwarnings("ignore:Feather V1")
def test_feather_s_first_format(tmp_path):
    assert ids_of(write(tmp_path / "a.feather", feather(version=1))) == packed(DOCS)


def test_one_column_needs_no_quotes_for_commas(tmp_path):
    path = write(tmp_path / "a.csv", 'text\none, two; three\n"four\nfive"\n')
    assert ids_of(path) == packed(["one, two; three", "four\nfive"])


def test_what_is_left_out_is_announced(tmp_path, caplog):
    write(tmp_path / "a.jsonl", SAME["empty.jsonl"])
    write(tmp_path / "test.jsonl", LINES)
    write(tmp_path / "notes.docx", "x")
    write(tmp_path / "README.txt", "about this corpus")
    with caplog.at_level(logging.INFO):
        assert sequences(training(tmp_path)) == cut(packed(DOCS))
    assert "another kind: notes.docx" in caplog.text
    assert "test data: test.jsonl" in caplog.text and "metadata: README.txt" in caplog.text


GOOD = jsonl(numbered(50))
ROWS = "id,text\n" + "".join(f"{index},some words of text here\n" for index in range(49))
BROKEN = [
    ("a.jsonl", GOOD + '{"text": "cut\n' + GOOD, "line 51: is not valid JSON"),
    ("a.jsonl", (GOOD + "oops\n").replace("\n", "\r\n").encode("utf-16"), "line 51: is not valid"),
    ("a.jsonl.gz", gzip.compress((GOOD + "\n{]").encode()), "line 52: is not valid JSON"),
    ("a.jsonl", GOOD + '{"text": 5}', "line 51: has 5 where text"),
    ("a.jsonl", '\n{"title": "a", "body": "b"}\n' * 50, "line \\d+: has no column `text`.*'body'"),
    ("a.jsonl", GOOD + '{"Text": "a", "TEXT": "b"}', "line 51: has more than one"),
    ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 51: has half of"),
    ("a.jsonl", GOOD + "[" * 100_000, "line 51: .*nested too deeply"),
    ("a.jsonl", GOOD.encode() + '{"text": "é"}'.encode("cp1252"), "line 51: is not valid UTF-8"),
    ("a.txt", GOOD.encode() + "café\n".encode("cp1252"), "line 51: is not valid UTF-8"),
    ("a.json", '[\n{"text": "a"},\n{"text":\noops}]', "line 4: is not valid JSON"),
    ("a.json", '[{"text": "a"},\n', "ends before its array"),
    ("a.json", '[["id", "text"], ["1", "a"]]', "has a list as a record"),
    ("a.json", '{"data": [{"text": "a"}]}', "no column `text`.*'data'"),
    ("a.csv", ROWS + "1,a comma, unquoted\n", "line 51: has 3 fields"),
    ("a.csv", ROWS + "the rest of a line\n", "line 51: has 1 fields"),
    ("a.csv", ROWS + '1,"never closed\n2,b\n', "line 51: is not valid CSV"),
    ("a.csv", "q;a\n1;text\n2;b\n", "line 2: has no column `text`.*'q', 'a'"),
    ("a.csv", "text,text\na,b\n", "line 1: has more than one"),
    ("a.csv", b"PK\x03\x04....", "Excel"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-20], "cannot be read"),
    ("a.jsonl.zst", zstd(GOOD.encode())[:-20], "cannot be read"),
    ("a.parquet", parquet()[:-20], "cannot be read"),
    ("a.parquet", parquet(column="story"), "no column `text`.*'story'"),
    ("a.parquet", parquet([1, 2]), "row 1: has 1 where text"),
    ("a.dat", bytes([0, 0, 1, 2, 0, 0]) * 99, "binary"),
    ("a.dat", bytes([1, 0, 77, 78, 99, 80]) * 99, "binary"),
    ("a.jsonl", "\n\n", "is empty"),
    ("a.txt", "", "is empty"),
]


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_broken_files_are_named(tmp_path, request, blocks, name, content, message):
    if blocks:
        request.getfixturevalue("small")
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        sequences(training(write(tmp_path / name, content), shuffle=True))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl(["a", "x" * 9000])),
        ("a.json", '[\n{"text": "' + "x" * 900_000),
        ("a.csv", 'text\n"' + "x\n" * 9000),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_the_record_limit(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr("fsdp_trainer.data.formats.base.MAX_RECORD", 5000)
    with pytest.raises(UserError, match="line 2: has a record of over"):
        ids_of(write(tmp_path / name, content))


def test_a_field_may_be_longer_than_the_csv_module_allows(tmp_path):
    assert ids_of(write(tmp_path / "a.csv", "text\n" + "x" * 200_000)) == packed(["x" * 200_000])


def test_text_in_a_save_to_disk_folder(tmp_path, small):
    import datasets

    datasets.Dataset.from_dict({"story": DOCS}).save_to_disk(tmp_path, num_shards=3)
    assert ids_of(tmp_path, text_column="story") == packed(DOCS)
