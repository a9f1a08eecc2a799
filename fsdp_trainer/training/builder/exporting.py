"""Writes a stored model as a Hugging Face folder, or its adapters as a peft folder."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.config.parse import parse_overrides, values_of
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import DTYPES, Export, Json, Tokenizer
from fsdp_trainer.data.chat.template import stop_token_ids, template_token_ids
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf.model import kept_in_fp32
from fsdp_trainer.models.hf.tokenizer_files import write_tokenizer
from fsdp_trainer.registry import MODELS, HasSource, Packs
from fsdp_trainer.storage.checkpoint.export import (
    SIDECAR,
    CastStacks,
    cast,
    exported_recipe,
    new_folder,
    write_json,
    write_model,
)
from fsdp_trainer.storage.tensor_files import write_tensors
from fsdp_trainer.tensors import expert_stacks, stored_name
from fsdp_trainer.training.builder.averaging import open_average
from fsdp_trainer.training.builder.loading import Opened, open_model
from fsdp_trainer.training.builder.source_files import stored_source
from fsdp_trainer.training.builder.stored import open_base, trusts
from fsdp_trainer.transforms.peft_files import for_peft

logger = logging.getLogger(__name__)


def _contents(opened: Opened, packed: bool) -> Export:
    config, kind = opened.config, MODELS[opened.config.model.kind]
    source = partial(stored_source, opened.stored, trusts(config.model))
    if not packed:
        made = kind.export(opened.model, opened.weights, config, source)
    elif isinstance(kind, Packs):
        made = kind.export_packed(opened.model, opened.weights, config)
    else:
        raise UserError(f"--packed: {kind.name} models have no packed form.")
    if made.config is None or made.layout:
        return made
    return replace(made, config=made.config | _from_the_run(made.config, opened))


def _from_the_run(config: Json, opened: Opened) -> Json:
    """Completes a config that no pretrained model gave, whose EOS may be null or a default."""
    known: Json = {}
    if config.get("max_position_embeddings", 0) is None:
        known["max_position_embeddings"] = opened.config.data.seq_len
    eos = config.get("eos_token_id")
    if opened.tokenizer and not (isinstance(eos, list) and opened.tokenizer.eos_id in eos):
        known["eos_token_id"] = opened.tokenizer.eos_id
    return known


def _recipe(config: Config) -> Json:
    """No path goes in, since an export is meant to be shared."""
    data = config.data.model_dump(include={"seq_len", "isolate_documents", "bos", "train_on"})
    return {
        "precision": config.precision,
        "model": config.model.model_dump(mode="json", exclude={"init_from", "path", "config"}),
        "data": {**data, "tokenizer": "bytes" if config.data.tokenizer == "bytes" else None},
        "train": config.train.model_dump(include={"global_batch", "micro_batch"}),
    }


def _write_generation_config(folder: Path, opened: Opened) -> None:
    """Writes that of a module that was passed to `train`, which has no files to copy."""
    checkpoint = opened.stored.checkpoint
    if checkpoint and (settings := checkpoint.manifest.get("generation_config")):
        write_json(folder / "generation_config.json", settings)


def _correct_stop_tokens(tokenizer: Tokenizer) -> None:
    """Corrects a stored tokenizer that notes the first token that closes a turn, which may not be
    the last.
    """
    pretrained = vars(tokenizer).get("pretrained")
    if pretrained is not None and (noted := pretrained.init_kwargs.get("end_of_turn_ids")):
        stops = stop_token_ids(pretrained)
        if set(noted).intersection(template_token_ids(pretrained)).difference(stops):
            pretrained.init_kwargs["end_of_turn_ids"] = stops


def _write_adapter(folder: Path, opened: Opened, dtype: torch.dtype | None) -> None:
    checkpoint = opened.stored.checkpoint
    if checkpoint is None or (run := checkpoint.config).adapter.kind == "none":
        raise UserError(
            "--adapter: needs a run, or a checkpoint, that was trained with adapter.kind."
        )
    source = partial(stored_source, opened.stored, trusts(opened.config.model))
    if problem := MODELS[run.model.kind].peft_refusal(run.model, opened.model, source):
        raise UserError(f"--adapter: {problem}. Leave the flag out to export the merged model.")
    if run.adapter.base == "nf4":
        logger.warning(
            "These adapters were trained on the base in NF4. On any other form of it they give "
            "slightly different results. The merged export gives the run's own."
        )
    base = run.model.init_from or getattr(run.model, "path", None)
    if (stored := open_base(run, checkpoint)) and stored.checkpoint:
        logger.warning(
            "peft cannot open the base, %s. Export it, and load the adapter on that.", base
        )
        base = None
    saved = checkpoint.section("weights")
    config, tensors = for_peft(opened.model, run.adapter, saved, opened.weights, base)
    if base and base == checkpoint.base.get("name"):
        config["revision"] = checkpoint.base["commit"]
    write_json(folder / "adapter_config.json", config)
    tensors = {name: cast(name, tensor, dtype) for name, tensor in tensors.items()}
    write_tensors(folder / "adapter_model.safetensors", tensors)


def _own_dtype(opened: Opened) -> torch.dtype | None:
    """Returns what a run computed in, or None to follow the source's types.

    A quantised source's are 16 bits, which is more than its weights ever had.
    """
    if (checkpoint := opened.stored.checkpoint) is None:
        return None
    dtype, unmerged = DTYPES[checkpoint.config.precision], opened.stored.unmerged
    held = unmerged(opened.model) if unmerged and dtype == torch.float32 else None
    return None if held and held.stored_formats else dtype


def _source_dtype(opened: Opened) -> torch.dtype | None:
    """Returns the type of the source's matrices, if they all have the same."""
    with suppress(UserError):  # The export will say so.
        layout = getattr(stored_source(opened.stored, trusts(opened.config.model)), "layout", {})
        dtypes = {t.dtype for tensors in layout.values() for t in tensors.values() if t.ndim > 1}
        return dtypes.pop() if len(dtypes) == 1 else None
    return None


