"""Reads the original project's `.pt` checkpoints, without running any code that they hold."""

from __future__ import annotations

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from fsdp_trainer.contracts import TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.research.fractus.attention import level_offsets
from fsdp_trainer.research.fractus.config import FractusConfig
from fsdp_trainer.research.fractus.model import skeleton
from fsdp_trainer.research.fractus.routing import expert_phases
from fsdp_trainer.runtime import hardware
from fsdp_trainer.tensors import InMemory, weight_shapes

_THEIR_KEYS = {
    "d_model": "d_model",
    "n_layers": "n_layers",
    "n_heads": "n_heads",
    "head_size": "d_head",
    "n_levels": "n_levels",
    "n_oscillators": "n_oscillators",
    "coupling_rank": "coupling_rank",
    "n_experts": "n_experts",
    "top_k": "top_k",
    "expert_width": "expert_d_ff",
    "expert_rank": "siren_rank",
}
# The recurrent state and loss of the last batch before the save.
_TRANSIENT = ("last_lb_loss", "thought_state", "attn_S", "attn_z", "kuramoto_phases")


def read_legacy(path: Path | str) -> tuple[FractusConfig, TensorSource]:
    """Returns the model exactly as the original runs it: with the `chunk` router, and no decay."""
    try:
        saved = _load(path)
        state = _renamed(saved["model_state"])
        config = _config(saved["config"], state)
        return config, InMemory(_weights(config, state))
    except ValueError as error:
        raise UserError(
            f"{path}: is not an original Fractus checkpoint: {error}.\n"
            "Give such a file, or a run folder, a checkpoint or an export."
        ) from error


def _load(path: Path | str) -> dict[str, Any]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it holds more than tensors and plain values, and loading that could run code"
        ) from error
    except Exception as error:  # A damaged file can raise nearly anything.
        missing = isinstance(error, OSError) and not Path(path).is_file()
        raise ValueError(
            "there is no such file" if missing else "it is damaged, or torch.save did not write it"
        ) from error
    parts = ("model_state", "config")
    if not isinstance(saved, dict) or not all(isinstance(saved.get(p), dict) for p in parts):
        raise ValueError('it does not hold a "model_state" and a "config"')
    return saved


def _renamed(state: dict[Any, Any]) -> dict[str, Tensor]:
    renamed = {}
    for key, value in state.items():
        name = re.sub(r"^blocks\.", "layers.", str(key).replace("_orig_mod.", ""))
        if name.rpartition(".")[2] in _TRANSIENT:
            continue
        plain = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
        if not plain or not value.is_floating_point():
            raise ValueError(f"{key} is not a tensor of real numbers")
        renamed[name] = value
    return renamed


def _config(theirs: dict[str, Any], state: dict[str, Tensor]) -> FractusConfig:
    if "observe.weight" not in state or state["observe.weight"].ndim != 2:
        raise ValueError("it has no embedding named observe.weight")
    if missing := [key for key in _THEIR_KEYS.values() if key not in theirs]:
        raise ValueError(f"its config lacks {', '.join(missing)}")
    values = {ours: theirs[key] for ours, key in _THEIR_KEYS.items()}
    values["expert_rank"] = values["expert_rank"] or 0
    values |= {"vocab_size": len(state["observe.weight"]), "router": "chunk", "state_decay": 1.0}
    try:
        config = FractusConfig.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f" {_THEIR_KEYS.get(str(key), key)}" for key in first["loc"])
        raise ValueError(f"its config{where} is invalid ({first['msg']})") from error
    if f"layers.{config.n_layers - 1}.attn.w_qkv" not in state:
        raise ValueError(f"it has fewer blocks than the {config.n_layers} in its config")
    return config


def _weights(config: FractusConfig, state: dict[str, Tensor]) -> dict[str, Tensor]:
    shapes = weight_shapes(skeleton(config))
    for name, shape in shapes.items():
        if name not in state:
            raise ValueError(f"it lacks {name}")
        if state[name].shape != shape:
            raise ValueError(f"{name} is {tuple(state[name].shape)}, but its config means {shape}")
    # We compute these instead of loading them, so other values would make it another model.
    derived = {
        "output_head.weight": state["observe.weight"],
        "expert_phases": torch.tensor(expert_phases(config.n_experts)),
        "level_offsets": level_offsets(config.n_levels, hardware.CPU),
    }
    for name in sorted(state.keys() - shapes.keys()):
        ours = next((value for end, value in derived.items() if name.endswith(end)), None)
        if ours is None:
            raise ValueError(f"it holds {name}, which is not a weight of this model")
        if not _same(state[name], ours):
            raise ValueError(f"its {name} differs from the value that Fractus derives")
    return {name: state[name] for name in shapes}


def _same(theirs: Tensor, ours: Tensor) -> bool:
    if theirs.shape != ours.shape:
        return False
    rounding = max(1e-5, torch.finfo(theirs.dtype).eps)
    return theirs.is_set_to(ours) or torch.allclose(theirs.float(), ours.float(), rounding)
