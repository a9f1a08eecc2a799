"""Opens a stored model for use, and puts it on a device for `eval` and `sample`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.config import capabilities
from fsdp_trainer.config.load import apply_overrides
from fsdp_trainer.config.parse import parse_overrides, values_of
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Backend, LanguageModel, TensorSource, Tokenizer
from fsdp_trainer.data.tokenizer import identity
from fsdp_trainer.distributed.world import World, connect
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import plain_model
from fsdp_trainer.objectives import DPO, CrossEntropy, Objective
from fsdp_trainer.registry import BACKENDS, MODELS, Ability
from fsdp_trainer.runtime import hardware
from fsdp_trainer.storage.checkpoint.format import TOKENIZER, Checkpoint
from fsdp_trainer.training.builder import resolve
from fsdp_trainer.training.builder.assembly import device_settings, make_backend
from fsdp_trainer.training.builder.base_model import config_on_base, relocated
from fsdp_trainer.training.builder.data import validation_data
from fsdp_trainer.training.builder.frozen import frozen_files
from fsdp_trainer.training.builder.objective import make_objective
from fsdp_trainer.training.builder.reference import Reference
from fsdp_trainer.training.builder.source_files import stored_source
from fsdp_trainer.training.builder.stored import (
    Stored,
    Unmerged,
    check_fit,
    from_checkpoint,
    open_stored,
    trusts,
    with_trust,
)
from fsdp_trainer.training.builder.weights import first_weights
from fsdp_trainer.training.loop.callbacks import EVAL_TOKENS
from fsdp_trainer.training.loop.inference import validate
from fsdp_trainer.training.loop.run import Validations
from fsdp_trainer.training.loop.sampling import sample
from fsdp_trainer.training.loop.tasks import Tasks
from fsdp_trainer.transforms import transform
from fsdp_trainer.transforms.adapters import merged
from fsdp_trainer.transforms.quantised import pack_blocks, packed

# How the model was trained has no bearing on how it is run.
TRAINING_ONLY = {
    "device": "auto",
    "kernels": "auto",
    "compile": False,
    "recompute": "none",
    "backend": {},
    "optim": {},
    "gradient": {},
    "objective": {},
    "eval.tokens": None,
    "eval.tasks": (),  # They may run code, so a stored model never names them.
    "train.length_growth": False,
}


@dataclass(frozen=True)
class Opened:
    stored: Stored
    config: Config
    model: LanguageModel
    """On the meta device, with no adapters: they are merged into `weights`."""
    weights: TensorSource
    tokenizer: Tokenizer | None


def _with_overrides(stored: Stored, overrides: Sequence[str]) -> tuple[Stored, Config]:
    assert stored.config is not None
    config = stored.config.changed({**TRAINING_ONLY, "precision": stored.config.base_precision})
    if stored.checkpoint is None:
        return stored, apply_overrides(config, overrides)
    if stored.config.objective.reads_pairs:
        config = config.changed({"objective": stored.config.objective})
    # For a run, `path` and `init_from` say where its base is now, and `config` holds changes.
    empty: dict[str, object] = {"path": None, "config": {}}
    cleared = {key: value for key, value in empty.items() if hasattr(config.model, key)}
    config = apply_overrides(config.changed({"model": config.model.changed(**cleared)}), overrides)
    if moved := relocated(stored.checkpoint.config.model, dict(config.model)):
        stored = from_checkpoint(stored.checkpoint, moved)
    if cleared and stored.config and stored.config.model.kind == config.model.kind:
        section = config.model.changed(path=None, init_from=None)
        config = config.changed(
            {"model": MODELS[section.kind].inherit(stored.config.model, section)}
        )
    return stored, config


def _require_own_tokenizer(checkpoint: Checkpoint, config: Config, tokenizer: Tokenizer) -> None:
    """Checks a checkpoint that has no copy, and so finds its tokenizer by where it lies."""
    trained = checkpoint.manifest["data"].get("data.tokenizer")
    if not checkpoint.holds_its_parts and trained and trained != identity(tokenizer):
        raise UserError(
            f"{checkpoint.folder}: was not trained with the tokenizer {config.data.tokenizer}. "
            f"Copy {checkpoint.config.out}/{TOKENIZER} into the checkpoint."
        )


def open_model(name: str, overrides: Sequence[str] = ()) -> Opened:
    stored = open_stored(name, values_of(parse_overrides(overrides)).get("model.path"))
    if (trained := stored.config) is None:
        raise UserError(
            f"{name}: holds weights but no model config. Give its folder, or start a run from it "
            "with model.init_from."
        )
    stored, config = _with_overrides(stored, overrides)
    stated = {override.partition("=")[0] for override in overrides}
    if "data.val" in stated and not any(key.startswith("data.mix") for key in stated):
        config = config.changed({"data.mix": {}})  # Or its sources' losses would be averaged in.
    resolve.compare_meaning(trained.model, config.model)
    if getattr(config.model, "vocab_size", 0) is None:
        config = config.changed({"model.vocab_size": trained.at("model.vocab_size")})
    config, tokenizer = resolve.resolve_model(config)
    if stored.checkpoint and tokenizer and "data.tokenizer" not in stated:
        _require_own_tokenizer(stored.checkpoint, config, tokenizer)
    model = plain_model(config)
    if model.max_length and "seq_len" not in config.data.model_fields_set:
        config = config.changed({"data.seq_len": min(config.data.seq_len, model.max_length)})
    weights = check_fit(model, stored.weights(plain_model(config)), name)
    return Opened(stored, config, model, weights, tokenizer)


@dataclass(frozen=True)
class Loaded:
    config: Config
    world: World
    backend: Backend
    tokenizer: Tokenizer | None
    stored: Stored
    weights: TensorSource
    """What the backend was filled from."""

    def _preferences(self, validation: Validations) -> tuple[Objective, int | None]:
        """Has a DPO run's reference score the pairs. Also returns the limit on their tokens."""
        checkpoint, config = self.stored.checkpoint, self.config
        if checkpoint is None or not checkpoint.config.objective.reads_pairs:
            raise UserError(
                "objective.kind=dpo: only a DPO run has a reference to compare with. Give the "
                "run, or text or conversations with objective.kind=lm."
            )
        if (own := checkpoint.manifest["objective"]) not in (None, DPO.__qualname__):
            raise UserError(
                f"This run's loss is that of the class {own}, which `eval` does not have. Read "
                "the run's own validation records, or give text with objective.kind=lm."
            )
        plain, run = plain_model(config), config_on_base(checkpoint)
        dpo = make_objective(config, plain)
        assert isinstance(dpo, DPO)
        dpo.load_state(checkpoint.section("objective"))
        run = run.changed({"model": with_trust(run.model, trusts(config.model))})
        limit = config.eval.tokens
        if config.data.val == run.data.val:  # The run has scored that many.
            limit = limit or run.eval.tokens or EVAL_TOKENS

        def opened() -> TensorSource:
            return first_weights(run, plain_model(run), self.world)

        def load(weights: TensorSource) -> None:
            if config.adapter.kind == "none":
                weights = packed(plain, config.adapter.base, merged(plain, run.adapter, weights))
            self.backend.load_weights(weights)

        reference = Reference(dpo, self.backend, self.world, config, opened, load)
        try:
            reference.score_validation(validation, limit)
        finally:
            if reference.is_loaded:
                self.backend.load_weights(self.weights)
        return dpo, limit

    def losses(self) -> tuple[dict[str, float], int]:
        """Returns the losses as an `eval` record names them, and the number of targets or pairs."""
        config = self.config
        validation = validation_data(config, self.backend.model, self.tokenizer)
        if not validation and config.eval.tasks:
            return {}, 0
        if not validation:
            raise UserError("There is no validation data. Give some with data.val=PATH.")
        with device_settings(config, self.world.device):
            objective: Objective = CrossEntropy()
            limit = config.eval.tokens
            if config.objective.reads_pairs:
                objective, limit = self._preferences(validation)
            parts = self.backend, objective, self.world, validation
            return validate(*parts, config, limit, tokenizer=self.tokenizer)

    def tasks(self) -> Tasks | None:
        return Tasks(self.config, self.world) if self.config.eval.tasks else None

    def task_scores(self, tasks: Tasks | None = None) -> dict[str, float]:
        """Returns `task/NAME/METRIC` for each of `eval.tasks`. `tasks` spares loading them."""
        if not (tasks := tasks or self.tasks()):
            return {}
        with device_settings(self.config, self.world.device):
            return tasks.score(self.config, self.backend, self.tokenizer)

    def evaluate(self) -> tuple[float, int]:
        """Returns the mean loss on the validation data, and its number of targets."""
        losses, targets = self.losses()
        return losses["val_loss"], targets

    def _stop_ids(self) -> list[int]:
        """Returns those of the source's generation config: an instruct model has several."""
        with suppress(UserError, KeyError, ValueError):
            if source := stored_source(self.stored, trusts(self.config.model)):
                file = source.others["generation_config.json"]
                ids = json.loads(file.read_bytes())["eos_token_id"]
                return ids if isinstance(ids, list) else [ids]
        return []

    def sample(
        self, prompt: str, *, tokens: int, temperature: float, top_k: int, chat: bool
    ) -> str:
        assert self.tokenizer is not None
        with device_settings(self.config, self.world.device):
            return sample(
                self.backend,
                self.world,
                self.tokenizer,
                prompt,
                tokens=tokens,
                window=self.config.data.seq_len,
                seed=self.config.seed,
                temperature=temperature,
                top_k=top_k,
                bos=self.config.data.bos,
                chat=chat,
                stop_ids=self._stop_ids(),
            )


