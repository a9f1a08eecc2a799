"""Data in a bucket, against the same files on a disk."""

import gzip
import shutil

import numpy as np
import pytest

from fsdp_trainer import UserError
from fsdp_trainer.cli.main import main
from fsdp_trainer.storage import remote
from tests import runs
from tests.data.helpers import cut, ids_of, jsonl, numbered, sequences, training, word_tokenizer
from tests.data.test_text_formats import parquet
from tests.data.test_token_files import megatron

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gate")]

TOKENS = {"tokenizer": None, "vocab": 1000}


@pytest.fixture
def text(tmp_path):
    (folder := tmp_path / "text").mkdir()
    (folder / ".cache").mkdir()
    documents = numbered(90)
    (folder / "part_2.jsonl").write_text(jsonl(documents[:30]))
    (folder / "part_10.jsonl.gz").write_bytes(gzip.compress(jsonl(documents[30:60]).encode()))
    (folder / "val.jsonl").write_text(jsonl(documents[60:]))
    (folder / ".cache/old.jsonl").write_text(jsonl(["never read"]))
    return folder


def test_parquet_is_read_in_ranges(bucket, tmp_path):
    (tmp_path / "a.parquet").write_bytes(parquet(numbered(90)))
    assert ids_of((bucket / "a.parquet").put(tmp_path / "a.parquet")) == ids_of(
        tmp_path / "a.parquet"
    )


@pytest.mark.parametrize("part", ["", "/", "/part_2.jsonl", "/part_*"])
def test_text_is_streamed(text, bucket, part):
    bucket.put(text)
    rows = sequences(training(f"{bucket}{part}"))
    assert rows and rows == sequences(training(f"{text}{part}"))
    assert ids_of(f"{bucket}{part}") == ids_of(f"{text}{part}")
    assert not remote.cache_folder().exists()


def test_a_failed_read_is_retried_and_a_wrong_name_is_not(gate, text, bucket, caplog):
    bucket.put(text)
    with pytest.raises(UserError, match=f"data.train: {bucket}/none.jsonl does not exist"):
        training(bucket / "none.jsonl")
    gate.refuse("GET", "part_2.jsonl", 403)
    with pytest.raises(UserError, match="part_2.jsonl: cannot be read"):
        sequences(training(bucket))
    assert "Trying again" not in caplog.text
    failures = [500, 502]
    gate.rule = lambda how, path: failures and how == "GET" and "part_2" in path and failures.pop()
    assert sequences(training(bucket)) == sequences(training(text)) and not failures


@pytest.mark.parametrize("name", ["corpus", "corpus.bin", "corpus.idx", "corpus*", ""])
def test_a_megatron_pair_is_copied_together(tmp_path, bucket, name):
    (tmp_path / "pair").mkdir()
    megatron(tmp_path / "pair/corpus.bin", ids := np.arange(1000))
    assert ids_of(bucket.put(tmp_path / "pair") / name, **TOKENS) == ids.tolist()


def test_token_files_are_copied_once_and_again_when_they_change(gate, bucket):
    def read():
        gate.open()
        rows = sequences(training(bucket, **TOKENS, repeat=False))
        return rows, sum(how == "GET" and ".bin" in path for how, path in gate.requests)

    ids = np.arange(200, dtype="<u2")
    (bucket / "a.bin").write(ids[:100].tobytes())
    (bucket / "b.bin").write(ids[100:].tobytes())
    assert read()[0] == cut(ids)
    assert read() == (cut(ids), 0)
    (bucket / "a.bin").write(ids[100:].tobytes())
    (bucket / "b.bin").delete()
    assert read()[0] == cut(ids[100:])


def test_a_prepared_folder_brings_its_tokenizer_and_may_move(tmp_path, bucket, new_machine):
    def train(source, out, *overrides, **options):
        runs.train(source, out, "model.vocab_size=256", "eval.every=100", *overrides, **options)

    words = [" ".join(f"w{2 + n * m % 100}" for n in range(30)) for m in range(100)]
    (bucket / "text.jsonl").write(jsonl(words).encode())
    tokenizer, prepared = word_tokenizer(tmp_path / "words", False), tmp_path / "prepared"
    flags = ["--tokenizer", tokenizer, "--holdout=0.2", "--shard-tokens=1000", f"--out={prepared}"]
    assert main(["prepare", str(bucket / "text.jsonl"), *flags]) == 0
    shutil.rmtree(tokenizer)
    tokens, out = (bucket / "tokens").put(prepared), bucket / "run"
    train(prepared, tmp_path / "whole")
    train(prepared, out, "train.stop_after=2")
    new_machine()
    train(tokens, out, resume=True)
    assert f"tokenizer: {tokens}/tokenizer" in (out / "config.yaml").read().decode()
    assert out.curve() == runs.curve(tmp_path / "whole").tolist()
    assert (
        out.records("eval")[0]["val_loss"]
        == runs.records(tmp_path / "whole", "eval")[0]["val_loss"]
    )

    (tokens / "train_000001.npy").delete()
    with pytest.raises(UserError, match=f"{tokens}/train_000001.npy: is missing"):
        train(tokens, tmp_path / "short")
