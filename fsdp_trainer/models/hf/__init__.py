"""Registers the `hf` kind: any causal language model of transformers."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.registry import MODELS, Described, HasDepth, HasSource, ModelKind

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Export, Json, LanguageModel, TensorSource
    from fsdp_trainer.models.hf.model import HFModel
    from fsdp_trainer.models.hf.source import Source


class HFKind(ModelKind, Described, HasSource, HasDepth):
    section = HFConfig

    def build(self, section: HFConfig, module: nn.Module | None) -> LanguageModel:
        from fsdp_trainer.models.hf.model import HFModel

        return HFModel(section)

    def describe(self, model: HFModel) -> Json:
        return model.describe()

    def from_description(self, section: HFConfig, described: Json, kept: Path | None) -> HFConfig:
        code = None  # Trust is given on the command line, never by a file.
        if section.trust_remote_code and "auto_map" in described:
            code = str(kept) if kept else section.path
        config = {k: v for k, v in described.items() if not (code and k == "auto_map")}
        return HFConfig(path=code, config=config, pretrained=False, fused_loss=section.fused_loss)

    def tokenizer(self, section: HFConfig) -> str | None:
        return section.path if section.path and not Path(section.path).is_file() else None

    def inherit(self, old: HFConfig, new: HFConfig) -> HFConfig:
        from fsdp_trainer.models.hf.configs import is_whole, overridden

        # A recipe's own `path` gives way: it describes the model that these weights replace.
        section = new.changed(path=old.path, config=old.config | new.config)
        if is_whole(old.config) and not is_whole(new.config) and "model_type" not in new.config:
            return section.changed(config=overridden(old.config, new.config, section))
        return section

    def convert(self, source: Config) -> HFConfig | None:
        from fsdp_trainer.models import plain_model
        from fsdp_trainer.models.gpt.model import GPT

        if source.model.kind != "gpt":
            return None
        model = plain_model(source)
        assert isinstance(model, GPT)
        length = {"max_position_embeddings": source.data.seq_len}
        return HFConfig(config=model.llama_config() | length)

    def open_pretrained(self, name: str) -> HFConfig:
        return HFConfig(path=name)

    def from_export(self, section: HFConfig, folder: Path) -> HFConfig:
        return HFConfig(path=str(folder), fused_loss=section.fused_loss)

    def read_folder(self, model: LanguageModel, folder: str) -> TensorSource:
        from fsdp_trainer.models.hf.model import read_folder

        return read_folder(model, folder)

    def open_source(self, section: HFConfig, kept: Path | None = None) -> Source | None:
        from fsdp_trainer.models.hf.source import open_source

        if kept is not None:
            section = section.changed(path=str(kept), pretrained=True)
        return open_source(section) if section.path else None

    def export(
        self,
        model: HFModel,
        weights: TensorSource,
        config: Config,
        source: Callable[[], Source | None],
    ) -> Export:
        from fsdp_trainer.models.hf.source import export_on_source

        return export_on_source(model, weights, source)

    def peft_refusal(
        self, section: HFConfig, model: HFModel, source: Callable[[], Source | None]
    ) -> str | None:
        found = source()
        if not section.init_from and not (found and found.layout):
            return "the run's base is random weights"
        if section.vocab_size:
            return "this run also trained a grown embedding"
        changed = found.changed_keys(model.meta_model()) if found else []
        return f"peft would not apply model.config.{changed[0]}" if changed else None

    def at_depth(self, section: HFConfig, depth: int) -> HFConfig:
        return section.changed(config=section.config | {"num_hidden_layers": depth})


MODELS.register(HFKind())
