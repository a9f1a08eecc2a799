"""Opens a distilled run's teacher, on a backend of its own that is laid out as the student's is."""

from __future__ import annotations

from collections.abc import Callable

from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.config.load import apply_overrides
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Backend, LanguageModel, Tokenizer
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import plain_model
from fsdp_trainer.registry import BACKENDS
from fsdp_trainer.training.builder import loading, resolve
from fsdp_trainer.training.builder.assembly import make_backend
from fsdp_trainer.training.builder.base_model import base_digest, checkpoint_digest, json_digest
from fsdp_trainer.training.builder.peft_folder import adapter_digest, is_peft_folder
from fsdp_trainer.training.builder.stored import plain_teacher, stored_teacher
from fsdp_trainer.transforms import transform
from fsdp_trainer.transforms.quantised import pack_blocks, stored_only


def _overrides(config: Config, teacher: Config) -> list[str]:
    """`plan` traces a teacher, so FSDP2 stands in for ZeRO-3 and DDP for the others."""
    backend = config.backend
    is_sharded = BACKENDS[backend.name].shards_weights
    settings = {
        **{key: config.at(key) for key in ("device", "kernels", "compile", "data.seq_len")},
        "precision": config.base_precision,
        "objective.kind": "lm",
        "memory.fraction": config.memory.fraction,
        "backend.name": "fsdp2" if is_sharded else "ddp",
        "backend.offload": "all" if backend.offload == "all" else "none",
        "backend.shard_size": backend.shard_size or "null",
    }
    for key in ("trust_remote_code", "fused_loss"):
        if hasattr(teacher.model, key):
            settings[f"model.{key}"] = getattr(teacher.model, key)
    return [f"{key}={str(value).lower()}" for key, value in settings.items()]


def _teacher_config(config: Config) -> Config:
    """Returns the config that the teacher runs with. It reads no weights."""
    stored = stored_teacher(config)
    return apply_overrides(stored.changed(loading.TRAINING_ONLY), _overrides(config, stored))


def _first_difference(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    """The teacher may know more tokens, and end a text with another."""
    if ours.vocab_size > theirs.vocab_size:
        return f"it has {theirs.vocab_size:,} tokens, and the student {ours.vocab_size:,}"
    for at in range(ours.vocab_size):
        if (own := ours.decode([at])) != (other := theirs.decode([at])):
            return f"its token {at} is {other!r}, and the student's {own!r}"
    ids = range(ours.vocab_size)  # Parts of characters show only among others.
    same = ours.decode(ids) == theirs.decode(ids)
    return None if same else "its bytes have other ids"


def check_teacher(config: Config, student: LanguageModel, tokenizer: Tokenizer | None) -> None:
    own, theirs = resolve.resolve_model(_teacher_config(config))
    teacher, name = plain_teacher(own), f"objective.teacher: {config.objective.teacher}"
    if tokenizer is not None and theirs is not None:
        cause = _first_difference(tokenizer, theirs)
    elif tokenizer is None and theirs is None and teacher.vocab_size == student.vocab_size:
        cause = None  # Both know only token files.
    else:
        lacking = "it has no tokenizer" if theirs is None else "data.tokenizer is not set"
        cause = f"{lacking}, so nothing shows that they agree"
    needed = min(tokenizer.vocab_size, student.vocab_size) if tokenizer else 0
    if cause is None and teacher.vocab_size < needed:
        cause = f"its model has only {teacher.vocab_size:,} of the tokens"
    if cause:
        raise UserError(f"{name} must have the student's token ids, but {cause}.")
    if teacher.initial_carry(1) is not None:
        raise UserError(f"{name} carries state from row to row, which a teacher is not given.")


def _digest(name: str, loaded: loading.Loaded) -> str:
    """Hashes what is stored, since merging and dequantising are slow and vary with the machine."""
    stored, plain = loaded.stored, plain_model(loaded.config)
    if stored.checkpoint:
        return checkpoint_digest(stored.checkpoint)
    has_adapters = is_peft_folder(name)
    weights = plain.initial_weights(0) if has_adapters else stored.weights(plain)
    digest = base_digest(stored_only(plain, weights), None, loaded.world)
    return json_digest([digest, adapter_digest(name, plain)]) if has_adapters else digest


def load_teacher(config: Config) -> tuple[Backend, bytes]:
    """Returns it with its weights, and their digest."""
    name, overrides = config.objective.teacher or "", _overrides(config, stored_teacher(config))
    try:
        loaded = loading.load(name, overrides, frozen=True)
    except UserError as error:
        raise UserError(f"objective.teacher: {error}") from error
    loaded.backend.model.eval()
    return loaded.backend, bytes.fromhex(_digest(name, loaded))


def meta_teacher(config: Config) -> LanguageModel:
    """Builds it without weights, and packed where `load` keeps them so."""
    own = _teacher_config(config)
    pack_blocks(model := plain_teacher(own), own)
    return transform(model, own).requires_grad_(False).eval()


def empty_teacher(config: Config) -> Callable[[World], Backend]:
    """Builds it for a trace, and returns what gives it a backend."""
    own, model = _teacher_config(config), meta_teacher(config)
    return lambda world: make_backend(model, Setup(own, world))
