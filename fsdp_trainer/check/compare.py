"""Runs the real loop on the reference's weights and batches, and measures how far it strays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from fsdp_trainer.check import reference
from fsdp_trainer.check.reference import Curve
from fsdp_trainer.config import capabilities
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Backend, Batch, Json, Record
from fsdp_trainer.distributed.world import World
from fsdp_trainer.registry import BACKENDS
from fsdp_trainer.training import builder, loop

FAMILIES = {"gpt": "llama", "qwen3": "qwen3", "moe": "qwen3_moe"}
WIDE = {"wide": "qwen3", "packed": "qwen3", "nf4": "qwen3", "experts": "qwen3_moe"}
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "bf16_pure": 3e-2, "fp16": 5e-3}
"""Of loss and gradient norm, relative, at every step."""


def layouts(world_size: int) -> dict[str, Json]:
    """Returns every mode of every backend, by label."""
    return {
        label: layout
        for backend in BACKENDS.values()
        for label, layout in backend.layouts(world_size).items()
    }


@dataclass(frozen=True)
class Variant:
    model: str
    optimizer: str
    precision: str = "fp32"
    compiled: bool = False

    @property
    def tolerance(self) -> float:
        return max(TOLERANCES[self.precision], 5e-3 if self.optimizer == "adamw8bit" else 0)


CASES = (
    *(Variant(model, optimizer) for model in ("gpt", "qwen3") for optimizer in ("sgd", "adamw")),
    Variant("gpt", "sgd", "bf16"),
    Variant("qwen3", "adamw", "bf16"),
    Variant("gpt", "sgd", "fp16"),
    Variant("fractus", "sgd"),
    Variant("fractus", "sgd", "bf16"),
)
SPLIT = (Variant("moe", "sgd"), Variant("moe", "adamw"))
SPLIT_LAYOUTS = {
    f"fsdp2, {key}": {"name": "fsdp2", key: 2} for key in ("expert_parallel", "context_parallel")
}
BOTH_SPLITS = {"fsdp2, splits": {"name": "fsdp2", "expert_parallel": 2, "context_parallel": 2}}
OPTIMIZERS = (Variant("wide", "adafactor"), Variant("wide", "adamw8bit"))
# What the recipes use: each part alone in fp32, where a small fault shows, and then as they do.
PARTS = (*OPTIMIZERS, *(Variant(model, "sgd") for model in ("packed", "nf4", "experts")))
RECIPES = (
    Variant("wide", "adafactor", "bf16_pure"),
    Variant("packed", "adamw8bit", "bf16_pure"),
    Variant("nf4", "adamw", "bf16"),
    Variant("experts", "adamw", "bf16_pure"),
)
COMPILED = (
    Variant("gpt", "sgd", compiled=True),
    Variant("qwen3", "adamw", "bf16", compiled=True),
    Variant("fractus", "sgd", "bf16", compiled=True),
)


class _Replay:
    """Stands where the data source and the sinks would, with the reference's batches."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches = iter(batches)
        self.curve: Curve = []

    def read(self, rows: int, length: int) -> Batch:
        return next(self._batches)

    def cursor(self) -> Json:
        return {}

    def metrics(self) -> Json:
        return {}

    def write(self, record: Record) -> None:
        self.curve.append((record.values["loss"], record.values["grad_norm"]))

    def close(self) -> None:
        pass


def _take_adapters(backend: Backend) -> None:
    """Copies the reference's adapters. Fresh ones are half zeros, which block some gradients."""
    theirs = reference.make_qlora_model().state_dict()
    for shard in backend.weights():
        if ".lora_" in shard.name:
            shard.data.view(-1).copy_(theirs[shard.name].flatten()[shard.start : shard.stop])


