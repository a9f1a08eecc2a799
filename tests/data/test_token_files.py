"""Each token layout, written here as its own tools write it."""

import json
import os
import shutil
import struct

import numpy as np
import psutil
import pytest
import torch

from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.data import load_tokenizer, open_training
from fsdp_trainer.errors import UserError
from tests.data.helpers import cut, evaluated, ids_of, sequences, training, validation

IDS = np.random.default_rng(0).integers(0, 50_000, 203)
TOKENS = {"tokenizer": None, "vocab": 200_000}


def llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    path.write_bytes(header.tobytes() + np.asarray(ids, dtype).tobytes())


def megatron(path, ids, code=4, dtype="<i4"):
    path.write_bytes(np.asarray(ids, dtype).tobytes())
    lengths = np.array([len(ids) // 3, len(ids) - len(ids) // 3], "<i4")
    offsets = np.array([0, lengths[0] * np.dtype(dtype).itemsize], "<i8")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3)
    index = head + lengths.tobytes() + offsets.tobytes() + np.arange(3, dtype="<i8").tobytes()
    path.with_suffix(".idx").write_bytes(index)


LAYOUTS = {
    "nanogpt.bin": lambda path, ids: ids.astype("<u2").tofile(path),
    "llmc.bin": llmc,
    "llmc32.bin": lambda path, ids: llmc(path, ids, 20240801, 7, "<u4"),
    "megatron.bin": megatron,
    "megatron16.bin": lambda path, ids: megatron(path, ids, 8, "<u2"),
    "megatron64.bin": lambda path, ids: megatron(path, ids, 5, "<i8"),
    "uint16.npy": lambda path, ids: np.save(path, ids.astype("u2")),
    "big_endian.npy": lambda path, ids: np.save(path, ids.astype(">i4")),
    "shard_gpu0.pt": lambda path, ids: torch.save(torch.tensor(ids), path),
    "view.pt": lambda path, ids: torch.save(torch.tensor([7, 7, *ids, 7]).int()[2:-1], path),
    "dict.pt": lambda path, ids: torch.save({"tokens": torch.tensor(ids), "n": 1}, path),
    "old.pt": lambda path, ids: torch.save(
        torch.tensor(ids), path, _use_new_zipfile_serialization=False
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_follows_the_sequence_rule(tmp_path, name, reads_unzipped_pickles):
    LAYOUTS[name](tmp_path / name, IDS)
    if name == "old.pt" and not reads_unzipped_pickles:
        with pytest.raises(UserError, match="before zip archives"):
            training(tmp_path / name, **TOKENS)
        return
    source = training(tmp_path / name, repeat=False, **TOKENS)
    assert sequences(source, rows=5) == cut(IDS)
    assert source.tokens_per_epoch() == 200
    assert ids_of(tmp_path, **TOKENS) == IDS.tolist()


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_truncated_file_is_named(tmp_path, name):
    LAYOUTS[name](tmp_path / name, IDS)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 25)
    with pytest.raises(UserError, match=name):
        training(tmp_path, **TOKENS)


def test_megatron_by_prefix_or_index(tmp_path):
    megatron(tmp_path / "corpus.bin", IDS)
    for name in ("corpus", "corpus.idx"):
        assert ids_of(tmp_path / name, **TOKENS) == IDS.tolist()


@pytest.mark.parametrize("dtype", ["uint32", "int64"])
def test_wide_ids_with_no_header_are_not_misread(tmp_path, dtype):
    (IDS * 3).astype(dtype).tofile(tmp_path / "wide.bin")
    with pytest.raises(UserError, match=f"data.token_type={dtype}"):
        training(tmp_path, **TOKENS)
    assert ids_of(tmp_path, token_type=dtype, **TOKENS) == (IDS * 3).tolist()


def test_thousands_of_shards_in_numeric_order_hold_no_file_open(tmp_path):
    ids = np.arange(4, 6004)
    for index, part in enumerate(np.split(ids, 2000)):
        part.astype("<u2").tofile(tmp_path / f"shard_{index}.bin")
    (tmp_path / "shard_77_empty.bin").touch()
    before = psutil.Process().num_fds()
    source = training(tmp_path, repeat=False, **TOKENS)
    assert sequences(source) == cut(ids)
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize(
    ("train", "val", "specs"),
    [
        ("train.bin", "val.bin", ["", "train.bin", "*.bin"]),
        ("fw_train_000001.bin", "fw_val_000000.bin", ["", "fw_train_*", "fw_train_000001.bin"]),
        ("train/0.bin", "validation/0.bin", ["", "train", "train/*.bin", "**/*.bin"]),
    ],
)
def test_validation_files_are_told_by_name(tmp_path, train, val, specs):
    root = tmp_path / "test" / "mes données"
    for name, ids in ((train, IDS[:100]), (val, IDS[100:]), ("x_test.bin", IDS[:9])):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        ids.astype("<u2").tofile(root / name)
    (root / "input.txt").write_text("the text that the tokens came from")
    for spec in specs:
        source = training(root / spec, repeat=False, holdout=0.5, **TOKENS)
        assert sequences(source) == cut(IDS[:100])
        assert evaluated(validation(train=root / spec, **TOKENS)) == IDS[100:].tolist()


def test_a_validation_file_inside_the_training_folder_is_not_trained_on(tmp_path):
    np.save(tmp_path / "a.npy", IDS[:100])
    np.save(tmp_path / "b.npy", IDS[100:])
    source = training(tmp_path, val=str(tmp_path / "b.npy"), repeat=False, **TOKENS)
    assert sequences(source) == cut(IDS[:100])


def test_holdout_is_the_tail(tmp_path):
    np.save(tmp_path / "a.npy", IDS[:200])
    keys = {"holdout": 0.25, "repeat": False, **TOKENS}
    assert sequences(training(tmp_path, **keys)) == cut(IDS[:150])
    assert sequences(training(tmp_path, **keys | {"holdout": 0})) == cut(IDS[:200])
    assert evaluated(validation(train=tmp_path, **keys)) == IDS[150:200].tolist()
    assert validation(train=tmp_path, **TOKENS) is None
    assert validation(**TOKENS) is None


@pytest.mark.parametrize("bad", [256, -1])
def test_an_id_outside_the_vocabulary_names_its_file(tmp_path, monkeypatch, bad):
    np.save(tmp_path / "a.npy", np.ones(50, int))
    np.save(tmp_path / "b.npy", np.array([1] * 40 + [bad] + [1] * 9))
    with pytest.raises(UserError, match=rf"b\.npy: holds the token id {bad}"):
        training(tmp_path)
    monkeypatch.setattr("fsdp_trainer.data.tokens._CHECKED_AT_START", 8)
    source = training(tmp_path)
    with pytest.raises(UserError, match=r"b\.npy"):
        sequences(source)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickles_do_not_run(tmp_path):
    payload = MakesFolder(tmp_path / "ran")
    torch.save(payload, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([payload], object))
    for name in ("a.pt", "a.npy"):
        with pytest.raises(UserError, match="pickle"):
            training(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", lambda path: np.save(path, np.ones(50)), "float64"),
        ("a.npy", lambda path: np.save(path, np.ones((5, 10), int)), "one dimension"),
        ("a.npy", lambda path: np.save(path, np.ones(5, int)), "has 5 tokens"),
        ("a.pt", lambda path: torch.save(torch.arange(99)[::2], path), "one run"),
        ("a.pt", lambda path: torch.save([1, 2], path), "list"),
        ("a.bin", lambda path: llmc(path, IDS, version=2), "version 2"),
        ("a.bin", lambda path: path.touch(), "is empty"),
        ("a.bin", lambda path: path.write_text("version https://git-lfs.github.com/"), "LFS"),
        ("a.bin", lambda path: None, "does not exist"),
    ],
)
def test_refusals(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(UserError, match=message):
        training(tmp_path / name).read(1, 8)


def test_fingerprint_follows_content_not_place(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    np.save(tmp_path / "a/x.npy", IDS)
    first = training(tmp_path / "a", **TOKENS).fingerprint()
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    monkeypatch.chdir(tmp_path)
    assert training("./a/../b/*.npy", **TOKENS).fingerprint() == json.loads(json.dumps(first))
    np.save("b/x.npy", np.where(np.arange(len(IDS)) == 100, 1, IDS))
    second = training("b", **TOKENS).fingerprint()
    assert [key for key in first if first[key] != second[key]] == ["data.train"]


@pytest.mark.parametrize("fixed", [False, True])
def test_save_to_disk_labels_padding_and_rows(tmp_path, fixed):
    import datasets

    rng = np.random.default_rng(1)
    rows = [rng.integers(1, 256, 5 if fixed else rng.integers(0, 9)) for _ in range(1200)]
    columns = {
        "input_ids": rows,
        "labels": [np.where(row % 3 == 0, -100, row // 2) for row in rows],
        "attention_mask": [(row % 5 > 0).astype(int) for row in rows],
    }
    kind = datasets.List(datasets.Value("int32"), length=5 if fixed else -1)
    data = datasets.Dataset.from_dict(columns, datasets.Features(dict.fromkeys(columns, kind)))
    parts = {"train": data, "validation": data.select(range(10, 20))}
    datasets.DatasetDict(parts).save_to_disk(tmp_path, num_shards={"train": 2, "validation": 1})

    ids, labels, mask = (np.concatenate(column) for column in columns.values())
    within = np.concatenate([np.arange(len(row)) for row in rows])
    count = (len(ids) - 1) // 8 * 8
    for path in (tmp_path, tmp_path / "train"):
        batch = training(path, tokenizer=None, isolate_documents=True).read(count // 8, 8)
        assert batch.inputs.flatten().tolist() == ids[:count].tolist()
        assert batch.targets.flatten().tolist() == np.where(mask, labels, -100)[1:][:count].tolist()
        expected = np.minimum(within[:count], np.arange(count) % 8)
        assert batch.positions.flatten().tolist() == expected.tolist()
        (held,) = validation(train=path, tokenizer=None).batches(1, 99, None)
        val = np.concatenate(rows[10:20])
        assert held.inputs[0, : len(val)].tolist() == val.tolist()


def test_save_to_disk_labels_must_match_their_ids(tmp_path):
    import datasets

    for name, labels in (("short", [[1], [2, 3, 4]]), ("classes", [0, 1])):
        columns = {"input_ids": [[1, 2], [3, 4]], "labels": labels}
        datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / name)
        with pytest.raises(UserError, match="labels"):
            training(tmp_path / name)


def test_isolation_needs_to_know_the_end_of_a_document(tmp_path):
    np.save(tmp_path / "a.npy", [5, 5, 0, 5, 0, 0, 5, 5, 5])
    with pytest.raises(UserError, match="data.tokenizer"):
        training(tmp_path, tokenizer=None, isolate_documents=True)
    batch = training(tmp_path, isolate_documents=True).read(1, 8)
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1, 0, 0, 1]]
    assert training(tmp_path).read(1, 8).positions is None


def test_no_corpus_file_is_left_out_in_silence(tmp_path, caplog):
    for name in ("dataset_2.json", "eval_tips.txt", "dataset_info.json"):
        (tmp_path / name).write_text(f'[{{"text": "{name} is long enough"}}]')
    config = DataConfig(train=str(tmp_path), seq_len=14, shuffle=False)
    reading = {"seed": 0, "lanes": False, "epochs": None}
    caplog.set_level("INFO")
    data = open_training(config, tokenizer=load_tokenizer("bytes"), vocab_size=256, **reading)
    assert bytes(data.read(1, 14).inputs[0].tolist()) == b"dataset_2.json"
    assert "despite their names: eval_tips.txt" in caplog.text
    assert "metadata: dataset_info.json" in caplog.text


@pytest.mark.parametrize("kind", [int, bool, float])
def test_a_token_is_a_target_only_under_every_mask(tmp_path, kind):
    import datasets

    rng = np.random.default_rng(2)
    ids, answer, real = rng.integers(1, 256, (13, 5)), *(rng.random((2, 13, 5)) < 0.7)
    columns = {"completion_mask": answer.astype(kind), "attention_mask": real.astype(int)}
    datasets.Dataset.from_dict({"input_ids": ids, **columns}).save_to_disk(tmp_path)
    targets = training(tmp_path).read(8, 8).targets
    assert targets.flatten().tolist() == np.where(answer & real, ids, -100).flatten()[1:].tolist()
