"""Files of conversations as a run reads them: order, resume, counts and bad records."""

import csv
import json
import logging
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fsdp_trainer import UserError
from fsdp_trainer.cli.main import main
from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.data import load_tokenizer, needs_positions
from tests.chat import helpers
from tests.chat.helpers import TEMPLATES, assistant, numbered, user, write_jsonl
from tests.data.helpers import training, validation

LENGTH = 128


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    helpers.tokenizer("mistral").save_pretrained(folder)
    return folder


@pytest.fixture
def tokenizer(folder):
    return load_tokenizer(str(folder))


@pytest.fixture
def source(tokenizer):
    return lambda path, **keys: training(
        path, **{"tokenizer": tokenizer, "vocab": 300, "seq_len": LENGTH, **keys}
    )


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr("fsdp_trainer.data.documents.WINDOW", 5000)
    monkeypatch.setattr("fsdp_trainer.data.documents.CHUNK", 600)
    monkeypatch.setattr("fsdp_trainer.data.chat.source.ROUND_ROWS", 3)


def rows(data, count=10**6):
    found = []
    while len(found) < count and (batch := data.read(1, LENGTH)) is not None:
        found.append([part[0].tolist() for part in batch])
    return found


def numbers(tokenizer, rows):
    return [int(n) for row in rows for n in re.findall(r" q(\d+)", tokenizer.decode(row[0]))]


def test_a_row_holds_whole_conversations_with_their_own_positions(source, tokenizer, tmp_path):
    records = [{"prompt": "a", "completion": "b"}, {"instruction": "c", "output": "de"}]
    [(inputs, targets, positions)] = rows(source(write_jsonl(tmp_path / "a.jsonl", records)))
    assert tokenizer.decode(inputs[:17]) == "<s>[INST] a[/INST] b</s><s>[INST] c[/INST] de</s>"
    trained = [at for at, target in enumerate(targets) if target != -100]
    assert trained == [4, 5, 6, 12, 13, 14, 15]
    assert [targets[at] for at in trained] == [inputs[at + 1] for at in trained]
    assert positions == [*range(8), *range(9), *range(LENGTH - 17)]


def test_every_file_format_gives_the_same_rows(source, tmp_path):
    records = numbered(9)
    records[3]["messages"][0]["name"] = "ann"
    expected = rows(source(write_jsonl(tmp_path / "a.jsonl", records)))
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([[" Messages"], *([json.dumps(r["messages"])] for r in records)])
    for name in ("a.json", "a.parquet", "a.csv"):
        assert rows(source(tmp_path / name)) == expected
    renamed = write_jsonl(tmp_path / "b.jsonl", [{"dialog": r["messages"]} for r in records])
    assert rows(source(renamed, text_column="dialog")) == expected


def test_a_record_with_text_too_is_refused_until_one_is_chosen(source, tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"instruction": "a", "output": "b", "text": "c"}] * 99
    )
    with pytest.raises(UserError, match="text_column=messages .* data.text_column=text"):
        source(path)
    assert source(path, text_column="text").read(1, LENGTH).positions is None
    assert not needs_positions(DataConfig(train=path, text_column="text"))
    assert source(path, text_column="messages").read(1, LENGTH).positions is not None
    assert needs_positions(DataConfig(train=path, text_column="messages"))


@pytest.mark.usefixtures("short_rounds")
def test_each_epoch_has_every_conversation_once_in_a_new_order(source, tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(70))
    data = source(path, shuffle=True, epochs=2)
    count = data.tokens_per_epoch() // LENGTH
    first, later = numbers(tokenizer, rows(data, count)), numbers(tokenizer, rows(data, 2 * count))
    assert sorted(first) == sorted(later[:70]) == list(range(70))
    assert first != later[:70]
    assert first != numbers(tokenizer, rows(source(path, shuffle=True, seed=1)))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.usefixtures("short_rounds")
