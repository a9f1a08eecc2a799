"""Opens a folder that peft saved, and turns a run that starts from it into one on its base.

Such a run reads the folder once, for its first weights. Its checkpoints need only the base.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from torch import nn

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.config.peft import PeftSettings, read_settings
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json, LanguageModel, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import plain_model
from fsdp_trainer.models.hf.files import is_unknown_repository, locate, open_weights, weight_files
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.runtime.private.transformers import Conversions
from fsdp_trainer.storage import remote
from fsdp_trainer.tensors import Layered
from fsdp_trainer.training.builder.base_model import ALONE, base_digest, json_digest
from fsdp_trainer.transforms.adapter_targets import chosen
from fsdp_trainer.transforms.peft_reading import SavedAdapters

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_SHAPING = ("kind", "rank", "expert_rank", "alpha", "sizes", "targets")


def _file(folder: str, name: str) -> Path | None:
    is_folder = remote.is_url(folder) or Path(folder).expanduser().is_dir()
    return locate(folder, name) if is_folder or is_unknown_repository(folder) else None


def is_peft_folder(name: str | None) -> bool:
    """A folder or repository that also holds a whole model's weights is that model."""
    with suppress(UserError):  # Opening it as a model will say what is wrong.
        return bool(name and _file(name, _CONFIG) and not weight_files(name))
    return False


def folder_settings(folder: str) -> PeftSettings:
    if (path := _file(folder, _CONFIG)) is None:
        raise UserError(
            f"{folder}: has no {_CONFIG}. Give the adapter's folder as model.init_from."
        )
    return read_settings(path)


def _tensors(folder: str) -> TensorSource:
    if (path := next(filter(None, (_file(folder, name) for name in _WEIGHTS)), None)) is None:
        raise UserError(f"{folder}: has neither {' nor '.join(_WEIGHTS)}.")
    return open_weights([path])[0]


def adapter_digest(folder: str, model: LanguageModel) -> str:
    shaping = open_adapters(folder, model).config.model_dump(mode="json", include={*_SHAPING})
    return json_digest([shaping, base_digest(_tensors(folder), None, ALONE)])


def open_adapters(folder: str, model: LanguageModel) -> SavedAdapters:
    """`model` is the plain base."""
    settings, files = folder_settings(folder), _tensors(folder)
    table = Conversions(model.wrapped) if isinstance(model, HFModel) else None
    try:
        return SavedAdapters(model, settings, files, table.route if table else lambda n: (n, None))
    except UserError as error:
        raise UserError(f"{folder}: {error}") from error


def named_base(folder: str) -> str:
    settings = folder_settings(folder)
    name, revision = settings.base_model_name_or_path, settings.revision
    if not name:
        raise UserError(f"{folder}: does not name its base. Give that with model.path=PATH.")
    if remote.is_url(name) or Path(name).expanduser().exists():
        return name
    if name.startswith(("/", ".", "~")):
        raise UserError(f"{folder}: its base, {name}, is not there. Give it with model.path=PATH.")
    # The Hub's cache names a snapshot after its commit.
    if revision != "main" and (locate(name, "config.json") or Path()).parent.name != revision:
        raise UserError(
            f"{folder}: its base is revision {revision} of {name}, which is not the latest. Fetch "
            f"it with `hf download {name} --revision {revision}`, and give model.path=PATH."
        )
    return name


def folder_tokenizer(folder: str) -> str | None:
    return folder if _file(folder, "tokenizer_config.json") else None


def _on_base(config: Config, folder: str) -> Config:
    """A base is a model of transformers, whatever the recipe's kind, unless it is the user's."""
    model = {"kind": "hf"}
    if config.model.kind in ("hf", "custom"):
        model = config.model.model_dump(exclude_unset=True) | {"kind": config.model.kind}
    is_named = remote.is_url(folder) or is_unknown_repository(folder)
    place = folder if is_named else os.path.abspath(os.path.expanduser(folder))
    return config.changed({"model": model | {"init_from": None}, "adapter.init_from": place})


def _takes(saved: SavedAdapters, model: LanguageModel, config: AdapterConfig) -> bool:
    with suppress(UserError):
        return saved.fits(config, chosen(model, config))
    return False


def from_peft_folder(config: Config, module: nn.Module | None = None) -> Config:
    """Fills in the base and the adapters of a new run, if `model.init_from` is a peft folder."""
    if is_peft_folder(path := getattr(config.model, "path", None)):
        raise UserError(f"model.path: {path} holds only adapters. Give it as model.init_from.")
    if not (folder := config.model.init_from) or not is_peft_folder(folder):
        return config
    config = _on_base(config, folder)
    if config.model.kind == "hf" and not path:
        config = config.changed({"model.path": named_base(folder)})
    model = plain_model(config, module)
    saved, stated = open_adapters(folder, model), config.adapter.model_dump(exclude_unset=True)
    own = saved.config
    own = own.model_copy(update={"dropout": stated.get("dropout", own.dropout)})
    chosen(model, own)  # It refuses the adapters that can be merged but not trained.
    for key in _SHAPING:
        if key in stated and not _takes(saved, model, own.model_copy(update={key: stated[key]})):
            now, its = (each.model_dump(mode="json")[key] for each in (config.adapter, own))
            raise UserError(
                f"adapter.{key}: is {now}, but the adapter in {folder} has {its}. Set that, or "
                "leave it out. For other adapters, export the folder and start from that model."
            )
    adapter: Json = own.model_dump(exclude={"tokens"}) | stated
    tokenizer = config.data.tokenizer or folder_tokenizer(adapter["init_from"])
    return config.changed({"adapter": adapter, "data.tokenizer": tokenizer})


def resuming_from_peft(config: Config, saved: Config) -> Config:
    """Lets the command that began a run from a peft folder resume it, with that folder or not."""
    if not saved.adapter.init_from or not (folder := config.model.init_from):
        return config
    if folder == saved.model.init_from:
        return config
    config = _on_base(config, folder if is_peft_folder(folder) else saved.adapter.init_from)
    adapter = dict(saved.adapter) | config.adapter.model_dump(exclude_unset=True)
    tokenizer = config.data.tokenizer or saved.data.tokenizer
    return config.changed({"adapter": adapter, "data.tokenizer": tokenizer})


def continued_weights(
    config: AdapterConfig, plain: LanguageModel, fresh: TensorSource
) -> TensorSource:
    """Returns a run's `fresh` weights, with the adapters of `adapter.init_from` if it is set."""
    if (folder := config.init_from) is None:
        return fresh
    saved = open_adapters(folder, plain)
    if not _takes(saved, plain, config):
        raise UserError(
            f"adapter.init_from: {folder} holds other adapters than the run's adapter.* keys give. "
            "Leave those out, and give the folder as model.init_from."
        )
    lacking = set(saved.config.token_ids) - set(
        () if plain.has_grown_vocabulary else config.token_ids
    )
    if lacking:
        raise UserError(
            f"adapter.tokens: lacks token {min(lacking)}, whose row {folder} has trained. Leave "
            "adapter.tokens and model.vocab_size out."
        )
    return Layered(saved.weights(fresh, config.token_ids), fresh)
