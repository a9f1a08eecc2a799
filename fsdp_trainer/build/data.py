"""Opens a run's training and validation data for its model."""

from __future__ import annotations

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DataSource, Json, LanguageModel, Tokenizer
from fsdp_trainer.data import Validation, open_training, open_validation


def _reading(model: LanguageModel, tokenizer: Tokenizer | None) -> Json:
    lanes = model.initial_carry(1) is not None
    return {"tokenizer": tokenizer, "vocab_size": model.vocab_size, "lanes": lanes}


def training_data(config: Config, model: LanguageModel, tokenizer: Tokenizer | None) -> DataSource:
    return open_training(
        config.data,
        seed=config.seed,
        epochs=config.train.epochs,
        hold_out=config.eval.every > 0,
        **_reading(model, tokenizer),
    )


def validation_data(
    config: Config, model: LanguageModel, tokenizer: Tokenizer | None
) -> Validation | None:
    return open_validation(config.data, **_reading(model, tokenizer))
