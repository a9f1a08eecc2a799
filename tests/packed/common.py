"""The quantised checkpoints of `make_checkpoints.py`, and plain ones of their libraries' values."""

import json
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.models.common import open_export

CHECKPOINTS = Path(__file__).with_name("checkpoints")
NAMES = sorted(path.name for path in CHECKPOINTS.iterdir())


def read(name):
    config = json.loads((CHECKPOINTS / name / "config.json").read_text())
    return config, load_file(CHECKPOINTS / name / "model.safetensors")


def write(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def copy(name, folder):
    return shutil.copytree(CHECKPOINTS / name, folder / name)


def library_values(name):
    with np.load(CHECKPOINTS / name / "values.npz") as values:
        return {key: torch.from_numpy(values[key]).contiguous() for key in values}


@cache
def dequantised(name):
    """transformers' own model, with the values that the format's library gave. Do not change it."""
    (config, tensors), values = read(name), library_values(name)
    stems = tuple(f"{key}{end}" for key in values for end in "._")
    stems += tuple(key.removesuffix("weight") for key in values if key.endswith(".weight"))
    plain = {k: v for k, v in tensors.items() if k.endswith("bias") or not k.startswith(stems)}
    del config["quantization_config"]
    with TemporaryDirectory() as folder:
        tensors = {key: value.float() for key, value in (plain | values).items()}
        return open_export(write(Path(folder), config | {"dtype": "float32"}, tensors))
