"""What we are measured against. They take our initial weights, and none of our computation."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.tables import current_commit
from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import hardware

Allowed = dict[str, tuple[object, ...]]

# A reference that ignored a setting would do other work than the case that it is compared with.
_COMMON: Allowed = {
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
_PLAIN = _COMMON | {
    "model.kind": ("gpt", "ternary"),
    "model.dropout": (0,),
    "model.loops": ((1,),),
    "model.mtp_heads": (0,),
    "adapter.kind": ("none",),
    "optim.name": ("adamw", "sgd", "muon"),
}
_SHARDED: Allowed = {"optim.name": ("adamw", "sgd"), "optim.grokfast": (0,)}
_HF = _COMMON | {
    "model.kind": ("hf",),
    "optim.name": ("adamw", "adafactor"),
    "optim.layer_decay": (1,),
    "optim.grokfast": (0,),
    "backend.name": ("auto", "ddp"),
    "backend.offload": ("none",),
}
_TRL = {key: values for key, values in _HF.items() if key != "data.isolate_documents"}
_LITGPT = _HF | {
    "recompute": ("none",),
    "adapter.kind": ("none",),
    "optim.name": ("adamw",),
    "optim.weight_decay": (0,),
}
_DIRECT = _LITGPT | {
    "model.kind": ("fractus",),
    "precision": ("auto", "fp32", "bf16"),
    "compile": ("auto", False),
    "optim.name": ("sgd", "adamw"),
}


@dataclass(frozen=True)
class Runner:
    label: str
    module: str
    """Its `train(case, config, timeline)` runs the case, and returns the resolved config."""
    implements: Allowed = field(default_factory=dict)
    """The values that it takes for each key. Empty for our own loop, which takes all."""
    data: tuple[str, ...] = ("synthetic", "text")
    library: str | None = None
    needs_gpu: bool = False


RUNNERS = {
    "ours": Runner("fsdp-trainer", "fsdp_trainer.bench.ours"),
    "release": Runner("an earlier fsdp-trainer", "fsdp_trainer.bench.ours"),
    "plain": Runner("plain loop", f"{__name__}.plain", _PLAIN),
    "direct": Runner("direct form", f"{__name__}.fractus", _DIRECT),
    "hf": Runner("HF Trainer", f"{__name__}.hf", _HF),
    "liger": Runner(
        "HF Trainer with Liger", f"{__name__}.hf", _HF, library="liger_kernel", needs_gpu=True
    ),
    "litgpt": Runner("litgpt", f"{__name__}.litgpt", _LITGPT, library="litgpt"),
    "trl": Runner("TRL", f"{__name__}.trl", _TRL, data=("chat",), library="trl"),
}


def reason_to_skip(case: Case, gpus: int) -> str | None:
    runner = RUNNERS[case.runner]
    if 0 < gpus < case.ranks:
        return f"needs {case.ranks} GPUs, and there are {gpus}"
    if runner.needs_gpu and not gpus:
        return "needs a GPU"
    if runner.library and not find_spec(runner.library):
        return f"{runner.library} is not installed"
    if case.revision and not current_commit():
        return "needs a git clone of fsdp-trainer"
    return None


def check(case: Case, config: Config) -> None:
    """Refuses what the case's runner does not implement."""
    runner = RUNNERS[case.runner]
    if not runner.implements:
        return
    if case.data not in runner.data:
        raise UserError(f"runner: {case.runner} needs data: {' or '.join(runner.data)}.")
    sharded = config.backend.name not in ("auto", "ddp")
    for key, allowed in (runner.implements | (_SHARDED if sharded else {})).items():
        *sections, leaf = key.split(".")
        value = getattr(reduce(getattr, sections, config), leaf, allowed[0])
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
    if case.runner != "plain" and case.ranks > 1:
        raise UserError(f"runner: {case.runner} runs in one process. Set ranks: 1.")
    if case.runner == "direct" and config.train.micro_batch < config.train.global_batch:
        raise UserError("runner: direct does not accumulate. Raise train.micro_batch.")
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
