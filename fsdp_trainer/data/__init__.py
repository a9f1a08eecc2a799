"""Training and validation data, from token files or from text. docs/data.md is the manual."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence

from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.contracts import DataSource, Json, Tokenizer
from fsdp_trainer.data.corpus import Corpus, Place
from fsdp_trainer.data.files import PYDOC, digest, is_remote
from fsdp_trainer.data.locate import (
    Found,
    find,
    find_validation,
    holds_tokens,
    is_hub_name,
    say_left_out,
)
from fsdp_trainer.data.manifest import TOKENIZER_FOLDER, manifests
from fsdp_trainer.data.source import Reading, Source
from fsdp_trainer.data.stream import Stream
from fsdp_trainer.data.tokenizer import BYTES, identity, load_tokenizer
from fsdp_trainer.data.tokens import Packer, Part, TokenFiles, Tokens
from fsdp_trainer.data.validation import Validation
from fsdp_trainer.errors import UserError

__all__ = ["Validation", "load_tokenizer", "open_training", "open_validation", "recorded_tokenizer"]

logger = logging.getLogger(__name__)


def _find_training(config: DataConfig) -> Found:
    if not config.train:
        raise UserError("data.train is not set. Give a file, folder, glob or data set, or `pydoc`.")
    val_split = None if config.val else config.val_split
    return find(config.train, "data.train", config.subset, config.split, val_split)


def _find_validation(config: DataConfig) -> list[str]:
    assert config.val
    subset = config.subset if config.train in (None, config.val) else None
    return find_validation(config.val, subset, config.val_split)


def recorded_tokenizer(config: DataConfig) -> str | None:
    """The tokenizer that `prepare` recorded for `data.train`, as `load_tokenizer` takes it."""
    if not config.train or is_remote(config.train) or is_hub_name(config.train) or config.subset:
        return None
    try:
        paths = _find_training(config).train
    except UserError:
        return None  # Opening the data will say why, if the command needs it.
    for folder, manifest in manifests(paths).items():
        saved = folder / TOKENIZER_FOLDER
        if manifest.tokenizer.name == BYTES or not saved.is_dir():
            return manifest.tokenizer.name
        return str(saved.resolve())
    return None


def _open_tokens(
    config: DataConfig, key: str, paths: Sequence[str], tokenizer: Tokenizer | None, vocab_size: int
) -> tuple[Tokens, Packer]:
    eos_id, expected = (tokenizer.eos_id, config.tokenizer) if tokenizer else (None, None)
    whole = [spec for spec in (config.train, config.val) if spec]
    recorded = manifests(paths, whole)
    wanted = identity(tokenizer) if tokenizer and recorded else None
    for folder, manifest in recorded.items():
        made = manifest.tokenizer
        if wanted is None:
            wanted, eos_id, expected = made.identity, made.eos_id, made.name
        if made.identity != wanted:
            raise UserError(
                f"{key}: {folder} was prepared with the tokenizer {made.name}, but this run uses "
                f"{expected or 'another'}.\nSet data.tokenizer={made.name} if the model allows it, "
                "or run `prepare` again with the run's tokenizer."
            )
    tokens = TokenFiles(paths, vocab_size, config.token_type)
    if config.isolate_documents and eos_id is None and not tokens.has_rows:
        raise UserError(
            f"data.isolate_documents: nothing says which token ends a document in {paths[0]}.\n"
            "Set data.tokenizer to the tokenizer that wrote it."
        )
    return tokens, Packer(config.isolate_documents, eos_id)


def _open(
    config: DataConfig,
    key: str,
    paths: Sequence[str],
    tokenizer: Tokenizer | None,
    vocab_size: int,
    holdout: float = 0,
    held: bool = False,
) -> tuple[Tokens | Stream, Packer]:
    """With a `holdout` share, that share if `held` and else the rest."""
    data: Tokens | Stream
    if holds_tokens(paths[0]):
        data, packer = _open_tokens(config, key, paths, tokenizer, vocab_size)
        cut = len(data) - round(len(data) * holdout)
        data = Part(data, cut, len(data)) if held else Part(data, 0, cut)
        empty = len(data) < 2
    elif tokenizer is None:
        raise UserError(
            f"{key}: {paths[0]} is text, and data.tokenizer is not set.\n"
            "Set it to `bytes`, or to a Hugging Face name or folder."
        )
    else:
        data = Stream(Corpus(paths, config.text_column, holdout, held), tokenizer, vocab_size)
        packer = Packer(config.isolate_documents, tokenizer.eos_id)
        # This also finds a wrong column or encoding before the model is built.
        empty = next(data.corpus.pieces(Place()), None) is None
    if empty and holdout:
        raise UserError(
            f"data.holdout={holdout} leaves nothing of {config.train} to "
            f"{'validate' if held else 'train'} on.\nChange it, or give more data."
        )
    if empty:
        raise UserError(f"{key}: {paths[0]} is empty. Check the path and data.text_column.")
    return data, packer


def _without_validation(config: DataConfig, train: list[str]) -> list[str]:
    try:
        val = {os.path.realpath(path) for path in _find_validation(config)}
    except UserError:
        return train  # Opening it will say why, if the run validates.
    rest = [path for path in train if os.path.realpath(path) not in val]
    if not rest:
        logger.warning("data.val is the training data, so validation loss will flatter the model.")
    return rest or train


def open_training(
    config: DataConfig,
    *,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    seed: int,
    lanes: bool,
    epochs: float | None,
    hold_out: bool,
) -> DataSource:
    """With `epochs` the source repeats, since the loop decides the length of the run."""
    if tokenizer is None and config.subset and is_hub_name(config.train or ""):
        raise UserError(f"data.tokenizer is not set, and {config.train} needs one. Name it.")
    found = _find_training(config)
    if found.ignored:
        say_left_out("data.train", found.ignored, "other files")
    if found.val_was_matched and (config.val or not hold_out):
        say_left_out("data.train", found.val, "files that are named as validation data")
    paths = _without_validation(config, found.train) if config.val else found.train
    holdout = config.holdout if hold_out and not (config.val or found.val) else 0.0
    data, packer = _open(config, "data.train", paths, tokenizer, vocab_size, holdout)

    def identify() -> Json:
        if not isinstance(data, Stream):
            return {
                "data.train": digest(paths),
                "data.holdout": holdout,
                "data.token_type": config.token_type.replace("auto", "uint16"),
            }
        return {
            "data.train": data.corpus.digest(),
            "data.holdout": holdout,
            "data.text_column": config.text_column,
            "data.tokenizer": identity(data.tokenizer),
        }

    usually = not isinstance(data, Stream) or config.train == PYDOC
    repeat = epochs is not None or (usually if config.repeat == "auto" else config.repeat)
    shuffle = config.shuffle and not lanes
    reading = Reading(config.seq_len, seed if shuffle else None, lanes, repeat)
    return Source(data, reading, packer, identify)


def open_validation(
    config: DataConfig, *, tokenizer: Tokenizer | None, vocab_size: int, lanes: bool
) -> Validation | None:
    """`data.val`, else the validation files beside `data.train`, else its held-out share."""
    key, holdout = "data.val", 0.0
    if config.val:
        paths = _find_validation(config)
    elif not config.train:
        return None
    elif (found := _find_training(config)).val:
        paths = found.val
        logger.info("Validating on %s%s.", paths[0], " and others" if len(paths) > 1 else "")
    elif config.holdout:
        key, paths, holdout = "data.train", found.train, config.holdout
    else:
        return None
    data, packer = _open(config, key, paths, tokenizer, vocab_size, holdout, held=holdout > 0)
    return Validation(data, packer, lanes)
