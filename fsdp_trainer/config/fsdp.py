"""Turns `--fsdp WORDS`, HF Trainer's words for FSDP, into `backend.*` keys."""

from collections.abc import Sequence
from typing import Any

from fsdp_trainer.config.keys import nearest
from fsdp_trainer.config.parse import Setting, shown, values_of
from fsdp_trainer.errors import UserError

# A strategy that leaves out `backend.shard_size` is hybrid: the user may choose the size.
_STRATEGIES: dict[str, dict[str, Any]] = {
    "full_shard": {"backend.name": "fsdp2", "backend.reshard": True, "backend.shard_size": None},
    "shard_grad_op": {
        "backend.name": "fsdp2",
        "backend.reshard": False,
        "backend.shard_size": None,
    },
    "hybrid_shard": {"backend.name": "fsdp2", "backend.reshard": True},
    "hybrid_shard_zero2": {"backend.name": "fsdp2", "backend.reshard": False},
    "no_shard": {"backend.name": "ddp", "backend.offload": "none", "backend.shard_size": None},
}
# Blocks are always wrapped one by one, so `auto_wrap` changes nothing.
WORDS = (*_STRATEGIES, "offload", "auto_wrap")


def fsdp_settings(text: str) -> dict[str, Any]:
    """Returns the keys that the words decide. With no strategy named it is `full_shard`."""
    words = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    for word in words or [""]:
        if word not in WORDS:
            guess = nearest(word, WORDS)
            remedy = f"Did you mean {guess}?" if guess else f"The words are {', '.join(WORDS)}."
            raise UserError(f"--fsdp: unknown word {shown(word)}. {remedy}")
    strategies = [word for word in words if word in _STRATEGIES] or ["full_shard"]
    if len(strategies) > 1:
        raise UserError(f"--fsdp: {' and '.join(strategies)} contradict each other. Keep one.")
    if "offload" not in words:
        return dict(_STRATEGIES[strategies[0]])
    if strategies == ["no_shard"]:
        raise UserError(
            '--fsdp: no_shard is DDP, which cannot offload. Use "full_shard offload", '
            "which also works in one process."
        )
    return _STRATEGIES[strategies[0]] | {"backend.offload": "all"}


def fsdp_flags(
    words: str, recipe: Sequence[Setting], overrides: Sequence[Setting]
) -> list[Setting]:
    decided, old, new = fsdp_settings(words), values_of(recipe), values_of(overrides)
    for key, value in decided.items():
        if new.get(key, value) != value:
            raise UserError(
                f'--fsdp "{words}" means {key}={shown(value)}, which contradicts '
                f"{key}={shown(new[key])}. Remove one of them."
            )
    decided.setdefault("backend.shard_size", old.get("backend.shard_size") or "node")
    return [Setting(key, value, "--fsdp") for key, value in decided.items()]
