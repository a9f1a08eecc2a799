"""Upgrades what an earlier release stored, as it is opened. Nothing else reads a run's version.

An upgrade writes the keys with which today's code computes what the stored model did, and reads on
where it stopped. Where an old rule was a fault and has no key, the run takes today's rule.
"""

from __future__ import annotations

import glob
import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from fsdp_trainer.config.credentials import scrub
from fsdp_trainer.config.parse import Setting, flatten, values_of
from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from fsdp_trainer.contracts import Json, TensorSource

logger = logging.getLogger(__name__)

VERSION: int = Config.model_fields["version"].default

# Before version 3, `model.balance=auto` left the router biases of these families as they were.
_FIXED_BIAS = ("ernie4_5_moe", "afmoe", "laguna", "longcat_flash", "zaya")
_UNCALLED_DT_PROJ = ("mamba", "falcon_mamba", "jamba")
_VALIDATION_NAME = re.compile(r"[\d_.-](val|valid|validation|dev|eval)[\d_.-]", re.IGNORECASE)


def _text_files(folder: Path, val: str | None) -> Json:
    """Version 1 read no Markdown beside .txt files, and validated on a name like web-dev.txt."""
    files = [path for path in folder.rglob("[!.]*") if path.is_file()]
    texts = [path for path in files if path.suffix == ".txt"]
    if not texts or any(path.suffix not in (".txt", ".md", ".markdown", ".rst") for path in files):
        return {}
    changes: Json = {"data.train": f"{glob.escape(str(folder))}/**/*.txt"}
    named = [path for path in texts if _VALIDATION_NAME.search(path.name)]
    if not val and len(named) == 1 < len(texts):
        changes["data.val"] = str(named[0])
    return changes


def _config_changes(values: Json) -> Json:
    """Returns the keys that keep the meaning of an old config, which is given by dotted keys."""
    train, val = values.get("data.train"), values.get("data.val")
    changes: Json = {"data.max_left_out": 1.0}
    if values.get("adapter.kind", "none") != "none":
        changes["adapter.expert_rank"] = 0
    if scrub(values) != values:
        changes["data.public_queries"] = True
    if values.get("eval.every") == 0:  # Such a run trained on its held-out share too.
        own = [key for key in values if key.startswith("data.mix.") and key.endswith(".holdout")]
        changes |= dict.fromkeys(["data.holdout", *own], 0.0)
    if isinstance(val, str) and val == train and os.path.isfile(val):
        changes |= {"data.val": None, "data.holdout": 0.0}  # It validated on its training data.
    if values["version"] == 1:
        if values.get("data.bos", "auto") == "auto":
            changes["data.bos"] = False
        if isinstance(train, str) and os.path.isdir(train):
            changes |= _text_files(Path(train), val)
        if values.get("model.kind") == "fractus":
            changes["model.centring_weight"] = 0.0
    return changes


def _checkpoint_changes(values: Json, manifest: Json) -> Json:
    """Returns the further keys that only an old checkpoint can tell."""
    changes: Json = {}
    if values.get("data.bos") is True and "data.bos" not in manifest["data"]:
        changes["data.bos"] = "auto"  # Token files ignored it.
    described, weights = manifest["hf_config"], _weights(manifest)
    layers = {name.partition(".lora_A.")[0] for name in weights if ".lora_A." in name}
    has_router = any({"gate", "router"}.intersection(path.split(".")) for path in layers)
    # Today's default adapts no router, nor any layer whose weight its owner reads.
    if (has_router and not values.get("adapter.targets")) or (
        layers and described and values["version"] == 1
    ):
        changes["adapter.targets"] = sorted({".".join(path.split(".")[-2:]) for path in layers})
    if described is None:
        return changes
    balances = values.get("model.balance", "auto") == "auto"
    if values["version"] == 2:
        if balances and described.get("model_type") in _FIXED_BIAS:
            changes["model.balance"] = "loss"
        return changes
    if balances:
        configs = (described, described.get("text_config") or {})
        has_loss = any(config.get("output_router_logits") for config in configs)
        changes["model.balance"] = "rows" if has_loss else "none"
    if overrides := values.get("model.config"):
        # The values of a saved config are merged plainly, as all were then.
        changes["model.config"] = {"transformers_version": "5", **overrides}
    return changes


def _weights(manifest: Json) -> Json:
    """Returns the weights, less version 1's adapters of a layer that is never called.

    Those were never trained, so they add nothing to the model.
    """
    weights: Json = manifest["tensors"]["weights"]
    family = (manifest["hf_config"] or {}).get("model_type")
    if manifest["version"] > 1 or family not in _UNCALLED_DT_PROJ:
        return weights
    return {name: entry for name, entry in weights.items() if ".dt_proj.lora_" not in name}