def _keep_packed(
    opened: Opened, held: Unmerged | None, config: Config, world: World
) -> tuple[Config, TensorSource]:
    """Readies the model for quantised weights, if it has any, so that it fits where its files do.

    Returns the config with the adapters that stay apart, and the weights that then fill it.
    """
    model, stored, base = opened.model, opened.stored, config.adapter.base
    if stored.unmerged:
        if held:
            model.stored_formats = held.stored_formats
            config = config.changed({"adapter": held.adapter})
            capabilities.check(config, world.size)  # Not every backend takes packed weights.
            resolve.check_model(model, config)
            return config, held.weights
        if base == "nf4":
            raise UserError("adapter.base=nf4 would round this run's adapters away. Leave it out.")
        return config, opened.weights
    backend = BACKENDS[config.backend.name]
    if not backend.can(Ability.PACKED, world.size) or config.precision != config.base_precision:
        if base == "nf4":
            raise UserError(
                f"adapter.base=nf4 does not work with backend.name={backend.name} and "
                f"precision={config.precision}. Set backend.name=ddp and precision=auto."
            )
        return config, opened.weights
    # The weights are those of the folder that was named, whatever `model.path` now says.
    assert stored.config is not None
    source = getattr(stored.config.model, "path", None)
    if getattr(config.model, "path", None) != source and model.stored_formats:
        raise UserError(f"model.path: names another model than {source}. Leave it out.")
    weights = packed(model, base, opened.weights)
    pack_blocks(model, config)
    return config, weights


