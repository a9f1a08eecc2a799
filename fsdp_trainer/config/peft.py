"""The fields of peft's adapter_config.json. Each is honoured, has no effect, or is refused."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from fsdp_trainer.config.base import BelowOne, Count, Positive, Size
from fsdp_trainer.errors import UserError

# Records of how it was saved or first drawn, and settings that only a refused switch would read.
_NO_EFFECT = {
    *("auto_mapping", "inference_mode", "runtime_config", "eva_config", "fan_in_fan_out"),
    *("ensure_weight_tying", "megatron_core", "qalora_group_size"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # The others change the base's weights, or how a factor trains.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_MERGE = "Merge it in peft, with merge_and_unload, and use that model."


def _regex(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"is not a regular expression ({error})") from error
    return text


Regex = Annotated[str, AfterValidator(_regex)]


class PeftSettings(BaseModel):
    """The defaults are peft's."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str = ""
    revision: str = "main"
    peft_version: str = ""
    r: Size = 8
    lora_alpha: Positive = 8.0
    lora_dropout: BelowOne = 0.0
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[Regex, Size] = {}
    alpha_pattern: dict[Regex, Positive] = {}
    target_modules: list[str] | Regex = []
    exclude_modules: list[str] | Regex = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[Regex] | Regex = []
    target_parameters: list[str] = []
    trainable_token_indices: list[Count] | dict[str, list[Count]] = []

    def size(self, name: str) -> tuple[int, float]:
        """Returns the rank and the scale of a module's or a parameter's adapter."""

        def own(patterns: dict[str, Any], usual: Any) -> Any:
            found = (v for key, v in patterns.items() if re.match(rf"(.*\.)?({key})$", name))
            return next(found, usual)

        rank, alpha = own(self.rank_pattern, self.r), own(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def rows_of(self, table: str) -> list[int]:
        """Returns the tokens whose rows of an embedding or head were trained."""
        if isinstance(indices := self.trainable_token_indices, list):
            return indices
        return next((ids for key, ids in indices.items() if f".{table}".endswith(f".{key}")), [])

    @property
    def token_ids(self) -> set[int]:
        indices = self.trainable_token_indices
        return set(indices) if isinstance(indices, list) else set().union(*indices.values())


def read_settings(path: Path) -> PeftSettings:
    try:
        stated = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: cannot be read as JSON: {error}.") from error
    if not isinstance(stated, dict) or not stated.get("peft_type"):
        raise UserError(f"{path}: has no peft_type, so it is not a config that peft saved.")
    for key in sorted(stated, key=lambda key: key != "peft_type"):
        is_known = key in _NO_EFFECT or key in PeftSettings.model_fields
        if (value := stated[key]) and not is_known and value not in _ALLOWED.get(key, ()):
            raise UserError(f"{path}: {key}={json.dumps(value)[:80]} is not supported. {_MERGE}")
    # peft writes null for an option that is off, but would fail on these.
    needed = ("r", "lora_alpha")
    values = {key: value for key, value in stated.items() if value is not None or key in needed}
    try:
        return PeftSettings.model_validate(values)
    except ValidationError as error:
        last = error.errors()[-1]
        raise UserError(f"{path}: {last['loc'][0]}: {last['msg']}.") from error
