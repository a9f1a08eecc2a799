"""`prepare`, and the tokenizers that it records."""

import errno
import json
import resource
import shutil
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import pytest

from fsdp_trainer.cli.main import main
from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.data import load_tokenizer, recorded_tokenizer
from fsdp_trainer.data import prepare as preparing
from fsdp_trainer.data.prepare import prepare
from fsdp_trainer.data.tokenizer import ByteTokenizer, identity
from fsdp_trainer.errors import UserError
from tests.data.helpers import (
    BYTES,
    evaluated,
    ids_of,
    jsonl,
    numbered,
    packed,
    training,
    validation,
)

DOCS = numbered(300)


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl(DOCS).encode())
    return str(tmp_path / "a.jsonl")


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    """GPT-2's kind, with a BOS, and saved with truncation and padding that we must not apply."""
    from tokenizers import ByteLevelBPETokenizer, processors
    from transformers import PreTrainedTokenizerFast

    model = ByteLevelBPETokenizer()
    model.train_from_iterator(DOCS, 400, special_tokens=["<s>", "</s>"], show_progress=False)
    model.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    model.enable_truncation(4)
    model.enable_padding(length=64)
    folder = tmp_path_factory.mktemp("bpe")
    model.save(str(folder / "tokenizer.json"))
    file = str(folder / "tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file=file, eos_token="</s>").save_pretrained(folder)
    return str(folder)


def stored(folder, split="train"):
    return np.concatenate([np.load(path) for path in sorted(folder.glob(f"{split}_*.npy"))])


def reference(folder, texts, bos=True):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = tokenizer(texts, add_special_tokens=bos, truncation=False, padding=False).input_ids
    return [token for row in rows for token in [*row, tokenizer.eos_token_id]]


def test_transformers_reads_the_saved_byte_tokenizer(tmp_path):
    from transformers import AutoTokenizer, LlamaConfig

    text = " Ā <0x80> naïve \0 東京 🙂 , it 's\r\n" + "".join(map(chr, range(1, 300)))
    BYTES.save(str(tmp_path))
    LlamaConfig().save_pretrained(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(text).input_ids == BYTES.encode([text])[0].tolist() == list(text.encode())
    assert theirs.decode(list(text.encode())) == BYTES.decode(text.encode()) == text
    assert (len(theirs), theirs.eos_token_id) == (256, 0)
    assert isinstance(load_tokenizer(str(tmp_path)), ByteTokenizer)
    theirs.save_pretrained(tmp_path / "again")
    assert isinstance(load_tokenizer(str(tmp_path / "again")), ByteTokenizer)


def test_the_byte_tokenizer_keeps_a_chat_template_and_its_identity(tmp_path):
    tokenizer = load_tokenizer("bytes")
    tokenizer.pretrained.chat_template = "{{ messages[0].content }}"
    tokenizer.save(str(tmp_path))
    again = load_tokenizer(str(tmp_path))
    assert again.pretrained.chat_template == "{{ messages[0].content }}"
    assert identity(again) == identity(BYTES)


def test_identity_is_by_content(tmp_path, bpe):
    load_tokenizer(bpe).save(str(tmp_path))
    assert identity(load_tokenizer(str(tmp_path))) == identity(load_tokenizer(bpe))
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = saved["model"]["vocab"]
    vocab["~"], vocab["^"] = vocab["^"], vocab["~"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    assert identity(load_tokenizer(str(tmp_path))) != identity(load_tokenizer(bpe))


def test_folders_without_a_usable_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    for name in (tmp_path, tmp_path / "missing"):
        with pytest.raises(UserError, match="data.tokenizer"):
            load_tokenizer(str(name))


def test_a_tokenizer_runs_no_code_unasked(tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="trust_remote_code"):
        load_tokenizer(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_pieces_of_a_long_text_tokenise_as_the_whole_does(tmp_path, small, bpe):
    text = "\n\n".join(DOCS)
    (tmp_path / "a.txt").write_bytes(text.encode())
    (tmp_path / "a.jsonl").write_bytes(jsonl([text]).encode())
    for name in ("a.txt", "a.jsonl"):
        found = ids_of(tmp_path / name, tokenizer=load_tokenizer(bpe), vocab=400)
        assert found == reference(bpe, [text])


def test_the_command_writes_what_transformers_gives(tmp_path, corpus, small, bpe, capsys):
    (tmp_path / "val.txt").write_text("held out")
    out = tmp_path / "my tokens"
    words = [corpus, str(tmp_path / "val.txt"), "--tokenizer", bpe, "--out", str(out)]
    assert main(["prepare", *words, "--shard-tokens", "1k"]) == 0
    expected = reference(bpe, DOCS)
    assert f"train: {len(expected):,} tokens (uint16), 300 doc" in capsys.readouterr().out
    assert stored(out).tolist() == expected and len(np.load(out / "train_000001.npy")) == 1000
    assert main(["prepare", *words, "--holdout", "2"]) == 2

    moved = shutil.move(out, tmp_path / "moved")
    tokenizer = load_tokenizer(recorded_tokenizer(DataConfig(train=str(moved))))
    keys = {"tokenizer": tokenizer, "vocab": 400}
    assert training(moved, **keys).read(1, 8).inputs.tolist() == [expected[:8]]
    assert evaluated(validation(train=moved, **keys)) == reference(bpe, ["held out"])
    for spec in (moved, moved / "train_000001.npy"):
        with pytest.raises(UserError, match="was prepared with the tokenizer"):
            training(spec, vocab=400)
    assert recorded_tokenizer(DataConfig(train=corpus)) is None


@pytest.mark.parametrize(
    ("size", "dtype"), [(256, "u1"), (257, "u2"), (65536, "u2"), (65537, "u4")]
)
def test_the_integer_type_is_wide_enough(tmp_path, corpus, monkeypatch, size, dtype):
    tokenizer = ByteTokenizer()
    tokenizer.vocab_size, tokenizer.eos_id = size, size - 1
    monkeypatch.setattr(preparing, "load_tokenizer", lambda *_: tokenizer)
    prepare([corpus], "wide", tmp_path / "out")
    ids = stored(tmp_path / "out")
    assert ids.dtype == dtype and ids[-1] == size - 1


def test_holdout_matches_streaming(tmp_path, corpus):
    prepare([corpus], "bytes", tmp_path / "out", holdout=0.1)
    held = evaluated(validation(train=corpus, holdout=0.1))
    assert stored(tmp_path / "out", "val").tolist() == held == packed(DOCS[::10])
    assert stored(tmp_path / "out").tolist() == packed(t for t in DOCS if t not in DOCS[::10])
    assert recorded_tokenizer(DataConfig(train=str(tmp_path / "out"))) == "bytes"


@pytest.mark.parametrize("commits", [0, 1e9])
def test_it_carries_on_after_interruptions(tmp_path, corpus, small, monkeypatch, commits):
    monkeypatch.setattr(preparing, "COMMIT_SECONDS", commits)
    out, counts = tmp_path / "out", []

    def progress(split, done, tokens):
        counts.append(tokens)
        if len(counts) in (1, 9, 30):
            raise KeyboardInterrupt
        if len(counts) == 55:
            raise OSError(errno.ENOSPC, "No space left on device")

    def run():
        return prepare([str(tmp_path)], "bytes", out, shard_tokens=700, progress=progress)

    for error in (KeyboardInterrupt, KeyboardInterrupt, KeyboardInterrupt, UserError):
        with pytest.raises(error):
            run()
        with pytest.raises(UserError, match="has not finished"):
            training(out)
    assert run().splits["train"].documents == 300
    assert stored(out).tolist() == packed(DOCS)
    assert (counts == sorted(counts)) == (commits == 0)
    finished = len(counts)
    assert run().complete and len(counts) == finished


def test_refusals(tmp_path, corpus, bpe):
    out = tmp_path / "out"
    hold = "import fcntl; fcntl.lockf(f := open('.lock', 'a'), fcntl.LOCK_EX); print(); input()"
    out.mkdir()
    with Popen([sys.executable, "-Suc", hold], cwd=out, stdin=PIPE, stdout=PIPE) as other:
        other.stdout.readline()
        with pytest.raises(UserError, match="another `prepare`"):
            prepare([corpus], "bytes", out)
        other.communicate(b"\n")
    prepare([corpus], "bytes", out, shard_tokens=1000)
    with pytest.raises(UserError, match="another --tokenizer"):
        prepare([corpus], bpe, out, shard_tokens=1000)
    with pytest.raises(UserError, match="another INPUT"):
        prepare(["pydoc"], "bytes", out, shard_tokens=1000)
    with pytest.raises(UserError, match="holds tokens already"):
        prepare([str(out / "train_000000.npy")], "bytes", tmp_path / "other")
    (out / "train_000002.npy").unlink()
    with pytest.raises(UserError, match="train_000002.npy: is missing"):
        training(out)
    manifest = out / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 3', '"version": 4'))
    with pytest.raises(UserError, match="version 4"):
        training(out)
    manifest.write_text(manifest.read_text()[:99])
    with pytest.raises(UserError, match="damaged"):
        training(out)
    manifest.unlink()
    with pytest.raises(UserError, match="already holds"):
        prepare([corpus], "bytes", out)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_overwrites_no_file_that_it_did_not_write(tmp_path, corpus, bpe):
    out = tmp_path / "out"
    shutil.copytree(bpe, out / "tokenizer")
    (out / ".lock").write_text("the user's")
    before = contents(out)
    with pytest.raises(UserError, match="already holds tokenizer"):
        prepare([corpus], "bytes", out)
    assert contents(out) == before
    prepare([corpus], str(out / "tokenizer"), out)
    assert contents(out).items() > before.items()
    np.save(out / "train_000001.npy", [1, 2, 3])
    before = contents(out)
    prepare([corpus], bpe, out)
    assert contents(out) == before


def test_a_full_disk_while_the_tokenizer_is_saved(tmp_path, corpus, bpe):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        with pytest.raises(UserError, match="out: cannot be written: File too large"):
            prepare([corpus], bpe, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "out/tokenizer").exists()
    assert prepare([corpus], bpe, tmp_path / "out").complete
    assert identity(load_tokenizer(str(tmp_path / "out/tokenizer"))) == identity(
        load_tokenizer(bpe)
    )


def test_a_lone_tokenizer_file(tmp_path, bpe):
    text = Path(bpe, "tokenizer.json").read_text()
    (tmp_path / "own.json").write_text(text)
    (tmp_path / "tokenizer.json").write_text(text)
    for name in ("", "tokenizer.json", "own.json"):
        assert identity(load_tokenizer(str(tmp_path / name))) == identity(load_tokenizer(bpe))
    (tmp_path / "tokenizer.json").write_text(text.replace("</s>", "<stop>"))
    with pytest.raises(UserError, match='ends a document.\n.*"eos_token".*tokenizer_config.json'):
        load_tokenizer(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<stop>"}')
    assert load_tokenizer(str(tmp_path)).eos_id == 1
