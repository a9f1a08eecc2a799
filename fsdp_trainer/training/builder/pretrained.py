"""A stored model as transformers' own objects, by way of an export."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.config.parse import parse_overrides, values_of
from fsdp_trainer.errors import UserError
from fsdp_trainer.registry import MODELS
from fsdp_trainer.storage.checkpoint.export import SIDECAR, exported_recipe
from fsdp_trainer.training.builder.exporting import export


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
        ours = not MODELS[section.kind].has_source
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trusted or ours)
        tokenizer = None
        if (folder / "tokenizer_config.json").exists():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    return model, tokenizer
