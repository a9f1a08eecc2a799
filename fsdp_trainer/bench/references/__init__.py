"""What we are measured against. They take our initial weights, and none of our computation."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fsdp_trainer import hardware
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError

# A reference that ignored a setting would do other work than the case that it is compared with.
_BOTH: dict[str, tuple[object, ...]] = {
    "precision": ("auto", "fp32", "bf16", "bf16_pure"),
    "recompute": ("none", "full"),
    "model.init_from": (None,),
    "gradient.mode": ("bp",),
    "data.shuffle": (False,),
    "data.isolate_documents": (False,),
    "train.length_growth": (False,),
    "optim.schedule": ("constant",),
    "optim.warmup": (0,),
    "optim.unfreeze_stages": (1,),
    "optim.in_backward": (False,),
    "backend.shard_size": (None,),
    "backend.deepspeed": ({},),
}
_IMPLEMENTED: dict[str, dict[str, tuple[object, ...]]] = {
    "ours": {},
    "plain": {
        "model.kind": ("gpt", "ternary"),
        "model.dropout": (0,),
        "model.loops": ((1,),),
        "model.mtp_heads": (0,),
        "adapter.kind": ("none",),
        "optim.name": ("adamw", "sgd", "muon"),
        **_BOTH,
    },
    "hf": {
        "model.kind": ("hf",),
        "optim.name": ("adamw", "adafactor"),
        "optim.layer_decay": (1,),
        "optim.grokfast": (0,),
        "backend.name": ("auto", "ddp"),
        "backend.offload": ("none",),
        **_BOTH,
    },
}
_SHARDED: dict[str, tuple[object, ...]] = {"optim.name": ("adamw", "sgd"), "optim.grokfast": (0,)}


def check(case: Case, config: Config) -> None:
    if case.runner == "ours":
        return
    sharded = config.backend.name not in ("auto", "ddp")
    for key, allowed in (_IMPLEMENTED[case.runner] | (_SHARDED if sharded else {})).items():
        section, _, leaf = key.rpartition(".")
        value = getattr(getattr(config, section) if section else config, leaf, allowed[0])
        if value not in allowed:
            raise UserError(
                f"runner: {case.runner} does not implement {key}={value} here. "
                f"Set it to {' or '.join(map(str, allowed))}."
            )
    if config.backend.offload != "none" and not sharded:
        raise UserError("backend.offload: a reference chooses no backend. Set backend.name.")
    zero_offload = config.backend.name.startswith("zero") and config.backend.offload != "none"
    if zero_offload and config.optim.name == "adamw" and config.backend.cpu_adam:
        raise UserError("backend.cpu_adam: the bare loop has torch's AdamW. Set it to false.")
    if case.runner == "hf" and case.ranks > 1:
        raise UserError("runner: hf runs in one process. Set ranks: 1.")
    if config.train.global_batch % (case.ranks * config.train.micro_batch):
        raise UserError(
            "train.global_batch: a reference needs a multiple of ranks × train.micro_batch."
        )


def resolved(config: Config, device: torch.device) -> Config:
    """References do nothing of their own accord, so `compile: auto` is off."""
    best = "bf16" if hardware.has_bf16(device) else "fp32"
    precision = best if config.precision == "auto" else config.precision
    backend = "ddp" if config.backend.name == "auto" else config.backend.name
    changes = {"precision": precision, "compile": config.compile is True, "backend.name": backend}
    return config.changed(changes)


class Sequences:
    """A token file in order: sequence i is tokens i·T to i·T + T."""

    def __init__(self, config: Config) -> None:
        self._tokens = np.load(str(config.data.train), mmap_mode="r", allow_pickle=False)
        self._length = config.data.seq_len

    def rows(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        span = self._tokens[first * self._length : (first + count) * self._length + 1]
        tokens = torch.from_numpy(span.astype(np.int64))
        return tokens[:-1].view(count, -1), tokens[1:].view(count, -1)
