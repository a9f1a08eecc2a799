"""Lists what can run a case: our loop, and the references in a clone's benchmarks/ folder."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from importlib.util import find_spec

from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.tables import ROOT
from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError

Allowed = dict[str, tuple[object, ...]]

_REFERENCES = "benchmarks.references"

# A reference that ignored a setting would do other work than the case that it is compared with.
_COMMON: Allowed = {
    "precision": ("auto", "fp32", "bf16", "bf16_pure"),
    "recompute": ("none", "full"),
    "model.init_from": (None,),
    "objective.kind": ("lm",),
    "gradient.mode": ("bp",),
    "data.shuffle": (False,),
    "data.isolate_documents": (False,),
    "train.length_growth": (False,),
    "optim.schedule": ("constant",),
    "optim.warmup": (0,),
    "optim.momentum_warmup": (0,),
    "optim.base_width": (None,),
    "optim.unfreeze_stages": (1,),
    "optim.in_backward": (False,),
    "backend.shard_size": (None,),
    "backend.deepspeed": ({},),
}
_PLAIN = _COMMON | {
    "model.kind": ("gpt", "ternary"),
    "model.dropout": (0,),
    "model.qk_norm": (False,),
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
    "plain": Runner("plain loop", f"{_REFERENCES}.plain", _PLAIN),
    "direct": Runner("direct form", f"{_REFERENCES}.fractus", _DIRECT),
    "hf": Runner("HF Trainer", f"{_REFERENCES}.hf", _HF),
    "liger": Runner(
        "HF Trainer with Liger", f"{_REFERENCES}.hf", _HF, library="liger_kernel", needs_gpu=True
    ),
    "litgpt": Runner("litgpt", f"{_REFERENCES}.litgpt", _LITGPT, library="litgpt"),
    "trl": Runner("TRL", f"{_REFERENCES}.trl", _TRL, data=("chat",), library="trl"),
}


def reason_to_skip(case: Case, gpus: int) -> str | None:
    runner = RUNNERS[case.runner]
    if case.runner != "ours" and not (ROOT / "benchmarks" / "references").is_dir():
        return "needs a clone of fsdp-trainer, since a wheel has no benchmarks/references"
    if 0 < gpus < case.ranks:
        return f"needs {case.ranks} GPUs, and there are {gpus}"
    if runner.needs_gpu and not gpus:
        return "needs a GPU"
    if runner.library and not find_spec(runner.library):
        return f"{runner.library} is not installed"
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
