"""Bits per byte against the length of the text itself, and the report that compares runs."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from fsdp_trainer.contracts import IGNORE, Batch
from fsdp_trainer.data.text_bytes import TextBytes
from fsdp_trainer.data.tokenizer import load_tokenizer
from fsdp_trainer.reporting.document import Table
from fsdp_trainer.reporting.runs import LoggedRun, describe_runs, read_run
from fsdp_trainer.training import builder
from fsdp_trainer.training.builder.checkpoints import best_checkpoint
from tests import runs

TEXTS = ["The naïve fox,  東京 🙂\n\tand Straße.", "東京 is <0x41> or \ufffd .", "a"]
CORPUS = ["The naïve fox and the dog, 東 is or. " * 3, "🙁 😀 😁 亰 亱"]


def make_tokenizer(kind, folder):
    if kind == "bytes":
        return load_tokenizer("bytes")
    core, options = Tokenizer(models.BPE(unk_token="<unk>")), {"vocab_size": 60}
    if kind.startswith("byte-level"):
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind.endswith("spaced"))
        core.decoder = decoders.ByteLevel()
        options = {"vocab_size": 290, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    specials = ["<unk>", "<s>", "</s>"]
    core.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=specials, **options))
    if kind == "sentencepiece":
        saved = json.loads(core.to_str())
        first = len(saved["model"]["vocab"])
        saved["model"]["vocab"] |= {f"<0x{byte:02X}>": first + byte for byte in range(256)}
        saved["model"]["byte_fallback"] = True
        core = Tokenizer.from_str(json.dumps(saved))
    roles = dict(zip(("unk_token", "bos_token", "eos_token"), specials, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=core, **roles).save_pretrained(folder)
    return load_tokenizer(str(folder))


def batch_of(tokenizer):
    ids = [tokenizer.eos_id]
    for text in tokenizer.encode(TEXTS):
        ids += [*([tokenizer.bos_id] if tokenizer.bos_id else []), *text.tolist(), tokenizer.eos_id]
    return Batch(torch.tensor([[*ids[:-1], 5]]), torch.tensor([[*ids[1:], IGNORE]]))


@pytest.mark.parametrize("kind", ["bytes", "byte-level", "byte-level-spaced", "sentencepiece"])
def test_the_bytes_are_the_texts_wherever_rows_cut_it(kind, tmp_path):
    tokenizer = make_tokenizer(kind, tmp_path)
    count, batch = TextBytes(tokenizer), batch_of(tokenizer)
    assert count(batch) == len("".join(TEXTS).encode())
    columns = zip(batch.inputs.split(1, 1), batch.targets.split(1, 1), strict=True)
    assert sum(count(Batch(*column)) for column in columns) == count(batch)


def test_an_unknown_token_has_no_known_text(tmp_path):
    tokenizer = make_tokenizer("lossy", tmp_path)
    assert math.isnan(TextBytes(tokenizer)(batch_of(tokenizer)))


def test_a_run_logs_it_only_if_it_knows_the_text(tmp_path):
    text, data = "naïve 東京 🙂 " * 9, tmp_path / "text.jsonl"
    data.write_text(f"{json.dumps({'text': text})}\n" * 3)
    words = ["eval.every=4", "data.repeat=true", "model.vocab_size=256"]
    copy = shutil.copy(data, tmp_path / "train.jsonl")
    runs.train(copy, tmp_path / "text", *words, f"data.val={data}", "data.tokenizer=bytes")
    (row,) = runs.records(tmp_path / "text", "eval")
    losses, targets = builder.load(str(tmp_path / "text")).losses()
    size = 3 * len(text.encode()) - 1  # The first byte is no target, and each EOS is one.
    assert targets == size + 3
    assert row["val_bits_per_byte"] == pytest.approx(row["val_loss"] * targets / size / math.log(2))
    assert losses["val_bits_per_byte"] == pytest.approx(row["val_bits_per_byte"])

    ids = runs.write_tokens(tmp_path / "ids.npy", 500)
    runs.train(
        runs.write_tokens(tmp_path / "train.npy"), tmp_path / "ids", *words, f"data.val={ids}"
    )
    assert "val_bits_per_byte" not in runs.records(tmp_path / "ids", "eval")[0]


def test_the_report_gives_the_best_step_the_sources_and_the_tasks():
    rows = [
        {"val_loss": loss, "val_loss/code": loss + 1, "task/piqa/acc": step / 100}
        | {"kind": "eval", "step": step, "tokens": step}
        for step, loss in [(10, 3.0), (20, 2.0), (30, 2.5)]
    ]
    blocks = describe_runs([LoggedRun("a", rows, {}), LoggedRun("b", [], {})])
    (table,) = [b for b in blocks if isinstance(b, Table) and b.columns[0] == "Measure"]
    assert {row[0]: row[1] for row in table.rows} == {
        "Best step": "20",
        "Best validation loss": "2.0000",
        "Loss on code": "3.5000",
        "piqa/acc": "0.3000",
    }


def test_the_report_dates_a_score_that_later_evaluations_lack():
    rows = [{"kind": "eval", "step": 10, "val_loss": 3.0, "task/piqa/acc": 0.5}]
    rows.append({"kind": "eval", "step": 20, "val_loss": 2.0})
    blocks = describe_runs([LoggedRun("a", rows, {})])
    (table,) = [b for b in blocks if isinstance(b, Table) and b.columns[0] == "Measure"]
    assert ["piqa/acc", "0.5000 at step 10"] in table.rows


def test_the_reports_best_step_is_exports_after_the_validation_data_changes(tmp_path):
    data, run = runs.write_tokens(tmp_path / "train.npy"), tmp_path / "run"
    np.save(tmp_path / "easy.npy", np.zeros(100, np.uint16))
    np.save(tmp_path / "hard.npy", np.arange(30, 130, dtype=np.uint16))
    words = ["eval.every=1", "checkpoint.every=1", "checkpoint.keep=0"]
    runs.train(data, run, *words, f"data.val={tmp_path}/easy.npy", "train.stop_after=2")
    runs.train(data, run, *words, f"data.val={tmp_path}/hard.npy", resume=True)
    losses = [row["val_loss"] for row in runs.records(run, "eval")]
    assert min(losses[:2]) < min(losses[2:])
    best = read_run(run).best
    assert best["val_loss"] == min(losses[2:])
    assert best_checkpoint(str(run)).endswith(f"step-{best['step']:08d}")