def test_a_cursor_from_any_row_gives_the_same_rows_and_counts(source, tmp_path, shuffle):
    records = numbered(40)
    records[5] = {"messages": [assistant("nothing asked")]}
    records[20] = {"messages": 3}
    records[30] = {"prompt": "long " * 50, "completion": "a"}
    path = write_jsonl(tmp_path / "a.jsonl", records)
    keys = {"shuffle": shuffle, "repeat": True, "bad_records": 2, "max_left_out": 0.1}
    data, resumed = source(path, **keys), source(path, **keys)
    cursors, expected = [], []
    for _ in range(24):
        cursors.append(json.dumps(data.cursor()))
        expected += rows(data, 1)
    assert max(map(len, cursors)) < 400
    for at in range(21):
        resumed.seek(json.loads(cursors[at]))
        assert resumed.read(3, LENGTH).inputs.tolist() == [row[0] for row in expected[at : at + 3]]
        assert resumed.cursor() == json.loads(cursors[at + 3])
    assert (data.metrics()["bad_records"], data.metrics()["too_long"]) == (2, 1)


def test_skipped_conversations_padding_and_trained_tokens_are_reported(source, tmp_path, caplog):
    records = [
        {"prompt": "a", "completion": "b"},
        {"prompt": "a" * 200, "completion": "b"},
        {"messages": [user("a")]},
        {"messages": []},
        {"messages": None},
    ]
    data = source(write_jsonl(tmp_path / "a.jsonl", records), max_left_out=0.8)
    with caplog.at_level(logging.INFO, "fsdp_trainer"):
        rows(data)
    counts = {"too_long": 1, "nothing_to_train": 3, "trained_tokens": 3, "padding_tokens": 120}
    assert data.metrics() == counts
    assert caplog.record_tuples[-1][1:] == (
        logging.INFO,
        "data.train: 1 conversations are packed with 93.8% padding, and 3 of their 8 tokens are "
        "trained on. Skipped 1 too long for data.seq_len (the longest has 207 tokens). Skipped 3 "
        "with nothing to train on.",
    )


def test_data_with_no_usable_conversation_says_why(source, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(3))
    data = source(path, seq_len=4, repeat=True, max_left_out=1)
    with pytest.raises(UserError, match="no conversation to train on. Skipped 3 too long"):
        data.read(1, 4)


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [user(5)]}, "has 5 as the content of message 1"),
        ({"messages": [assistant("a")]}, "opens with the assistant's turn"),
    ],
)
def test_a_bad_record_is_located_and_can_be_skipped(source, tmp_path, caplog, record, cause, at):
    clean, records = write_jsonl(tmp_path / "clean.jsonl", numbered(4)), numbered(4)
    records.insert(at, record)
    path = write_jsonl(tmp_path / "a.jsonl", records)
    with pytest.raises(UserError, match=f"a.jsonl, line {at + 1}: {cause}"):
        rows(source(path))
    assert rows(source(path, bad_records=1)) == rows(source(clean))
    assert f"a.jsonl, line {at + 1}: {cause}" in caplog.text


@pytest.mark.usefixtures("short_rounds")
def test_unreadable_and_refused_records_share_one_limit(source, tmp_path):
    records = [{"messages": [assistant("a")]}, *numbered(20), {"messages": 3}, *numbered(2)]
    with pytest.raises(UserError, match="data.bad_records to 2 or more"):
        rows(source(write_jsonl(tmp_path / "a.jsonl", records), bad_records=1))


def test_held_out_conversations_are_validated_on_and_not_trained_on(source, tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(60))
    held = validation(train=path, holdout=0.25, tokenizer=tokenizer, vocab=300)
    validated = numbers(tokenizer, [[row] for b in held.batches(2, LENGTH) for row in b.inputs])
    assert len(validated) == 15
    assert sorted(validated + numbers(tokenizer, rows(source(path, holdout=0.25)))) == [*range(60)]
    assert [len(batch.inputs) for batch in held.batches(4, LENGTH, LENGTH + 1)] == [2]


