"""Keeps the meaning of a stored run when a later release changes what its config would do."""

from collections.abc import Mapping
from typing import Any

from fsdp_trainer.config.schema import Config

# Before version 3, `model.balance=auto` left the router biases of these families as they were.
_FIXED_BIAS = ("ernie4_5_moe", "afmoe", "laguna", "longcat_flash", "zaya")


def stored_config(manifest: Mapping[str, Any]) -> Config:
    """The checkpoint's config, with the keys that make today's code do what its run did."""
    config = Config.model_validate(manifest["config"])
    family = (manifest["hf_config"] or {}).get("model_type")
    if manifest["version"] < 3 and family in _FIXED_BIAS and config.model.balance == "auto":
        config = config.changed({"model.balance": "loss"})
    return config