def load(name: str, overrides: Sequence[str] = (), frozen: bool = False) -> Loaded:
    """With `frozen` it keeps no fp32 weights, as a model under adapters does not."""
    opened = open_model(name, overrides)
    config, model = opened.config, opened.model
    resolve.check_model(model, config)
    world = connect(config)
    if config.precision == "auto" and world.device == hardware.CPU:
        config = config.changed({"precision": "fp32"})
    card, stated = hardware.gpu(world.device), any(o.startswith("precision=") for o in overrides)
    if card and not card.has_bf16 and "bf16" in config.precision and not stated:
        config = config.changed({"precision": "auto"})
    base, config = config.adapter.base, config.changed({"adapter.base": "full"})
    config = resolve.resolve_engine(config, world.size, world.device)
    stored = opened.stored
    held = stored.unmerged(plain_model(config)) if stored.unmerged else None
    config, weights = _keep_packed(opened, held, config.changed({"adapter.base": base}), world)
    with device_settings(config, world.device):
        model = transform(model, config)
        setup = Setup(config, world)
        if held and held.base:
            trained, plain = held.base
            here = trained.changed({"precision": config.precision, "backend": config.backend})
            setup = replace(
                setup, mapped=frozen_files(here, model, plain, world, stored.checkpoint)
            )
        backend = make_backend(model.requires_grad_(False) if frozen else model, setup)
        backend.load_weights(weights)
    return Loaded(config, world, backend, opened.tokenizer, stored, weights)
