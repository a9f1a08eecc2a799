"""A stored model put to use: on a device for `eval` and `sample`, or written out by `export`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fsdp_trainer import hardware
from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.build import resolve
from fsdp_trainer.build.assembly import make_backend
from fsdp_trainer.build.data import validation_data
from fsdp_trainer.build.resolve import check_length
from fsdp_trainer.build.stored import check_fit, open_stored
from fsdp_trainer.checkpoint.export import write_export
from fsdp_trainer.config.load import apply_overrides
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DTYPES, Backend, LanguageModel, TensorSource, Tokenizer
from fsdp_trainer.distributed.world import World, connect
from fsdp_trainer.errors import UserError
from fsdp_trainer.loop.inference import validate
from fsdp_trainer.models import plain_model
from fsdp_trainer.models.ternary.model import Ternary
from fsdp_trainer.registry import BACKENDS, Ability
from fsdp_trainer.transforms import transform

# How the model was trained has no bearing on how it is run.
_TRAINING_ONLY = {
    "device": "auto",
    "compile": False,
    "recompute": "none",
    "backend": {},
    "optim": {},
    "gradient": {},
    "eval.tokens": None,
    "train.length_growth": False,
}


def _open(
    name: str, overrides: Sequence[str]
) -> tuple[Config, LanguageModel, TensorSource, Tokenizer | None]:
    stored = open_stored(name)
    if stored.config is None:
        raise UserError(
            f"{name}: holds weights but no model config. Give its folder, or start a run from it "
            "with model.init_from."
        )
    config = apply_overrides(stored.config.changed(_TRAINING_ONLY), overrides)
    resolve.warn_of_other_meaning(stored.config, config)
    if getattr(config.model, "vocab_size", 0) is None:
        config = config.changed({"model.vocab_size": stored.config.at("model.vocab_size")})
    config, tokenizer = resolve.resolve_model(config)
    model = plain_model(config)
    if model.max_length and "seq_len" not in config.data.model_fields_set:
        config = config.changed({"data.seq_len": min(config.data.seq_len, model.max_length)})
    return config, model, check_fit(model, stored.weights(plain_model(config)), name), tokenizer


@dataclass(frozen=True)
class Loaded:
    config: Config
    world: World
    backend: Backend
    tokenizer: Tokenizer | None

    def evaluate(self) -> tuple[float, int]:
        """The mean loss on the validation data, and its number of targets."""
        config = self.config
        validation = validation_data(config, self.backend.model, self.tokenizer)
        if not validation:
            raise UserError("There is no validation data. Give some with data.val=PATH.")
        losses, targets = validate(self.backend, self.world, validation, config, config.eval.tokens)
        return losses["val_loss"], targets


def load(name: str, overrides: Sequence[str] = ()) -> Loaded:
    config, model, weights, tokenizer = _open(name, overrides)
    check_length(model, config)
    world = connect(config)
    if config.precision == "auto" and world.device == hardware.CPU:
        config = config.changed({"precision": "fp32"})
    config = resolve.resolve_engine(config, world.size, world.device)
    if not BACKENDS[config.backend.name].can(Ability.OWN_STEP, world.size):
        raise UserError(f"backend.name={config.backend.name} only trains. Use ddp or fsdp2.")
    backend = make_backend(transform(model, config), Setup(config, world))
    backend.load_weights(weights)
    return Loaded(config, world, backend, tokenizer)


def export(
    name: str,
    out: Path,
    overrides: Sequence[str] = (),
    *,
    packed: bool = False,
    dtype: torch.dtype | None = None,
) -> None:
    config, model, weights, tokenizer = _open(name, overrides)
    if isinstance(model, Ternary):
        computed_in = DTYPES.get(config.precision, torch.float32)
        made = model.export(weights, packed=packed, dtype=computed_in)
    elif packed:
        raise UserError(f"--packed is for ternary models, and this one is {config.model.kind}.")
    else:
        made = model.export(weights)
    if dtype is not None:
        cast = (
            (n, t.to(dtype) if t.is_floating_point() and t.ndim else t) for n, t in made.tensors
        )
        made = replace(made, tensors=cast)
    # No path goes in, since an export is meant to be shared.
    recipe = {
        "precision": config.precision,
        "model": config.model.model_dump(mode="json", exclude={"init_from", "path", "config"}),
        "data": {
            "seq_len": config.data.seq_len,
            "tokenizer": "bytes" if config.data.tokenizer == "bytes" else None,
            "isolate_documents": config.data.isolate_documents,
        },
        "train": config.train.model_dump(include={"global_batch", "micro_batch"}),
    }
    write_export(out, made, recipe, tokenizer)
