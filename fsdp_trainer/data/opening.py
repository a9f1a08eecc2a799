"""Opens a config's data: one source or a mixture, for training or validation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import permutations
from typing import Any

from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.contracts import Json, Tokenizer
from fsdp_trainer.data import bucket, hub
from fsdp_trainer.data.chat.fields import require_columns
from fsdp_trainer.data.chat.source import ConversationRows
from fsdp_trainer.data.ending import Ending
from fsdp_trainer.data.files import is_remote
from fsdp_trainer.data.held_back import Reserved, file_identity
from fsdp_trainer.data.loader import TrainingLoader, ValidationLoader
from fsdp_trainer.data.manifest import TOKENIZER_FOLDER, manifests
from fsdp_trainer.data.mixing import MixedRows
from fsdp_trainer.data.pipeline import Pipeline, key_of
from fsdp_trainer.data.tokenizer import BYTES
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote


def require_data(config: DataConfig) -> None:
    if not (config.train or config.mix):
        raise UserError("data.train is not set. Give a file, folder, glob or data set, or `pydoc`.")
    for key in ("train", "subset", "split", "revision"):
        if config.mix and getattr(config, key):
            raise UserError(
                f"data.{key} and data.mix are both set.\n"
                f"Give it to one of the sources, as {key_of('NAME', key)}."
            )


def require_tokenizer(config: DataConfig) -> None:
    """Refuses a run that has no tokenizer, before the Hub is asked for anything."""
    for own in config.sources().values():
        if own.subset and hub.is_hub_name(own.train or ""):
            raise UserError(f"data.tokenizer is not set, and {own.train} needs one. Name it.")


def _reserved(pipelines: Mapping[str, Pipeline]) -> Reserved:
    return {key: paths for one in pipelines.values() for key, paths in one.reserved.items()}


def _require_holdouts_apart(sources: Mapping[str, Pipeline], reserved: Reserved) -> None:
    """Two sources hold out the same records only if they have the same files and share."""
    files = {
        name: list(map(file_identity, one.training_files(reserved)))
        for name, one in sources.items()
    }
    for (name, one), (other, two) in permutations(sources.items(), 2):
        alike = (one.holdout, files[name]) == (two.holdout, files[other])
        if one.holdout and not alike and set(files[name]) & set(files[other]):
            raise UserError(
                f"{two.key('train')} would train on what {one.key('holdout')} sets aside, since "
                f"they share files.\nGive them separate files, or set {one.key('holdout')}=0."
            )


def _pipelines(config: DataConfig, *shared: Any) -> dict[str, Pipeline]:
    """Returns each source's pipeline, and under "" that of `data.train` or `data.val`."""
    configs = {"": config, **config.sources()}
    return {name: Pipeline(name, own, *shared) for name, own in configs.items()}


def open_training(
    config: DataConfig,
    *,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    seed: int,
    lanes: bool,
    epochs: float | None,
    isolates: Callable[[], bool] = lambda: True,
    pairs: bool = False,
) -> TrainingLoader:
    """With `epochs` the data repeats, since the loop decides the length of the run.

    With `pairs`, a row holds a prompt with its chosen answer, and then with its rejected one. Each
    half is padded to `seq_len`, and the row counts as `seq_len` tokens.
    """
    require_data(config)
    if config.mix and lanes:
        raise UserError(
            "data.mix: each row of a recurrent model continues one stream of text, so sources "
            "cannot take turns.\nPut the files in one folder, and give that as data.train."
        )
    auto = True if config.mix else None  # Shares hold only while every source lasts.
    repeat = epochs is not None or (auto if config.repeat == "auto" else config.repeat)
    rows, fingerprints = {}, []
    pipelines = _pipelines(config, tokenizer, vocab_size, lanes, isolates, pairs)
    sources = {name: pipelines[name] for name in config.sources()}
    for source in sources.values():
        source.files.announce(source.key("train"))
    require_columns(config.columns, [source.files.train[0] for source in sources.values()])
    reserved = _reserved(pipelines)
    if config.mix:
        _require_holdouts_apart(sources, reserved)
    for name, source in sources.items():
        rows[name], fingerprint = source.training(seed, repeat, reserved)
        fingerprints.append(fingerprint)
    whole_rows = "Each row of a recurrent model continues its own lane" if lanes else None
    if any(isinstance(one, ConversationRows) for one in rows.values()):
        whole_rows = "Shorter rows would cut conversations"
    total = sum(one.weight for one in config.mix.values())
    ending = [
        Ending(one, key_of(name, "train"), config.mix[name].weight / total if name else 1.0, pairs)
        for name, one in rows.items()
        if not sources[name].repeats(repeat)
    ]
    if not config.mix:
        return TrainingLoader(rows[""], config.seq_len, fingerprints[0], whole_rows, ending)
    weights = {name: one.weight for name, one in config.mix.items()}
    mixed = MixedRows(rows, weights, config.bad_records, config.seq_len if pairs else None)

    def of_all() -> Json:
        facts = {key: fact for one in fingerprints for key, fact in one().items()}
        shares = {name: round(share, 9) for name, share in mixed.shares.items()}
        return {**facts, "data.train": None, "data.mix": shares}

    return TrainingLoader(mixed, config.seq_len, of_all, whole_rows, ending)


def open_validations(
    config: DataConfig,
    *,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    lanes: bool,
    isolates: Callable[[], bool] = lambda: True,
    pairs: bool = False,
) -> dict[str, ValidationLoader]:
    """Returns a loader for each source, and under "" that of `data.train` or `data.val`."""
    pipelines = _pipelines(config, tokenizer, vocab_size, lanes, isolates, pairs)
    reserved = partial(_reserved, pipelines)
    opened = {name: one.validation(reserved) for name, one in pipelines.items()}
    return {name: data for name, data in opened.items() if data is not None}


def revisions(config: DataConfig) -> dict[str, str | None]:
    """Returns the commit that each data set on the Hub resolves to, by its key."""
    pipelines = (Pipeline(name, own) for name, own in config.sources().items())
    return {
        pipeline.key("revision"): hub.commit_of(pipeline.files.train[0])
        for pipeline in pipelines
        if hub.is_hub_name(pipeline.config.train or "")
    }


def _local_files(config: DataConfig) -> list[str]:
    """Returns the training files of the sources that can be listed with no network."""
    paths: list[str] = []
    for name, own in config.sources().items():
        if own.train and not (is_remote(own.train) or hub.is_hub_name(own.train) or own.subset):
            with suppress(UserError):  # Opening the data will say why, if the command needs it.
                paths += Pipeline(name, own).files.train
    return paths


def recorded_tokenizer(config: DataConfig) -> str | None:
    """Returns the tokenizer that `prepare` recorded for the data, as `load_tokenizer` takes it."""
    for folder, manifest in manifests(_local_files(config)).items():
        saved = folder / TOKENIZER_FOLDER
        if manifest.tokenizer.name == BYTES or not saved.is_dir():
            return manifest.tokenizer.name
        return str(saved.resolve())
    for source, own in config.sources().items():
        spec, key = own.train or "", key_of(source, "train")
        if remote.is_url(spec) and (recorded := bucket.recorded_tokenizer(spec, key)):
            name, url = recorded
            return name if name == BYTES or not url.is_dir() else str(url)
    return None


def needs_positions(config: DataConfig) -> bool:
    """Returns whether batches will isolate documents. It asks no network, so it is cheap."""
    for own in config.sources().values():
        with suppress(UserError):  # Opening the data will say why.
            if (paths := _local_files(own)) and Pipeline("", own).holds_conversations(paths):
                return True
    return config.isolate_documents
