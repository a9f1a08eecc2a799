"""Order, epochs, lanes, held-out parts, resuming and retrying."""

import errno
import gc
import io
import json
import random
import threading
from collections import Counter

import numpy as np
import pytest

from fsdp_trainer.data import files
from fsdp_trainer.data.tokenizer import ByteTokenizer
from fsdp_trainer.errors import UserError
from tests.data.helpers import (
    cut,
    evaluated,
    ids_of,
    jsonl,
    numbered,
    packed,
    sequences,
    training,
    validation,
    write,
)
from tests.data.test_text_formats import DOCS, SAME, TEXT

MANY = numbered(400)


@pytest.fixture
def corpus(tmp_path):
    return write(tmp_path / "a.jsonl", jsonl(MANY))


class Recording(ByteTokenizer):
    def __init__(self):
        self.texts = []

    def encode(self, texts):
        self.texts += texts
        return super().encode(texts)


def test_each_epoch_has_every_document_once_in_a_new_order(corpus, small):
    orders = []
    for seed in (0, 1):
        tokenizer = Recording()
        source = training(corpus, tokenizer=tokenizer, shuffle=True, seed=seed, repeat=True)
        sequences(source, rows=50, steps=2 * len(packed(MANY)) // 400 + 1)
        orders += [tokenizer.texts[:400], tokenizer.texts[400:800]]
    assert all(sorted(order) == sorted(MANY) for order in orders)
    assert len({tuple(order) for order in orders}) == 4
    # A window holds about 20 documents, so only permuted blocks can bring late ones early.
    assert all(max(map(MANY.index, order[:40])) > 200 for order in orders)


def test_text_ends_and_tokens_repeat(tmp_path, corpus):
    np.save(tmp_path / "a.npy", np.arange(41))
    assert sequences(training(tmp_path / "a.npy"), rows=3, steps=5) == cut(range(41)) * 3
    once = cut(packed(MANY))
    source = training(corpus)
    assert sequences(source, rows=7) == once[: len(once) // 7 * 7]
    assert source.read(7, 8) is None
    assert source.tokens_per_epoch() == len(once) * 8
    longer = training(corpus, repeat=False, epochs=2)
    longer.seek(source.cursor())
    assert sequences(longer, rows=7, steps=2) == (once * 2)[len(once) // 7 * 7 :][:14]


def test_too_little_text_for_one_step_is_a_mistake(tmp_path):
    path = write(tmp_path / "a.txt", "twenty characters ..")
    with pytest.raises(UserError, match="fills 2 sequence.*takes 4.*\n.*data.repeat=true"):
        training(path).read(4, 8)
    assert len(sequences(training(path, repeat=True), rows=4, steps=2)) == 8
    with pytest.raises(UserError, match="train.global_batch"):
        training(path, repeat=True, lanes=True).read(4, 8)


def test_resuming_late_tokenises_no_more_than_a_round_of_the_past(corpus, small):
    first = training(corpus, shuffle=True, tokenizer=(earlier := Recording()))
    sequences(first, steps=len(packed(MANY)) // 8 * 9 // 10)
    second = training(corpus, shuffle=True, tokenizer=(later := Recording()))
    second.seek(json.loads(json.dumps(first.cursor())))
    assert sequences(second) == sequences(first)
    assert later.texts == earlier.texts[-len(later.texts) :]
    assert len(later.texts) < 55


def test_a_newer_cursor_is_refused(corpus):
    source = training(corpus)
    with pytest.raises(UserError, match="version 4"):
        source.seek({**source.cursor(), "version": 4})


def test_a_dropped_source_leaves_no_thread(corpus, small):
    before = set(threading.enumerate())
    source = training(corpus, repeat=True)
    source.read(1, 8)
    assert set(threading.enumerate()) - before
    del source
    gc.collect(0)
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize("name", ["a.npy", "a.jsonl"])
def test_a_row_continues_its_lane(tmp_path, corpus, name):
    ids = packed(MANY)
    np.save(tmp_path / "a.npy", ids)
    source = training(tmp_path / name, lanes=True, shuffle=True, repeat=False)
    found, lane = sequences(source, rows=3), len(ids) // 3
    assert len(found) // 3 >= (lane - 1) // 8
    for row in range(3):
        assert found[row::3] == cut(ids[row * lane :])[: len(found) // 3]
    again = training(tmp_path / name, lanes=True)
    again.seek(source.cursor())
    with pytest.raises(UserError, match="train.global_batch"):
        again.read(4, 8)


def test_lanes_over_a_long_stream_lose_nothing_between_rounds(corpus, small):
    ids, found = packed(MANY), sequences(training(corpus, lanes=True), rows=3)
    rounds = len(ids) // (3 * 104)
    expected = np.array(cut(ids)[: rounds * 39]).reshape(rounds, 3, 13, 9).swapaxes(1, 2)
    assert found[: rounds * 39] == expected.reshape(-1, 9).tolist()


def documents(ids):
    return bytes(ids).decode().split("\0")[:-1]


@pytest.mark.parametrize("blocks", [False, True])
def test_held_out_records_are_spread_and_never_trained_on(corpus, request, blocks):
    if blocks:
        request.getfixturevalue("small")
    held = documents(evaluated(validation(train=corpus, holdout=0.1)))
    assert 30 <= len(held) <= 50
    assert {MANY.index(text) // 100 for text in held} == {0, 1, 2, 3}
    for seed in (1, 2):
        tokenizer = Recording()
        sequences(training(corpus, tokenizer=tokenizer, holdout=0.1, shuffle=True, seed=seed))
        assert sorted(tokenizer.texts + held) == sorted(MANY)


@pytest.mark.parametrize("blocks", [False, True])
def test_held_out_running_text(tmp_path, request, blocks):
    if blocks:
        request.getfixturevalue("small")
    words = [f"w{index}" for index in range(2000)]
    path, tokenizer = write(tmp_path / "a.txt", " ".join(words)), Recording()
    held = bytes(evaluated(validation(train=path, holdout=0.2)))[:-1].decode().split()
    sequences(training(path, tokenizer=tokenizer, holdout=0.2, shuffle=True))
    assert 300 < len(held) < 420
    assert Counter(" ".join(tokenizer.texts).split() + held) == Counter(words)


def test_pydoc_holds_out_no_paragraph_that_it_trains_on():
    source = training("pydoc", tokenizer=(tokenizer := Recording()), holdout=0.05)
    count = source.tokens_per_epoch()
    held = bytes(evaluated(validation(train="pydoc", holdout=0.05))).decode().replace("\0", "")
    assert 0.03 < len(held) / count < 0.08 and count > 250_000
    trained = set("".join(tokenizer.texts).split("\n\n"))
    assert not [text for text in held.split("\n\n") if len(text) > 20 and text in trained]


def test_text_needs_a_tokenizer_that_fits(corpus):
    with pytest.raises(UserError, match="data.tokenizer is not set"):
        training(corpus, tokenizer=None)
    with pytest.raises(UserError, match="model.vocab_size to 256"):
        training(corpus, vocab=128).read(1, 8)


class Flaky(io.RawIOBase):
    def __init__(self, path, fails):
        with open(path, "rb") as file:
            self.file, self.fails = io.BytesIO(file.read()), fails
        self.seek, self.tell = self.file.seek, self.file.tell

    def readable(self):
        return True

    def seekable(self):
        return True

    def readinto(self, buffer):
        if self.fails():
            raise OSError(errno.EIO, "Input/output error")
        data = self.file.read(min(len(buffer), 100))
        buffer[: len(data)] = data
        return len(data)


@pytest.mark.parametrize(
    "name", ["plain.jsonl", "array.json", "a.jsonl.gz", "frames.jsonl.zst", "plain.csv", "a.txt"]
)
def test_passing_read_errors_lose_and_repeat_nothing(tmp_path, small, monkeypatch, caplog, name):
    path, rng = write(tmp_path / name, SAME.get(name, TEXT)), random.Random(31)
    expected = sequences(training(path, shuffle=True))
    monkeypatch.setattr("fsdp_trainer.data.files.RETRY_SECONDS", [0] * 500)
    monkeypatch.setattr(
        files, "open_raw", lambda path: io.BufferedReader(Flaky(path, lambda: rng.random() < 0.08))
    )
    assert sequences(training(path, shuffle=True)) == expected
    assert "Trying again" in caplog.text


def test_a_lasting_read_error_keeps_the_cursor(corpus, small, monkeypatch):
    source, down = training(corpus), threading.Event()
    monkeypatch.setattr(files, "open_raw", lambda path: io.BufferedReader(Flaky(path, down.is_set)))
    found = sequences(source, rows=5, steps=3)
    down.set()
    with pytest.raises(UserError, match="after 4 tries"):
        while True:
            found += sequences(source, rows=5, steps=1)
    down.clear()
    found += sequences(source, rows=5)
    assert found == cut(packed(MANY))[: len(found)] and len(found) > len(packed(MANY)) // 8 - 6


@pytest.mark.parametrize("name", ["plain.parquet", "a.jsonl.gz", "frames.jsonl.zst", "plain.csv"])
def test_remote_files_over_a_connection_that_drops(small, monkeypatch, name):
    """fsspec's in-memory file system stands in for the hub's."""
    from fsspec.implementations.memory import MemoryFileSystem
    from fsspec.spec import AbstractBufferedFile

    content = SAME[name] if isinstance(SAME[name], bytes) else SAME[name].encode()
    rng, drops = random.Random(1), []

    class Dropping(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            if rng.random() < 0.2:
                drops.append(start)
                raise RuntimeError("peer closed the connection")
            return content[start:end]

    def opened(system, path, *args, **kwargs):
        return Dropping(system, path, size=len(content), cache_type="none")

    monkeypatch.setattr(MemoryFileSystem, "store", {})
    for part in ("1", "2"):
        MemoryFileSystem().pipe(f"/corpus/{part}{name}", content)
    monkeypatch.setattr(MemoryFileSystem, "_open", opened)
    monkeypatch.setattr("fsdp_trainer.data.files.RETRY_SECONDS", [0] * 500)
    assert ids_of("memory://corpus/*") == packed(DOCS) * 2
    assert drops


CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/a*}
  - {split: validation, path: small/b*}
  - {split: extra, path: small/c*}
- config_name: large
  data_files: large/*
---
"""


def test_a_data_set_by_subset_and_split(tmp_path, monkeypatch):
    """A local folder with a data set card goes through `datasets` just as a hub name does."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    root = tmp_path / "set"
    for index, name in enumerate(["small/a1", "small/a2", "small/b", "small/c", "large/a"]):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write(root / f"{name}.jsonl", jsonl(MANY[index * 10 :][:10]))
    write(root / "README.md", CARD)
    assert sequences(training(root, subset="small")) == cut(packed(MANY[:20]))
    assert sequences(training(root, subset="small", split="extra")) == cut(packed(MANY[30:40]))
    assert sequences(training(root, subset="large")) == cut(packed(MANY[40:50]))
    assert evaluated(validation(train=root, subset="small")) == packed(MANY[20:30])
    assert ids_of(root, subset="small", val_split="extra") == packed(MANY[30:40])
    with pytest.raises(UserError, match="data.split.*train, validation, extra"):
        training(root, subset="small", split="other")
    with pytest.raises(UserError, match="medium.*small"):
        training(root, subset="medium")


def test_only_what_could_be_a_hub_name_is_looked_up(tmp_path, monkeypatch):
    asked = []

    def info(api, name, revision, expand):
        asked.append((name, revision))
        raise FileNotFoundError("no such data set")

    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", info)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for typo in ("data/trian", "corpus.txt", "./corpus", "shards/*.bin"):
        with pytest.raises(UserError, match="Check the path"):
            training(typo)
    with pytest.raises(UserError, match="not a file or folder.*no such data set"):
        training("owner/name", subset="small", revision="v2")
    assert asked == [("owner/name", "v2")]
