"""Resolves the config of a run that starts from another Fractus model."""

from __future__ import annotations

import logging
from typing import Any

from pydantic import ValidationError

from fsdp_trainer.errors import UserError
from fsdp_trainer.research.fractus.config import FractusConfig

logger = logging.getLogger(__name__)

_GROWING = ("vocab_size", "d_model", "n_layers", "n_heads", "n_experts", "expert_width")
_OSCILLATORS = ("n_oscillators", "coupling_rank")
_SHAPE = (*_GROWING, *_OSCILLATORS, "expert_rank", "n_levels", "top_k")


def inherit(old: FractusConfig, new: FractusConfig) -> FractusConfig:
    """Returns `new`, with what it does not state taken from `old`."""
    values: dict[str, Any] = new.model_dump()
    # The original's router looks at later tokens and never forgets, which must not be trained on.
    for key in _SHAPE if old.router == "chunk" else (*_SHAPE, "router", "state_decay"):
        if key not in new.model_fields_set or values[key] is None:
            values[key] = getattr(old, key)
    size, left_over = divmod(values["d_model"], values["n_heads"])
    if new.head_size is None and values["d_model"] == old.d_model and old.head_size:
        values["head_size"] = old.head_size
    elif new.head_size is None and (left_over or size < old.head_width):
        values["head_size"] = old.head_width
    # Widening keeps the stream's length, so its variance falls, and epsilon has to follow.
    values["norm_eps"] = old.norm_eps * (old.d_model / values["d_model"])
    try:
        resolved = FractusConfig.model_validate(values)
    except ValidationError as error:
        raise UserError(f"model.init_from: {error.errors()[0]['msg']}.") from error
    check_growth(old, resolved)
    _announce(old, resolved)
    if new.norm_eps not in (resolved.norm_eps, FractusConfig().norm_eps):
        logger.warning("model.norm_eps is %g, to match model.init_from.", resolved.norm_eps)
    return resolved


def check_growth(old: FractusConfig, new: FractusConfig) -> None:
    """Refuses every change that would lose what `old` has learnt."""
    sizes = {key: (getattr(old, key), getattr(new, key)) for key in _GROWING}
    sizes["head_size"] = (old.head_width, new.head_width)
    if new.expert_rank:
        sizes["expert_rank"] = (old.expert_rank, new.expert_rank)
    if smaller := [f"model.{key}={b} (it has {a})" for key, (a, b) in sizes.items() if b < a]:
        raise UserError(
            f"model.init_from: a model can grow but not shrink, and the run asks for "
            f"{', '.join(smaller)}. Set sizes at least as large as its own."
        )
    if new.expert_rank and not old.expert_rank:
        raise UserError(
            "model.init_from: its experts are dense, and a low rank cannot hold them. "
            "Set model.expert_rank=0."
        )
    # Another router sends tokens elsewhere in any case, so it may as well start afresh.
    for key in ("n_levels", *(_OSCILLATORS if old.router == new.router else ())):
        if getattr(old, key) != getattr(new, key):
            raise UserError(
                f"model.init_from: model.{key} cannot change from {getattr(old, key)} to "
                f"{getattr(new, key)}. Set model.{key}={getattr(old, key)}."
            )


def _announce(old: FractusConfig, new: FractusConfig) -> None:
    def changes(*keys: str) -> list[tuple[str, Any, Any]]:
        pairs = [(key, getattr(old, key), getattr(new, key)) for key in keys]
        return [(key, before, after) for key, before, after in pairs if before != after]

    if grown := changes(*_SHAPE):
        logger.info("Growing the model: %s.", ", ".join(f"{k} {a} to {b}" for k, a, b in grown))
    if changes("vocab_size"):
        logger.warning(
            "model.vocab_size grows from %d to %d: the old ids keep their embeddings, which helps "
            "only if they mean the same tokens.",
            old.vocab_size,
            new.vocab_size,
        )
    if moved := changes("router", "state_decay"):
        logger.warning(
            "This run moves to %s, so its first loss will differ from that of model.init_from. "
            "To keep that model's behaviour, set %s.",
            " and ".join(f"model.{key}={after}" for key, _, after in moved),
            " ".join(f"model.{key}={before}" for key, before, _ in moved),
        )
