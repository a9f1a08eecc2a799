"""Writes a stored model as a Hugging Face folder, or its adapters as a peft folder."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fsdp_trainer.build.loading import Opened, open_model
from fsdp_trainer.build.stored import stored_source
from fsdp_trainer.checkpoint.export import cast, new_folder, write_json, write_model
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DTYPES, Export, Json
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import plain_model
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.models.hf.tokenizer_files import write_tokenizer
from fsdp_trainer.models.ternary.model import Ternary
from fsdp_trainer.tensor_files import write_tensors
from fsdp_trainer.transforms.adapters import for_peft

logger = logging.getLogger(__name__)


def _trusted(config: Config) -> bool:
    return getattr(config.model, "trust_remote_code", False)


def _on_source(opened: Opened, model: HFModel) -> Export | None:
    try:
        source = stored_source(opened.stored, _trusted(opened.config))
        if source is None:
            return None
        return source.export(model.blank(), model.vocab_size, opened.weights)
    except UserError as error:
        logger.warning(
            "The export lacks its source's other files, untrained parts and dtypes. If the source "
            "has moved, export again with model.path=PATH. The source: %s",
            str(error).partition("\n")[0],
        )
        return None


def _contents(opened: Opened, packed: bool) -> Export:
    config, model = opened.config, opened.model
    if isinstance(model, Ternary):
        computed_in = DTYPES.get(config.precision, torch.float32)
        made = model.export(opened.weights, packed=packed, dtype=computed_in)
    elif packed:
        raise UserError(f"--packed is for ternary models, and this one is {config.model.kind}.")
    elif isinstance(model, HFModel) and (sourced := _on_source(opened, model)):
        if sourced.layout:
            return sourced
        made = sourced
    else:
        made = model.export(opened.weights)
    if made.config is None:
        return made
    # What a model leaves as null, the run knows.
    known = {"eos_token_id": opened.tokenizer and opened.tokenizer.eos_id}
    if not isinstance(model, HFModel):
        known["max_position_embeddings"] = config.data.seq_len
    unset = {key: value for key, value in known.items() if made.config.get(key) is None}
    return replace(made, config=made.config | unset)


def _recipe(config: Config) -> Json:
    """No path goes in, since an export is meant to be shared."""
    data = config.data.model_dump(include={"seq_len", "isolate_documents", "bos", "train_on"})
    return {
        "precision": config.precision,
        "model": config.model.model_dump(mode="json", exclude={"init_from", "path", "config"}),
        "data": {**data, "tokenizer": "bytes" if config.data.tokenizer == "bytes" else None},
        "train": config.train.model_dump(include={"global_batch", "micro_batch"}),
    }


def _check_base(opened: Opened, run: Config) -> None:
    """peft puts the adapters on the base model as that was saved."""
    model, problem = opened.model, None
    if not isinstance(model, HFModel):
        if "auto_map" in (model.export(opened.weights).config or ["auto_map"]):
            problem = f"peft cannot adapt a {run.model.kind} model"
    elif run.model.kind == "hf" and plain_model(run).grown:
        problem = "this run also trained a grown embedding"
    elif source := stored_source(opened.stored, _trusted(opened.config)):
        problem = next(
            (
                f"peft would not apply model.config.{key}"
                for key in source.changed_keys(model.blank())
            ),
            None,
        )
    if problem:
        raise UserError(f"--adapter: {problem}. Leave the flag out to export the merged model.")


def _write_adapter(folder: Path, opened: Opened, dtype: torch.dtype | None) -> None:
    checkpoint = opened.stored.checkpoint
    if checkpoint is None or (run := checkpoint.config).adapter.kind == "none":
        raise UserError(
            "--adapter: needs a run, or a checkpoint, that was trained with adapter.kind."
        )
    _check_base(opened, run)
    base = run.model.init_from or getattr(run.model, "path", None)
    config, tensors = for_peft(opened.model, run.adapter, checkpoint.section("weights"), base)
    write_json(folder / "adapter_config.json", config)
    write_tensors(folder / "adapter_model.safetensors", {n: cast(n, t, dtype) for n, t in tensors})


def export(
    name: str,
    out: Path,
    overrides: Sequence[str] = (),
    *,
    packed: bool = False,
    dtype: torch.dtype | None = None,
    adapter: bool = False,
) -> None:
    opened = open_model(name, overrides)
    with new_folder(out) as folder:
        if adapter:
            _write_adapter(folder, opened, dtype)
        else:
            write_model(folder, _contents(opened, packed), _recipe(opened.config), dtype)
        if opened.tokenizer is not None:
            write_tokenizer(folder, opened.tokenizer, _trusted(opened.config))