def upgrade_recipe(settings: list[Setting], source: str) -> list[Setting]:
    """Returns today's settings for a recipe of any version, such as a run's config.yaml."""
    values = values_of(settings)
    version = values.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UserError(
            f"{source}: version {version} is newer than this program, which reads version "
            f"{VERSION}. Upgrade fsdp-trainer."
        )
    if version not in (1, 2):
        return settings
    changes = _config_changes(values) | {"version": VERSION}
    unchanged = [setting for setting in settings if setting.key not in changes]
    return unchanged + [Setting(key, value, source) for key, value in changes.items()]


def upgrade_export(recipe: Json) -> Json:
    """Returns today's form of an export's record. The first ones were trained with no BOS."""
    return recipe | {"data": {"bos": False, **recipe.get("data", {})}}


def upgrade_prepared(manifest: Json) -> Json:
    """Returns today's form of the manifest of prepared data. The first ones had no BOS."""
    return manifest | {"version": 3, "inputs": {"--bos": 0, **manifest["inputs"]}}


def upgrade_manifest(manifest: Json) -> Json:
    """Returns today's form of a checkpoint's manifest. Upgrading it again changes nothing.

    `version` goes on saying how the files beside it were written. These entries are added:

    - `upgraded_keys`, the old and new value of each key that an upgrade wrote. Later checkpoints
      pass them on.
    - `holds_its_parts`, which is false if only the run folder has the tokenizer and source files.
    - `base_sample`, a digest of the start of each frozen weight, if no more is known of the base.
    """
    new: Json = {"upgraded_keys": {}, "objective": None, **manifest}
    new["holds_its_parts"] = manifest["version"] >= 3
    if manifest["config"]["version"] < VERSION:
        values = values_of(flatten(manifest["config"]))
        changes = _config_changes(values) | _checkpoint_changes(values, manifest)
        old = Config.model_validate(manifest["config"] | {"version": VERSION})
        new["config"] = old.changed(changes).model_dump(mode="json", exclude_unset=True)
        before = _values(old)
        new["upgraded_keys"] = {key: [before[key], value] for key, value in changes.items()}
    if isinstance(manifest["base"], str):
        new["base"], new["base_sample"] = {}, manifest["base"]
    if manifest["version"] == 1:
        new["data"] = {"data.bos": False, **manifest["data"]}
        new["tensors"] = manifest["tensors"] | {"weights": _weights(manifest)}
        cursor = {"bad": 0, **manifest["progress"]["cursor"]}
        new["progress"] = manifest["progress"] | {"cursor": cursor}
    return new


def _values(config: Config) -> Json:
    return values_of(flatten(config.model_dump(mode="json")))


def upgrade_for_resume(config: Config, manifest: Json) -> Config:
    """Applies a checkpoint's upgraded keys to a config that has their old values.

    The recipe or command that began the run then resumes it.
    """
    if manifest["version"] == 2 and "data.chat_template" in manifest["data"]:
        logger.warning(
            "This run began under a release that ignored some fields of conversations (reasoning, "
            "context, history, marks on turns). They now count. If the data has any, its rows are "
            "packed anew, so some near this point may be repeated or skipped."
        )
    values, changes = _values(config), {}
    for key, (old, new) in manifest["upgraded_keys"].items():
        # With no evaluation, version 2 stored a holdout of 0 whatever had been asked for.
        ignored = key.endswith(".holdout") and not config.eval.every
        if key in values and (ignored or values[key] == old):
            changes[key] = new
    return config.changed(changes)


def upgrade_optimizer_state(manifest: Json, saved: TensorSource) -> TensorSource:
    """Returns the state that today's optimizer groups ask for."""
    if manifest["version"] == 1 and manifest["config"]["optim"]["name"] == "muon":
        return _MomentumAsMoments(saved)
    return saved


class _MomentumAsMoments:
    """Offers each of Muon's momenta as AdamW's state too.

    Version 1 gave Muon some norms and filters that AdamW now takes. The momentum becomes the first
    moment and its square the second, so that the next updates are of the usual size.
    """

    def __init__(self, saved: TensorSource) -> None:
        self._saved = saved
        self._origins: dict[str, str] = {}
        steps = [name for name in saved.shapes if name.endswith("/step")]
        for name in saved.shapes:
            weight, _, key = name.rpartition("/")
            if key == "momentum_buffer" and steps:
                self._origins[f"{weight}/exp_avg"] = self._origins[f"{weight}/exp_avg_sq"] = name
                self._origins[f"{weight}/step"] = steps[0]
        added = {name: saved.shapes[origin] for name, origin in self._origins.items()}
        self.shapes = {**saved.shapes, **added}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values = self._saved.read(self._origins.get(name, name), start, stop)
        return values.square() if name in self._origins and name.endswith("_sq") else values
