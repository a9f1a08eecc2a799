"""The data that cases read, made once in the suite's scratch folder."""

from __future__ import annotations

import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from fsdp_trainer.bench.suite import Case
from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError
from fsdp_trainer.tensors import derive_seed

_PIECE = 1 << 22
_STREAM_COPIES = 20


def _vocabulary(config: Config) -> int:
    if config.model.kind == "hf":
        from fsdp_trainer.build import build_model

        return int(config.model.config.get("vocab_size") or build_model(config).vocab_size)
    if size := getattr(config.model, "vocab_size", None):
        return int(size)
    raise UserError("model.vocab_size: generated data needs it. Add it to the case's `set`.")


def _synthetic(folder: Path, vocabulary: int, count: int) -> Path:
    """Uniform tokens. A longer file begins with a shorter one."""
    path = folder / f"synthetic-{vocabulary}-{count}.npy"
    if not path.exists():
        tokens = np.lib.format.open_memmap(path, "w+", np.int32, (count,))
        random = np.random.default_rng(0)
        for piece in np.split(tokens, range(_PIECE, count, _PIECE)):
            piece[:] = random.integers(vocabulary, size=len(piece), dtype=np.int32)
        tokens.flush()
    return path


def _text(folder: Path, config: Config, count: int) -> tuple[Path, int]:
    """Python's reference manual as a token file, repeated if need be, and its vocabulary."""
    name = config.data.tokenizer or getattr(config.model, "path", None) or "bytes"
    text = "\n\n".join(topics.values())
    if name == "bytes":
        ids, vocabulary = list(text.encode()), 256
    else:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise UserError(f"data.tokenizer: {name} cannot be loaded: {error}") from error
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        vocabulary = len(tokenizer)
    path = folder / f"text-{derive_seed(name, count)}.npy"
    np.save(path, np.resize(np.array(ids, np.int32), count))
    return path, vocabulary


def _stream(folder: Path) -> Path:
    path = folder / "stream.jsonl"
    lines = "".join(json.dumps({"text": text}) + "\n" for text in topics.values())
    path.write_text(lines * _STREAM_COPIES)
    return path


def _trained_tokenizer(folder: Path, vocabulary: int) -> Path:
    """A real BPE, since bytes would make tokenising look free."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, special_tokens=["<eos>"], show_progress=False
    )
    bpe.train_from_iterator(topics.values(), trainer)
    path = folder / f"bpe-{vocabulary}"
    PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<eos>").save_pretrained(path)
    return path


def provide(case: Case, folder: Path) -> dict[str, Any]:
    """Write the case's data, and return the settings that point at it."""
    if case.data == "recipe":
        return {}
    config = case.config()
    needed = ((case.warmup + case.steps) * config.data.seq_len + 1) * config.train.global_batch
    count = max(needed, case.corpus_tokens)
    # Token files need no tokenizer, but with none named an `hf` model would download its own.
    settings: dict[str, Any] = {"data.tokenizer": "bytes" if config.model.kind == "hf" else None}
    if case.data == "synthetic":
        path = _synthetic(folder, _vocabulary(config), count)
    elif case.data == "text":
        path, vocabulary = _text(folder, config, count)
        if config.model.kind != "hf":
            settings["model.vocab_size"] = getattr(config.model, "vocab_size", None) or vocabulary
    else:
        path, settings = _stream(folder), {"data.shuffle": True, "data.text_column": "text"}
        if not config.data.tokenizer and config.model.kind != "hf":
            vocabulary = settings["model.vocab_size"] = _vocabulary(config)
            settings["data.tokenizer"] = str(_trained_tokenizer(folder, vocabulary))
    return settings | {"data.train": str(path)}
