"""Opens a run's data on the first rank of each node, and tells the others what they must know."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fsdp_trainer import data
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Batch, DataSource, Json, LanguageModel, Tokenizer
from fsdp_trainer.data.hub import COMMIT
from fsdp_trainer.data.loader import TrainingLoader
from fsdp_trainer.data.mixing import MixedRows
from fsdp_trainer.data.tokenizer import apply_chat_settings, chat_settings
from fsdp_trainer.distributed.node import once_per_node
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.training.builder.stored import plain_teacher, stored_teacher
from fsdp_trainer.training.loop.run import Validations


@dataclass
class _ReadElsewhere:
    """Stands for the data on a rank that is handed its batches, cursors and metrics."""

    facts: Json

    def fingerprint(self) -> Json:
        return dict(self.facts["fingerprint"])

    def tokens_per_epoch(self) -> int:
        return int(self.facts["tokens_per_epoch"])

    def cursor(self) -> Json:
        return dict(self.facts["cursor"])

    def seek(self, cursor: Json) -> None:
        self.facts["cursor"] = cursor

    def metrics(self) -> Json:
        return {}

    def read(self, rows: int, length: int) -> Batch | None:
        raise RuntimeError("only the first rank of a node reads the data")

    def batches(self, rows: int, length: int, max_tokens: int | None) -> Iterator[Batch]:
        return iter(())


def pin_revisions(config: Config, world: World, resumed: Config | None) -> Config:
    """Pins each data set on the Hub to a commit. A resumed run keeps its own."""
    if resumed is not None:
        before = resumed.data.sources()
        for name, own in config.data.sources().items():
            same = name in before and before[name].train == own.train and before[name].revision
            if same and not re.fullmatch(COMMIT, own.revision or ""):
                config = config.changed({data.key_of(name, "revision"): before[name].revision})
    return config.changed(world.first(lambda: data.revisions(config.data)))


def can_isolate(model: LanguageModel, length: int) -> bool:
    try:
        model.check_isolation(length)
    except UserError:
        return False
    return True


def _isolates(config: Config, model: LanguageModel) -> bool:
    """A teacher reads the same rows, so it too must keep their conversations apart."""
    teachers = [plain_teacher(stored_teacher(config))] if config.objective.teacher else []
    return all(can_isolate(each, config.data.seq_len) for each in (model, *teachers))


def _reading(config: Config, model: LanguageModel, tokenizer: Tokenizer | None) -> Json:
    lanes = model.initial_carry(1) is not None
    sizes = {"vocab_size": model.vocab_size, "lanes": lanes}
    isolates = partial(_isolates, config, model)
    pairs = config.objective.reads_pairs
    return {"tokenizer": tokenizer, "isolates": isolates, "pairs": pairs, **sizes}


def training_data(config: Config, model: LanguageModel, tokenizer: Tokenizer | None) -> DataSource:
    return data.open_training(
        config.data,
        seed=config.seed,
        epochs=config.train.epochs,
        **_reading(config, model, tokenizer),
    )


def validation_data(
    config: Config, model: LanguageModel, tokenizer: Tokenizer | None
) -> Validations:
    return data.open_validations(config.data, **_reading(config, model, tokenizer))


def open_data(
    config: Config, model: LanguageModel, tokenizer: Tokenizer | None, world: World
) -> tuple[DataSource, Validations]:
    opened: list[Any] = []

    def open_here() -> Json:
        training = training_data(config, model, tokenizer)
        validation = validation_data(config, model, tokenizer) if config.eval.every else {}
        opened.extend((training, validation))
        return {
            "fingerprint": training.fingerprint(),
            "tokens_per_epoch": training.tokens_per_epoch() if config.train.epochs else None,
            "cursor": training.cursor(),
            "validation": list(validation),
            "chat": chat_settings(tokenizer),
        }

    facts = once_per_node(open_here, world)
    if opened:
        return opened[0], opened[1]
    apply_chat_settings(tokenizer, facts["chat"])  # All ranks must end a sample together.
    elsewhere = _ReadElsewhere(facts)
    return elsewhere, dict.fromkeys(facts["validation"], elsewhere)


def require_enough(config: Config, source: DataSource, tokens: int, world: World) -> None:
    """Refuses data that is known to end within `tokens` of its cursor."""

    def require() -> None:
        if isinstance(source, TrainingLoader):
            source.require_enough(tokens, config.train.global_batch)

    world.first(require)


def announce_passes(source: DataSource, tokens: int, world: World) -> None:
    def announce() -> None:
        if isinstance(source, TrainingLoader) and isinstance(source.rows, MixedRows):
            source.rows.announce(tokens)

    world.first(announce)