class Comparison:
    def __init__(self, world: World, folder: Path) -> None:
        """`folder` is scratch space that all ranks see."""
        self._world, self._folder = world, folder
        # Three micro-batches on rank 0: the last is short there, and absent on the other ranks.
        self._rows = 4 * world.size + 1
        self.expected = cache(self._expected)
        self._fractus = load_recipe({"model": reference.FRACTUS})
        world.first(self._prepare)

    def _prepare(self) -> None:
        from transformers.utils import logging

        logging.disable_progress_bar()
        np.save(self._folder / "unread.npy", np.zeros(1 << 16, np.uint16))
        save_file(reference.fractus_weights(self._fractus), self._folder / "fractus.safetensors")
        for family in FAMILIES.values():
            reference.make_model(family).save_pretrained(self._folder / family)
        for family in set(WIDE.values()):
            reference.make_wide_model(family).save_pretrained(self._folder / f"wide-{family}")

    def _batches(self, model: str) -> list[Batch]:
        if model == "packed":
            return reference.make_conversations(self._rows)
        length = reference.WIDE_LENGTH if model in WIDE else reference.LENGTH
        return reference.make_batches(self._rows, length)

    def _expected(self, model: str, optimizer: str) -> Curve:
        if model == "fractus":
            return reference.fractus_loop(self._fractus, self._batches(model))
        if model == "nf4":
            plain = reference.make_qlora_model()
        elif model in WIDE:
            plain = reference.make_wide_model(WIDE[model])
        else:
            plain = reference.make_model(FAMILIES[model])
        return reference.plain_loop(plain, self._batches(model), optimizer)

    def _model(self, name: str) -> Json:
        if name == "fractus":
            return reference.FRACTUS | {"init_from": str(self._folder / "fractus.safetensors")}
        weights = str(self._folder / (f"wide-{WIDE[name]}" if name in WIDE else FAMILIES[name]))
        if name != "gpt":
            return {"kind": "hf", "path": weights, "balance": "none"}  # As in the plain loop.
        return {
            "init_from": weights,
            "vocab_size": reference.VOCABULARY,
            "d_model": reference.WIDTH,
            "n_layers": reference.LAYERS,
            "n_heads": reference.HEADS,
            "n_kv_heads": reference.KV_HEADS,
            "d_ff": reference.FF_WIDTH,
        }

    def _config(self, backend: Json, case: Variant, overrides: Sequence[str]) -> Config:
        qlora = {"kind": "lora", "base": "nf4", "rank": reference.RANK, "alpha": reference.ALPHA}
        recipe = {
            "device": self._world.device.type,
            "precision": case.precision,
            "compile": case.compiled,
            "backend": backend,
            "model": self._model(case.model),
            "adapter": qlora if case.model == "nf4" else {},
            "data": {
                "train": str(self._folder / "unread.npy"),
                "tokenizer": "bytes",
                "seq_len": reference.WIDE_LENGTH if case.model in WIDE else reference.LENGTH,
                "isolate_documents": case.model == "packed",
            },
            "train": {"steps": reference.STEPS, "global_batch": self._rows, "micro_batch": 2},
            "optim": {
                "name": case.optimizer,
                "lr": reference.rate(case.optimizer, case.model in WIDE),
                "betas": list(reference.BETAS),
                "weight_decay": 0 if case.model == "fractus" else reference.DECAY,
                "clip": reference.CLIP,
                "schedule": "constant",
            },
            "eval": {"every": 0},
            "log": {"every": 1},
        }
        return load_recipe(recipe, overrides)

    def allows(self, backend: Json, case: Variant) -> bool:
        config = self._config(backend, case, ())
        used = (feature for feature in capabilities.features() if feature.used_by(config))
        return all(capabilities.allows(backend["name"], f, self._world.size) for f in used)

    def error(self, backend: Json, case: Variant, overrides: Sequence[str] = ()) -> float:
        """Returns the largest relative difference in any step's loss or gradient norm."""
        if case.compiled:
            torch.compiler.reset()  # Past its limit on recompiling, torch would run uncompiled.
        replay: Any = _Replay(self._batches(case.model))
        out = self._world.first(lambda: mkdtemp(dir=self._folder))
        with builder.training(self._config(backend, case, overrides).changed({"out": out})) as run:
            if case.model == "nf4":
                _take_adapters(run.backend)
            run.data, run.sinks, run.final_save = replay, [replay], False
            loop.train(run)
        pairs = zip(replay.curve, self.expected(case.model, case.optimizer), strict=True)
        errors = [
            abs(a / b - 1) for ours, theirs in pairs for a, b in zip(ours, theirs, strict=True)
        ]
        return max(self._world.gather(math.inf if any(map(math.isnan, errors)) else max(errors)))
