"""Writes exports that bring their own code, for transformers' `trust_remote_code=True`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from fsdp_trainer.contracts import Export, Json


def with_code(
    name: str, config: Json, tensors: Iterator[tuple[str, Tensor]], folder: Path, *modules: str
) -> Export:
    """Returns an export that carries its own code.

    `folder` has `modeling_<name>.py`, with `<Name>ExportConfig` and `<Name>ForCausalLM`, and the
    other `modules` that this imports.
    """
    entry, model = f"modeling_{name.lower()}", f"{name}ForCausalLM"
    classes = {"AutoConfig": f"{name}ExportConfig", "AutoModelForCausalLM": model}
    config = config | {
        "architectures": [model],
        "model_type": name.lower(),
        "auto_map": {auto: f"{entry}.{ours}" for auto, ours in classes.items()},
        "max_position_embeddings": None,
    }
    return Export(config, tensors, {f"{m}.py": folder / f"{m}.py" for m in (entry, *modules)})
