"""Opens a run's training and validation data for its model."""

from __future__ import annotations

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DataSource, Json, LanguageModel, Tokenizer
from fsdp_trainer.data import open_training, open_validation
from fsdp_trainer.loop.run import Validations


def _reading(model: LanguageModel, tokenizer: Tokenizer | None) -> Json:
    lanes = model.initial_carry(1) is not None
    return {"tokenizer": tokenizer, "vocab_size": model.vocab_size, "lanes": lanes}


def training_data(config: Config, model: LanguageModel, tokenizer: Tokenizer | None) -> DataSource:
    return open_training(
        config.data,
        seed=config.seed,
        epochs=config.train.epochs,
        hold_out=config.eval.every > 0,
        version=config.version,
        **_reading(model, tokenizer),
    )


def validation_data(
    config: Config, model: LanguageModel, tokenizer: Tokenizer | None
) -> Validations:
    found = open_validation(config.data, version=config.version, **_reading(model, tokenizer))
    return {} if found is None else {"": found}