def test_a_resume_notices_another_template_or_mask(source, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(3))
    before = source(path).fingerprint()
    after = source(path, chat_template=str(TEMPLATES / "gemma.jinja"), train_on="all").fingerprint()
    assert {key for key in before if before[key] != after[key]} == {
        "data.chat_template",
        "data.train_on",
    }


def test_what_would_cut_or_join_conversations_is_refused(source, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(9))
    with pytest.raises(UserError, match="recurrent model cannot keep apart"):
        source(path, lanes=True)
    with pytest.raises(UserError, match="train.length_growth=false"):
        source(path).read(2, LENGTH // 2)
    with pytest.raises(UserError, match="outside the model's vocabulary of 100"):
        rows(source(path, vocab=100))


def test_prepare_refuses_conversations(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(3))
    assert main(["prepare", path, "--tokenizer", "bytes", "--out", str(tmp_path / "out")]) == 2
    assert "holds conversations" in capsys.readouterr().err


def test_a_mixture_isolates_its_conversations_and_not_its_text(source, tokenizer, tmp_path):
    chats = write_jsonl(tmp_path / "a.jsonl", numbered(30))
    texts = write_jsonl(tmp_path / "b.jsonl", [{"text": "plain words"}] * 90)
    batch = source(None, train=None, mix={"a": {"path": chats}, "b": {"path": texts}}).read(
        6, LENGTH
    )
    mixed = [[part[row].tolist() for part in batch] for row in range(6)]
    plain = [row for row in mixed if "plain" in tokenizer.decode(row[0])]
    assert [row[2] for row in plain] == [list(range(LENGTH))] * len(plain)
    assert len(plain) in (2, 3)
    assert [row for row in mixed if row not in plain] == rows(source(chats), 6 - len(plain))


@pytest.mark.parametrize("column", ["text", "input"])
def test_an_empty_first_cell_does_not_turn_text_into_conversations(source, tmp_path, column):
    texts = ["", *["plain words"] * 99]
    records = [{"instruction": "a", "output": "b", column: text} for text in texts]
    plain = write_jsonl(tmp_path / "plain.jsonl", [{"text": text} for text in texts])
    path = write_jsonl(tmp_path / "a.jsonl", records)
    expected = rows(source(plain, isolate_documents=True))
    assert rows(source(path, text_column=column, isolate_documents=True)) == expected


def test_named_messages_may_be_nested_null_or_json_text(source, tmp_path):
    chats = [record["messages"] for record in numbered(9)]
    expected = rows(source(write_jsonl(tmp_path / "a.jsonl", numbered(9))))
    nested = [{"doc": {"turns": chat}} for chat in [*chats, None]]
    pq.write_table(pa.Table.from_pylist(nested), tmp_path / "b.parquet")
    for path in (write_jsonl(tmp_path / "b.jsonl", nested), tmp_path / "b.parquet"):
        assert rows(source(path, text_column="doc.turns", max_left_out=0.1)) == expected
    with (tmp_path / "c.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "messages"), *(("x", json.dumps(c)) for c in chats)])
    assert rows(source(tmp_path / "c.csv", text_column="messages")) == expected


def test_useless_validation_data_is_refused_before_the_run(tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x" * 200, "completion": "y"}] * 2)
    with pytest.raises(UserError, match="no conversation to train on. Skipped 1 too long"):
        validation(train=path, holdout=0.5, tokenizer=tokenizer, vocab=300, seq_len=LENGTH)


def in_every_format(folder, records):
    """The CSV file is as a spreadsheet saves it."""
    table = pa.Table.from_pylist(
        [dict.fromkeys(k for r in records for k in r) | r for r in records]
    )
    pq.write_table(table, folder / "a.parquet")
    with pa.ipc.new_stream(str(folder / "a.arrow"), table.schema) as file:
        file.write_table(table)
    with open(folder / "a.csv", "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerows([["Our answers"], [name.title() for name in table.column_names]])
        for record in table.to_pylist():
            writer.writerow(
                json.dumps(v) if isinstance(v, list | dict) else v for v in record.values()
            )
    write_jsonl(folder / "a.jsonl", records)
    return [folder / f"a.{suffix}" for suffix in ("jsonl", "parquet", "arrow", "csv")]


def answers(tokenizer, rows):
    return tokenizer.decode([target for row in rows for target in row[1] if target != -100])


def test_every_format_is_obeyed_alike(source, tokenizer, tmp_path):
    records = [
        {"question": "a", "context": "b", "answer": "c", "system_prompt": "s", "label": True},
        {"messages": [user("d"), assistant("no", loss=0), user("e"), assistant("f")]},
    ]
    for path in in_every_format(tmp_path, records):
        found = rows(source(path, columns={"prompt": "question", "completion": "answer"}))
        assert tokenizer.decode(found[0][0]).startswith("<s>[INST] s\n\na\n\nb[/INST] c</s><s>")
        assert answers(tokenizer, found) == " c</s> f</s>"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "should not be imitated"),
        ({"prompt": "a", "completion": "b", "text": "a b", "label": False}, "not be imitated"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "is a preference record"),
        ({"chosen": "b", "rejected": "c"}, "is a preference record"),
        ({"text": "a", "ids": [1], "completion_mask": [0]}, "has `completion_mask`"),
    ],
)
def test_every_format_is_refused_alike(source, tmp_path, record, cause):
    for path in in_every_format(tmp_path, [record]):
        with pytest.raises(UserError, match=cause):
            source(path)


def test_text_beside_a_conversation_with_marks_is_not_used(source, tokenizer, tmp_path):
    marks = [user("a"), assistant("no", weight=0), user("b"), assistant("c")]
    records = [{"text": "x", "messages": one} for one in ([user("a"), assistant("b")], marks)]
    found = rows(source(write_jsonl(tmp_path / "a.jsonl", records)))
    assert answers(tokenizer, found) == " b</s> c</s>"


@pytest.mark.parametrize(
    "record", [{"messages": [user("a"), assistant("b", thinking="c")]}, {"chosen": "a"}]
)
@pytest.mark.usefixtures("short_rounds")
def test_a_late_record_of_a_new_kind_is_refused_at_the_start(source, tmp_path, record):
    with pytest.raises(UserError, match="a.jsonl, line 201: (has reasoning|is a preference)"):
        source(write_jsonl(tmp_path / "a.jsonl", [*numbered(200), record]))


def test_a_misspelt_column_is_refused(source, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b", "role": "c"}])
    with pytest.raises(UserError, match="data.columns.system: .* no column `rol`.*'role'"):
        source(path, columns={"system": "rol"})


def test_a_huge_conversation_is_counted_with_a_length_that_would_hold_it(source, tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "x" * 400_000, "completion": "y"}, *numbered(3)]
    )
    with pytest.raises(UserError, match=r"1 too long.*\n.*data.seq_len=4\d{5} would hold"):
        source(path)


def test_a_cursor_into_text_is_refused_for_conversations(source, tmp_path):
    text = training(write_jsonl(tmp_path / "a.jsonl", [{"text": "some text"}] * 9))
    with pytest.raises(UserError, match="the checkpoint read it as text"):
        source(write_jsonl(tmp_path / "b.jsonl", numbered(3))).seek(text.cursor())


@pytest.mark.parametrize("kind", [int, bool])
@pytest.mark.parametrize("column", ["completion_mask", "assistant_masks"])
def test_a_mask_beside_input_ids_is_obeyed(tmp_path, column, kind):
    record = {"input_ids": [20, 21, 22, 30, 31], column: [*map(kind, (0, 0, 0, 1, 1))]}
    path = in_every_format(tmp_path, [{**record, "attention_mask": [1, 1, 1, 1, 0]}] * 9)[2]
    batch = training(path, seq_len=10).read(1, 10)
    assert batch.targets.tolist() == [[-100, -100, 30, -100, -100] * 2]
