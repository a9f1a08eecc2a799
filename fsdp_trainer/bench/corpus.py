"""Makes the data that cases read, once, in the suite's scratch folder."""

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
_PACKED_SHARE = 0.95


def _vocabulary(config: Config) -> int:
    if config.model.kind == "hf":
        from fsdp_trainer.training.builder import build_model

        return int(config.model.config.get("vocab_size") or build_model(config).vocab_size)
    if size := getattr(config.model, "vocab_size", None):
        return int(size)
    raise UserError("model.vocab_size: generated data needs it. Add it to the case's `set`.")


def _synthetic(folder: Path, vocabulary: int, count: int) -> Path:
    """Writes uniform tokens. A longer file begins with a shorter one."""
    path = folder / f"synthetic-{vocabulary}-{count}.npy"
    if not path.exists():
        tokens = np.lib.format.open_memmap(path, "w+", np.int32, (count,))
        random = np.random.default_rng(0)
        for piece in np.split(tokens, range(_PIECE, count, _PIECE)):
            piece[:] = random.integers(vocabulary, size=len(piece), dtype=np.int32)
        tokens.flush()
    return path


def _tokenizer(config: Config) -> Any:
    """Returns the case's tokenizer, or None for bytes."""
    name = config.data.tokenizer or getattr(config.model, "path", None) or "bytes"
    if name == "bytes":
        return None
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UserError(f"data.tokenizer: {name} cannot be loaded: {error}") from error


def _text(folder: Path, config: Config, count: int) -> tuple[Path, int]:
    """Returns Python's reference manual as a token file, repeated to fit, and its vocab size."""
    text, tokenizer = "\n\n".join(topics.values()), _tokenizer(config)
    ids, vocabulary = list(text.encode()), 256
    if tokenizer is not None:
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        vocabulary = len(tokenizer)
    path = folder / f"text-{derive_seed(getattr(tokenizer, 'name_or_path', ''), count)}.npy"
    np.save(path, np.resize(np.array(ids, np.int32), count))
    return path, vocabulary


def _stream(folder: Path) -> Path:
    path = folder / "stream.jsonl"
    lines = "".join(json.dumps({"text": text}) + "\n" for text in topics.values())
    path.write_text(lines * _STREAM_COPIES)
    return path


def _conversations(folder: Path, config: Config) -> Path:
    """Writes just enough to fill the run's rows, so that every trainer sees the same ones."""
    from fsdp_trainer.data.chat.pydoc import conversations

    tokenizer, length = _tokenizer(config), config.data.seq_len
    if not getattr(tokenizer, "chat_template", None):
        raise UserError("data: chat needs a tokenizer that has a chat template.")
    rows, lines = (config.train.steps or 0) * config.train.global_batch, []
    room = _PACKED_SHARE * rows * length
    for record in conversations():
        size = len(tokenizer.apply_chat_template(record["messages"])["input_ids"])
        if size <= min(length, room):
            lines.append(json.dumps(record) + "\n")
            room -= size
    path = folder / f"chat-{derive_seed(*lines)}.jsonl"
    path.write_text("".join(lines))
    return path


def _trained_tokenizer(folder: Path, vocabulary: int) -> Path:
    """Trains a real BPE, since bytes would make tokenising look free."""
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
    """Writes the case's data, and returns the settings that point at it."""
    if case.data == "recipe":
        return {}
    config = case.config()
    if case.data == "chat":
        return {"data.train": str(_conversations(folder, config)), "data.repeat": True}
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