def export(
    name: str,
    out: Path,
    overrides: Sequence[str] = (),
    *,
    packed: bool = False,
    dtype: torch.dtype | None = None,
    adapter: bool = False,
    average: int | None = None,
) -> None:
    if adapter and average is not None:
        raise UserError(
            "--average: the mean of several adapters has a higher rank than they have. Leave out "
            "--adapter to export the mean of the merged models."
        )
    opened = (
        open_model(name, overrides) if average is None else open_average(name, overrides, average)
    )
    with new_folder(out) as folder:
        if adapter:
            _write_adapter(folder, opened, dtype)
        else:
            dtype = dtype or _own_dtype(opened)
            stacks = set(map(stored_name, expert_stacks(opened.model)))
            if stacks and (narrow := dtype or _source_dtype(opened)):
                opened = replace(opened, weights=CastStacks(opened.weights, stacks, narrow))
            contents, recipe = _contents(opened, packed), _recipe(opened.config)
            write_model(folder, contents, recipe, dtype, kept_in_fp32(opened.model, dtype))
            _write_generation_config(folder, opened)
        if opened.tokenizer is not None:
            _correct_stop_tokens(opened.tokenizer)
            write_tokenizer(folder, opened.tokenizer, trusts(opened.config.model))


def as_pretrained(
    name: str, overrides: Sequence[str], dtype: torch.dtype | None
) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with TemporaryDirectory() as temporary:
        folder = Path(temporary, "fsdp_trainer_model")
        export(name, folder, overrides, dtype=dtype)
        section = load_recipe(exported_recipe(folder) or {}).model
        if not (folder / SIDECAR).exists():
            raise UserError(f"{name}: this {section.kind} model has no form in transformers.")
        trusted = values_of(parse_overrides(overrides)).get("model.trust_remote_code") is True
        # With no source, any code in the export has just been copied from the kind's package.
        ours = not isinstance(MODELS[section.kind], HasSource)
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trusted or ours)
        tokenizer = None
        if (folder / "tokenizer_config.json").exists():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    return model, tokenizer
